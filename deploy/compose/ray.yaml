# Adds Ray to compose.yaml: the flows' container is the head, with no cores of its own to give.
# Set compute.ray to flows:6379.
services:
  flows:
    command:
      - sh
      - -c
      - >-
        ray start --head --port=6379 --num-cpus=0 --include-dashboard=false --disable-usage-stats
        && exec watchnext schedule
    shm_size: 2gb
    environment: &token
      RAY_AUTH_MODE: token
      RAY_AUTH_TOKEN: ${RAY_TOKEN:?}

  ray:
    extends: {file: compose.yaml, service: bucket}
    restart: unless-stopped
    command: [ray, start, "--address=flows:6379", --disable-usage-stats, --block]
    deploy: {replicas: 2}
    shm_size: 2gb
    environment: *token
    depends_on: [flows]
