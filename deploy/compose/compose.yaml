# The whole stack on one Docker host. docs/deployment.md has the variables and the first commands.
name: watchnext

x-bucket: &bucket
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_ACCESS_KEY_ID: watchnext
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?}
  AWS_EC2_METADATA_DISABLED: "true"

x-stores: &stores
  <<: *bucket
  DATABASE_URL: postgresql://watchnext:${DATABASE_PASSWORD:?}@postgres/watchnext
  REDIS_URL: redis://:${REDIS_PASSWORD:?}@redis:6379/0
  FILES_URL: s3://watchnext/workspace

x-image: &image
  image: watchnext
  pull_policy: never
  init: true
  restart: unless-stopped
  cap_drop: [ALL]

x-workspace: &workspace
  <<: *image
  volumes: [&plugins "${WORKSPACE:?}/plugins:/workspace/plugins:ro"]
  configs:
    - {source: settings, target: /workspace/watchnext.yaml}
    - {source: tracking, target: /workspace/mlflow.yaml}

x-patience: &patience
  interval: 5s
  start_period: 5m

services:
  service:
    <<: *workspace
    command: [watchnext, serve, --host, 0.0.0.0]
    deploy: {replicas: 2}
    ports: ["127.0.0.1:3000-3001:3000"]
    environment:
      <<: *stores
      WATCHNEXT_API_KEY: ${WATCHNEXT_API_KEY:?}
      WATCHNEXT_VIEW_KEY: ${WATCHNEXT_VIEW_KEY:?}
      WATCHNEXT_ADMIN_KEY: ${WATCHNEXT_ADMIN_KEY:-}
    stop_grace_period: 30s
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:3000/readyz').raise_for_status()"]
    depends_on:
      redis: {condition: service_healthy}
      mlflow: {condition: service_healthy}

  flows:
    <<: *workspace
    command: [watchnext, schedule]
    environment:
      <<: *stores
      PREFECT_API_URL: http://prefect:4200/api
      WATCHNEXT_WEBHOOK_URL: ${WATCHNEXT_WEBHOOK_URL:-}
    volumes: [*plugins, "${WORKSPACE:?}/data:/workspace/data:ro"]
    depends_on:
      redis: {condition: service_healthy}
      mlflow: {condition: service_healthy}
      prefect: {condition: service_healthy}

  mlflow:
    <<: *image
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --workers=2
      - --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
      - --artifacts-destination=s3://watchnext/mlflow
    ports: ["127.0.0.1:5000:5000"]
    environment:
      <<: *bucket
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://watchnext:${DATABASE_PASSWORD:?}@postgres/mlflow
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_MODEL_CATALOG_URI: ""
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:5000/health').raise_for_status()"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  prefect:
    <<: *image
    command: [prefect, server, start, --host, 0.0.0.0]
    ports: ["127.0.0.1:4200:4200"]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://watchnext:${DATABASE_PASSWORD:?}@postgres/prefect
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /tmp/ui
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/ready').raise_for_status()"]
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: watchnext
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?}
    configs: [{source: databases, target: /docker-entrypoint-initdb.d/databases.sql}]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *patience
      test: [CMD, pg_isready, --host=127.0.0.1, --username=watchnext]

  redis:
    image: redis:7.0
    restart: unless-stopped
    command: [redis-server, /etc/redis.conf]
    configs: [{source: redis, target: /etc/redis.conf}]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    volumes: ["redis:/data"]
    healthcheck:
      <<: *patience
      test: [CMD-SHELL, redis-cli ping | grep PONG]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 port asks for a key, so the others stay inside the container.
    command:
      - server
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -s3.config=/etc/s3.json
    configs: [{source: s3, target: /etc/s3.json}]
    volumes: ["s3:/data"]

  bucket:
    <<: *image
    restart: on-failure
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('watchnext', exist_ok=True)"]
    environment: *bucket
    depends_on: [s3]

  prometheus:
    image: prom/prometheus:v2.42.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [view_key]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../alerts.yaml:/etc/alerts.yaml:ro
      - prometheus:/prometheus

configs:
  settings:
    file: ${WORKSPACE:?}/watchnext.yaml
  tracking:
    content: "{tracking_uri: 'http://mlflow:5000', experiment: watchnext, registered_model: watchnext}"
  databases:
    content: CREATE DATABASE mlflow; CREATE DATABASE prefect;
  redis:
    content: |
      requirepass ${REDIS_PASSWORD:?}
      appendonly yes
      maxmemory-policy noeviction
  s3:
    content: >
      {"identities": [{"name": "watchnext", "actions": ["Admin"],
      "credentials": [{"accessKey": "watchnext", "secretKey": "${S3_SECRET:?}"}]}]}

secrets:
  view_key: {environment: WATCHNEXT_VIEW_KEY}

volumes: {postgres: {}, redis: {}, s3: {}, prometheus: {}}
