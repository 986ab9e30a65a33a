# export REDIS_PASSWORD=$(openssl rand -hex 24) WARMCHAT_API_KEY=$(openssl rand -hex 24)
# docker compose -f docker/compose.yaml up --build

name: warmchat

services:
  proxy:
    image: haproxy:2.8
    ports:
      - "${PUBLISH:-127.0.0.1:8000}:8000"  # it speaks no TLS
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    environment:
      PROXY_REPLICAS: replica:8000
    ulimits:
      nofile: 65536
    depends_on: [replica]
    networks: [front]
    restart: unless-stopped

  replica:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: cpu
    deploy:
      replicas: 2
    environment:
      WARMCHAT_REDIS_URL: redis://:${REDIS_PASSWORD:?set it to a secret of letters and digits}@redis:6379/0
      WARMCHAT_API_KEY: ${WARMCHAT_API_KEY:?set it to KEY or NAME=KEY}
      WARMCHAT_LOG_FORMAT: json
      # These are passed on if they are set.
      WARMCHAT_MODEL:
      WARMCHAT_THREADS:
      WARMCHAT_KV_MEMORY:
      WARMCHAT_ALLOW_ORIGIN:
      HF_TOKEN:
    volumes:
      - cache:/data  # one for all, so that a session that moves finds its KV
    init: true
    stop_grace_period: 15s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    depends_on:
      redis:
        condition: service_healthy
    networks: [front, back]
    restart: unless-stopped

  redis:
    image: redis:7.4
    command: [redis-server, /etc/redis.conf]
    configs:
      - source: redis
        target: /etc/redis.conf
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 2s
      start_period: 2m
    volumes:
      - sessions:/data
    networks: [back]
    restart: unless-stopped

configs:
  redis:  # a file, as every user of the host can read a command line
    content: |
      appendonly yes
      appendfsync always
      maxmemory-policy noeviction
      requirepass ${REDIS_PASSWORD}

networks:
  front:
  back:
    internal: true

volumes:
  cache:
  sessions:
