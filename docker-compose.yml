# `docker compose up` starts it all, and prints how to sign in. See docs/operations.md.
name: agentaudit

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-app: &app
  <<: *confined
  build: .
  init: true
  read_only: true
  tmpfs: [/tmp]

x-often: &often
  interval: 10s
  timeout: 10s
  retries: 6
  start_period: 60s

x-database: &database
  AUDIT_DATABASE_URL_FILE: /secrets/postgres/url

# A `_FILE` that is not mounted is passed on too, so that it stops the start and is not ignored.
x-queue: &queue
  AUDIT_REDIS_URL_FILE: /secrets/redis/url
  AUDIT_REDACT_PII: ${AUDIT_REDACT_PII:-}
  AUDIT_REDACT_PII_FILE: ${AUDIT_REDACT_PII_FILE:-}
  AUDIT_REDACT_RULES: ${AUDIT_REDACT_RULES:+/run/configs/rules.toml}
  AUDIT_MAX_EVENT_BYTES: ${AUDIT_MAX_EVENT_BYTES:-}
  AUDIT_MAX_EVENT_BYTES_FILE: ${AUDIT_MAX_EVENT_BYTES_FILE:-}
  AUDIT_MAX_BODY_BYTES: ${AUDIT_MAX_BODY_BYTES:-}
  AUDIT_MAX_BODY_BYTES_FILE: ${AUDIT_MAX_BODY_BYTES_FILE:-}

x-rules: &rules {source: rules, target: /run/configs/rules.toml}

x-signing: &signing
  AUDIT_PRIVATE_KEY_DIR: /keys/private
  AUDIT_PUBLIC_KEY_DIR: /keys/public

services:
  # Random passwords, made at the first start and kept in volumes.
  passwords:
    <<: *app
    command:
      - python
      - -c
      - |
        import pathlib, secrets
        for folder, name, form in [
            ("/secrets/postgres", "url", "postgresql://audit:{}@postgres:5432/audit"),
            ("/secrets/redis", "url", "redis://:{}@redis:6379/0"),
            ("/secrets/redis", "redis.conf", "requirepass {}"),
        ]:
            password = pathlib.Path(folder, "password")
            if not password.exists():
                password.write_text(secrets.token_hex(24))
            pathlib.Path(folder, name).write_text(form.format(password.read_text()))
    volumes:
      - postgres-password:/secrets/postgres
      - redis-password:/secrets/redis

  redis:
    <<: *confined
    image: redis:7
    user: redis
    command: >-
      redis-server /secrets/redis/redis.conf --bind 0.0.0.0 --port 6379 --dir /data
      --appendonly yes --appendfsync always --maxmemory-policy noeviction
      --save "" --rdbcompression no --loglevel warning
    ports: ["127.0.0.1:${AUDIT_REDIS_PORT:-6380}:6379"]
    volumes:
      - redis-data:/data
      - redis-password:/secrets/redis:ro
    healthcheck:
      <<: *often
      test: REDISCLI_AUTH=$$(cat /secrets/redis/password) redis-cli -p 6379 ping | grep -q PONG
    depends_on:
      passwords: {condition: service_completed_successfully}
    restart: unless-stopped

  postgres:
    <<: *confined
    image: postgres:17
    user: postgres
    shm_size: 256mb  # parallel queries fail once they fill Docker's default of 64 MB
    environment:
      POSTGRES_USER: audit
      POSTGRES_DB: audit
      POSTGRES_PASSWORD_FILE: /secrets/postgres/password
    volumes:
      - postgres-data:/var/lib/postgresql/data
      - postgres-password:/secrets/postgres:ro
    healthcheck:
      <<: *often
      # Over TCP, since the server that sets up a new volume answers only on its socket.
      test: pg_isready -q -h 127.0.0.1 -p 5432 -U audit
    depends_on:
      passwords: {condition: service_completed_successfully}
    restart: unless-stopped

  migrate:
    <<: *app
    command: agentaudit migrate
    environment:
      <<: [*database, *signing]
    volumes:
      - postgres-password:/secrets/postgres:ro
      - private-key:/keys/private
      - public-key:/keys/public
    depends_on:
      postgres: {condition: service_healthy}

  # The web app listens beyond its own container only once a token exists.
  sign-in:
    <<: *app
    command:
      - sh
      - -c
      - |
        echo "Demo chat:   http://127.0.0.1:${AUDIT_DEMO_PORT:-8001}/"
        echo "Audit pages: http://127.0.0.1:${AUDIT_PORT:-8000}/audit/"
        echo "For a new token: docker compose exec worker agentaudit token create NAME --role read"
        agentaudit token create first --role read --expires 1 --if-none
    environment:
      <<: *database
    volumes:
      - postgres-password:/secrets/postgres:ro
    depends_on:
      migrate: {condition: service_completed_successfully}

  worker:
    <<: *app
    command: agentaudit worker
    environment:
      <<: [*database, *queue, *signing]
      AUDIT_RETENTION_DAYS: ${AUDIT_RETENTION_DAYS:-}
      AUDIT_RETENTION_DAYS_FILE: ${AUDIT_RETENTION_DAYS_FILE:-}
      AUDIT_TRACE_QUIET_SECONDS: ${AUDIT_TRACE_QUIET_SECONDS:-}
      AUDIT_TRACE_QUIET_SECONDS_FILE: ${AUDIT_TRACE_QUIET_SECONDS_FILE:-}
      AUDIT_TRACE_TIMEOUT_SECONDS: ${AUDIT_TRACE_TIMEOUT_SECONDS:-}
      AUDIT_TRACE_TIMEOUT_SECONDS_FILE: ${AUDIT_TRACE_TIMEOUT_SECONDS_FILE:-}
      AUDIT_PRICES: ${AUDIT_PRICES:+/run/configs/prices.toml}
      AUDIT_ALERTS: ${AUDIT_ALERTS:+/run/configs/alerts.toml}
      NOTIFY_URL: ${NOTIFY_URL:-}  # for the alerts file, so that it need hold no secret
      # For the links in alerts.
      AUDIT_PORT: ${AUDIT_PORT:-8000}
      AUDIT_URL_PREFIX: ${AUDIT_URL_PREFIX:-}
      AUDIT_URL_PREFIX_FILE: ${AUDIT_URL_PREFIX_FILE:-}
    configs:
      - *rules
      - {source: prices, target: /run/configs/prices.toml}
      - {source: alerts, target: /run/configs/alerts.toml}
    volumes:
      - worker-data:/data
      - postgres-password:/secrets/postgres:ro
      - redis-password:/secrets/redis:ro
      - private-key:/keys/private
      - public-key:/keys/public
    healthcheck:
      <<: *often
      test: state=$$(agentaudit status) && echo "$$state" | grep -q '^Workers. *[1-9]'
    depends_on:
      migrate: {condition: service_completed_successfully}
      redis: {condition: service_healthy}
    restart: unless-stopped

  # It checks signatures and cannot make one: the private key's volume is not mounted here.
  web:
    <<: *app
    command: agentaudit serve
    environment:
      <<: [*database, *queue]
      AUDIT_HOST: 0.0.0.0
      AUDIT_PORT: "8000"
      AUDIT_PUBLIC_KEY_DIR: /keys/public
      AUDIT_URL_PREFIX: ${AUDIT_URL_PREFIX:-}
      AUDIT_URL_PREFIX_FILE: ${AUDIT_URL_PREFIX_FILE:-}
      AUDIT_PROXY_COUNT: ${AUDIT_PROXY_COUNT:-}
      AUDIT_PROXY_COUNT_FILE: ${AUDIT_PROXY_COUNT_FILE:-}
      AUDIT_OIDC_ISSUER: ${AUDIT_OIDC_ISSUER:-}
      AUDIT_OIDC_ISSUER_FILE: ${AUDIT_OIDC_ISSUER_FILE:+/run/configs/oidc-issuer}
      AUDIT_OIDC_CLIENT_ID: ${AUDIT_OIDC_CLIENT_ID:-}
      AUDIT_OIDC_CLIENT_ID_FILE: ${AUDIT_OIDC_CLIENT_ID_FILE:+/run/configs/oidc-client-id}
      AUDIT_OIDC_CLIENT_SECRET: ${AUDIT_OIDC_CLIENT_SECRET:-}
      AUDIT_OIDC_CLIENT_SECRET_FILE: ${AUDIT_OIDC_CLIENT_SECRET_FILE:+/run/configs/oidc-client-secret}
      AUDIT_OIDC_GROUPS: ${AUDIT_OIDC_GROUPS:-}
      AUDIT_OIDC_GROUPS_FILE: ${AUDIT_OIDC_GROUPS_FILE:+/run/configs/oidc-groups}
      AUDIT_OIDC_GROUPS_CLAIM: ${AUDIT_OIDC_GROUPS_CLAIM:-}
      AUDIT_OIDC_GROUPS_CLAIM_FILE: ${AUDIT_OIDC_GROUPS_CLAIM_FILE:+/run/configs/oidc-groups-claim}
      AUDIT_OIDC_SCOPES: ${AUDIT_OIDC_SCOPES:-}
      AUDIT_OIDC_SCOPES_FILE: ${AUDIT_OIDC_SCOPES_FILE:+/run/configs/oidc-scopes}
    configs:
      - *rules
      - {source: oidc-client-id, target: /run/configs/oidc-client-id}
      - {source: oidc-client-secret, target: /run/configs/oidc-client-secret}
      - {source: oidc-groups, target: /run/configs/oidc-groups}
      - {source: oidc-issuer, target: /run/configs/oidc-issuer}
      - {source: oidc-groups-claim, target: /run/configs/oidc-groups-claim}
      - {source: oidc-scopes, target: /run/configs/oidc-scopes}
    ports: ["127.0.0.1:${AUDIT_PORT:-8000}:8000"]
    volumes:
      - web-data:/data
      - postgres-password:/secrets/postgres:ro
      - redis-password:/secrets/redis:ro
      - public-key:/keys/public:ro
    healthcheck:
      <<: *often
      test: >-
        no_proxy=127.0.0.1
        python -c "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/readyz')"
    depends_on:
      sign-in: {condition: service_completed_successfully}
      redis: {condition: service_healthy}
    restart: unless-stopped

  # As an agent of your own would, it reaches only Redis.
  demo:
    <<: *app
    command: >-
      agentaudit demo --chat-only --chat-host 0.0.0.0
      --pages-url http://127.0.0.1:${AUDIT_PORT:-8000}
    environment:
      <<: *queue
      AUDIT_DEMO_PORT: "8001"
      LLM_BASE_URL: ${LLM_BASE_URL:-}
      LLM_MODEL: ${LLM_MODEL:-}
      LLM_API_KEY: ${LLM_API_KEY:-}
    configs: [*rules]
    ports: ["127.0.0.1:${AUDIT_DEMO_PORT:-8001}:8001"]
    volumes:
      - demo-data:/data
      - redis-password:/secrets/redis:ro
    healthcheck:
      <<: *often
      test: >-
        no_proxy=127.0.0.1
        python -c "import urllib.request as web; web.urlopen('http://127.0.0.1:8001/')"
    depends_on:
      worker: {condition: service_healthy}
    restart: unless-stopped

# Your own files. One that is not named has a stand-in, which nothing reads.
configs:
  rules: {file: "${AUDIT_REDACT_RULES:-Dockerfile}"}
  prices: {file: "${AUDIT_PRICES:-Dockerfile}"}
  alerts: {file: "${AUDIT_ALERTS:-Dockerfile}"}
  oidc-client-id: {file: "${AUDIT_OIDC_CLIENT_ID_FILE:-Dockerfile}"}
  oidc-client-secret: {file: "${AUDIT_OIDC_CLIENT_SECRET_FILE:-Dockerfile}"}
  oidc-groups: {file: "${AUDIT_OIDC_GROUPS_FILE:-Dockerfile}"}
  oidc-issuer: {file: "${AUDIT_OIDC_ISSUER_FILE:-Dockerfile}"}
  oidc-groups-claim: {file: "${AUDIT_OIDC_GROUPS_CLAIM_FILE:-Dockerfile}"}
  oidc-scopes: {file: "${AUDIT_OIDC_SCOPES_FILE:-Dockerfile}"}

volumes:
  postgres-data:
  redis-data:
  worker-data:
  web-data:
  demo-data:
  postgres-password:
  redis-password:
  private-key:
  public-key:
