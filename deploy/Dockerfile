# One image for the service, the flows, and the MLflow and Prefect servers. From the repository's root:
#   docker build --file deploy/Dockerfile --tag watchnext .
FROM python:3.11-slim-bookworm AS build
RUN python -m venv /opt/venv
COPY . /src
RUN /opt/venv/bin/pip install --no-cache-dir --constraint /src/constraints.txt '/src[postgres,ray,redis,s3]'

FROM python:3.11-slim-bookworm
COPY --from=build /opt/venv /opt/venv
RUN useradd --uid 10001 --home-dir /tmp watchnext && install -d -o watchnext /workspace
# Only /tmp and /workspace are written to, so the root file system can be read-only.
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba PYTHONUNBUFFERED=1 \
    DO_NOT_TRACK=1 MLFLOW_DISABLE_TELEMETRY=true PREFECT_SERVER_ANALYTICS_ENABLED=false
USER 10001
WORKDIR /workspace
CMD ["watchnext", "serve", "--host", "0.0.0.0"]
