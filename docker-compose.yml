# A department's Couchside. Run deploy/setup.sh first; docs/deploy.md explains the rest.
# The tests read each command and environment here, and start the same services natively.
name: couchside

x-confined: &confined
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # it rotates, unlike the default

x-environment: &environment
  TZ: ${TZ:?run deploy/setup.sh}
  COUCHSIDE_CONFIG: /etc/couchside/couchside.toml
  COUCHSIDE_DATA: /var/lib/couchside
  COUCHSIDE_DATABASE_URL: postgresql://couchside:${POSTGRES_PASSWORD:?run deploy/setup.sh}@${MAIN_HOST:-postgres}:5432/couchside
  COUCHSIDE_BROKER_URL: redis://:${REDIS_PASSWORD:?run deploy/setup.sh}@${MAIN_HOST:-redis}:6379/0

x-couchside: &couchside
  <<: *confined
  image: couchside:${IMAGE_TAG:-0.1.0}
  pull_policy: never # it is built here; a registry's image of that name would be a stranger's
  environment: *environment
  read_only: true
  tmpfs: [/tmp]
  volumes:
    - ${DATA_FOLDER:-data}:/var/lib/couchside
    - type: bind
      source: ${SITE_FOLDER:-./site/etc}
      target: /etc/couchside
      read_only: true
      bind:
        create_host_path: false
  stop_grace_period: 60s
  depends_on:
    migrate:
      condition: service_completed_successfully

x-health: &health
  interval: 60s # each check starts Python
  timeout: 30s
  retries: 2
  start_period: 10m
  start_interval: 5s

x-peer: &peer
  <<: *confined
  profiles: [test]
  image: couchside-peer:${IMAGE_TAG:-0.1.0}
  pull_policy: never
  user: ${EXCHANGE_USER:-10001:10001}
  volumes:
    - ${EXCHANGE_FOLDER:-exchange}:/exchange

services:
  postgres:
    <<: *confined
    image: postgres:15.14-bookworm
    user: postgres
    command: [postgres, -c, log_error_verbosity=terse] # an error's detail quotes the row, with the patient
    environment:
      POSTGRES_USER: couchside
      POSTGRES_DB: couchside
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/setup.sh}
    volumes:
      - postgres:/var/lib/postgresql/data
    shm_size: 256mb
    stop_grace_period: 60s
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, couchside]
      interval: 5s
      start_period: 2m

  redis:
    <<: *confined
    image: redis:7.2.11-bookworm
    user: redis
    init: false # an init process would keep the password in the process list, and Redis clears its own
    # Nothing is saved: a message only wakes a worker, and a lost one is sent again.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?run deploy/setup.sh}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run deploy/setup.sh}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s

  migrate:
    <<: *couchside
    build: # for the other services too
      context: .
      dockerfile: deploy/Dockerfile
      target: couchside
    command: [couchside, migrate]
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy
      redis: # so that it is stopped after the workers, which drain
        condition: service_healthy

  listener:
    <<: *couchside
    command: [couchside, listener]
    environment:
      <<: *environment
      COUCHSIDE_DICOM_HOST: 0.0.0.0
      COUCHSIDE_DICOM_PORT: "11112"
    # IPv4 alone: Docker would relay IPv6 under the gateway's address, which allowed_senders cannot tell apart.
    ports: ["${PUBLISH_ON:-0.0.0.0}:${DICOM_PORT:-11112}:11112"]
    healthcheck:
      <<: *health
      test: [CMD, couchside, health, listener]

  reconciler:
    <<: *couchside
    command: [couchside, reconciler]
    healthcheck:
      <<: *health
      test: [CMD, couchside, health, reconciler]

  compute:
    <<: *couchside
    command: [couchside, compute-worker]
    healthcheck:
      <<: *health
      test: [CMD, couchside, health, compute-worker]

  export:
    <<: *couchside
    command: [couchside, export-worker]
    healthcheck:
      <<: *health
      test: [CMD, couchside, health, export-worker]

  review:
    <<: *couchside
    command: [couchside, review]
    environment:
      <<: *environment
      COUCHSIDE_HTTP_HOST: 0.0.0.0
      COUCHSIDE_HTTP_PORT: "8080"
      COUCHSIDE_HTTPS__CERTIFICATE: /etc/couchside/page.crt
      COUCHSIDE_HTTPS__KEY: /etc/couchside/page.key
    ports: ["${PUBLISH_ON:-0.0.0.0}:${WEB_PORT:-8080}:8080"]
    healthcheck:
      <<: *health
      test: [CMD, couchside, health, review]

  # The test profile. The scanner waits for `docker compose exec scanner /usr/bin/storescu ...`.
  scanner:
    <<: *peer
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: peer
    command: [sleep, infinity]

  planning:
    <<: *peer
    command: [python, /opt/planning_system.py, /exchange, 0.0.0.0, "11113"]
    healthcheck:
      test: [CMD, /usr/bin/echoscu, 127.0.0.1, "11113"]
      interval: 5s

volumes:
  data:
  postgres:
  exchange:
