# The whole service. See docs/deployment.md.
#
#   export REDIS_PASSWORD=$(openssl rand -hex 32) RAY_AUTH_TOKEN=$(openssl rand -hex 32) \
#          ROLLSTREAM_GATEWAY_KEY=$(openssl rand -hex 32)
#   PROJECT=/path/to/folder/with/run.yaml docker compose up --build --wait
name: rollstream

x-environment: &environment
  REDIS_PASSWORD: ${REDIS_PASSWORD:?choose a password for Redis, such as the output of openssl rand -hex 32}
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?choose a token for Ray, such as the output of openssl rand -hex 32}
  ROLLSTREAM_GATEWAY_KEY: ${ROLLSTREAM_GATEWAY_KEY:?choose a key for the gateway, such as the output of openssl rand -hex 32}
  ROLLSTREAM_OVERRIDES: redis=redis://:$${REDIS_PASSWORD}@redis:6379 ray=ray-head:6379 dir=/data ${OVERRIDES:-}
  ROLLSTREAM_HEALTH_FILE: /tmp/healthy
  ROLLSTREAM_PROBE_SOCKET: /tmp/probe.sock
  HF_TOKEN:

# Docker restarts no container that is only unhealthy. So a check that fails goes on to watch the service, and kills it if
# it has frozen. The timeout allows for that.
x-check: &check {interval: 5s, timeout: 30m, retries: 2, start_period: 5m}

x-logging: &logging
  driver: json-file
  options: {max-size: 32m, max-file: "2"}

x-service: &service
  image: ${IMAGE:-rollstream:local}
  pull_policy: never
  init: true
  restart: unless-stopped
  logging: *logging
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: *environment
  working_dir: /project
  volumes: ["${PROJECT:-./example}:/project:ro", "data:/data", "cache:/home/rollstream/.cache"]
  depends_on:
    redis: {condition: service_healthy}
  healthcheck:
    <<: *check
    test: find /tmp/healthy -newermt '15 seconds ago' | grep -q . || python -P -m rollstream.stack.liveness.container run.yaml

x-on-ray: &on-ray
  <<: *service
  shm_size: 1gb
  stop_grace_period: 30s
  depends_on:
    redis: {condition: service_healthy}
    ray-head: {condition: service_healthy}
    ray-worker: {condition: service_healthy}

services:
  redis:
    image: ${REDIS_IMAGE:-redis:7.4}
    init: true
    restart: unless-stopped
    logging: *logging
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    # The settings come through standard input, so that the password is on no command line.
    entrypoint: [sh, -c]
    command:
      - |
        chown redis /data && exec setpriv --reuid redis --regid redis --clear-groups redis-server - <<SETTINGS
        requirepass "$$(printf %s "$$REDISCLI_AUTH" | sed 's/[\\"]/\\&/g')"
        dir /data
        pidfile /tmp/redis.pid
        save ""
        appendonly yes
        appendfsync always
        auto-aof-rewrite-min-size 256mb
        maxmemory-policy noeviction
        SETTINGS
    volumes: ["redis:/data"]
    networks: [default, scoring]
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    healthcheck:
      <<: *check
      interval: 2s
      retries: 6
      # Docker starts no other check while one runs, and the one that is running may freeze with the server.
      timeout: 1m${REDIS_FROZEN_AFTER:-20}s
      # The image has no Python. A second of silence counts unless a thread is running, or waiting for a CPU or the disk.
      test: |
        timeout 5 redis-cli ping | grep -q PONG && exit
        pid=$$(cat /tmp/redis.pid) left=${REDIS_FROZEN_AFTER:-20}
        redis-cli ping &
        while sleep 1 && grep -qs '^State:.[^Z]' /proc/$$!/status; do
          grep -qs '^State:.[DR]' /proc/$$!/status /proc/$$pid/task/*/status || left=$$((left - 1))
          [ $$left -gt 0 ] || { kill -CONT 1; kill -KILL $$pid; break; }
        done
        exit 1

  ray-head:
    <<: *service
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.12-slim}
        EXTRAS: ${EXTRAS:-}
        WHEELS: ${WHEELS:-docker/wheels}
    # With no CPUs, it is given no runner or engine. A restart would keep the last session's logs.
    entrypoint: [bash, -c]
    command:
      - >-
        rm -rf /tmp/ray; export RAY_ROTATION_MAX_BYTES=33554432 RAY_ROTATION_BACKUP_COUNT=1;
        python -P -m rollstream.stack.liveness.ray_node ray-head:6379 &
        exec ray start --head --block --port=6379 --node-ip-address=$$(hostname -i | grep -oE '[0-9]+(\.[0-9]+){3}')
        --num-cpus=0 --num-gpus=0 --object-store-memory=100000000
        --include-dashboard=false --include-log-monitor=false --no-monitor
    shm_size: 256mb
    depends_on: {}

  ray-worker:
    <<: *on-ray
    command: [join, "ray-head:6379"]
    depends_on:
      ray-head: {condition: service_healthy}

  # Whichever takes the lock first leads, and the other stands by.
  scheduler:
    <<: *on-ray
    command: [scheduler, run.yaml]

  standby:
    <<: *on-ray
    command: [scheduler, run.yaml]

  pipeline:
    <<: *service
    command: [pipeline, run.yaml]
    shm_size: 256mb  # It joins Ray where the config has auxiliary models.

  # It may run code that a model wrote, so it gets no volume, no other secret, and no network but to Redis.
  scorer:
    <<: *service
    command: [scorer, run.yaml]
    environment:
      <<: *environment
      RAY_AUTH_TOKEN: ""
      ROLLSTREAM_GATEWAY_KEY: ""
      HF_TOKEN: ""
    volumes: ["${PROJECT:-./example}:/project:ro"]
    networks: [scoring]

  # It stays once the config's tasks are in, since Compose takes any exit for a failure.
  feeder:
    <<: *service
    command: [feeder, run.yaml, --stay]

  gateway:
    <<: *service
    command: [gateway, run.yaml, gateway.host=0.0.0.0, gateway.port=8010, "gateway.url=http://127.0.0.1:${GATEWAY_PORT:-8010}"]
    ports: ["127.0.0.1:${GATEWAY_PORT:-8010}:8010"]

  dashboard:
    <<: *service
    command: [ui, run.yaml, --host=0.0.0.0, --allow-host=dashboard]
    ports: ["127.0.0.1:${UI_PORT:-8750}:8750"]

networks:
  scoring: {internal: true}

volumes:
  redis:
  data:
  cache:
