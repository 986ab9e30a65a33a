# export ENGINE_KEY=$(openssl rand -hex 24) WARMCHAT_API_KEY=$(openssl rand -hex 24)
# MODEL=Qwen/Qwen3-32B GPUS=2 docker compose -f docker/compose.vllm.yaml up --build

name: warmchat-vllm

services:
  warmchat:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: cpu
    ports:
      - "${PUBLISH:-127.0.0.1:8000}:8000"  # it speaks no TLS
    environment:
      WARMCHAT_ENGINE: http://vllm:8000
      WARMCHAT_ENGINE_KEY: ${ENGINE_KEY:?set it to a secret}
      WARMCHAT_ENGINE_WAIT: 15m  # a large model takes minutes to load
      WARMCHAT_MODEL: ${MODEL:?set it to a Hugging Face name}
      WARMCHAT_API_KEY: ${WARMCHAT_API_KEY:?set it to KEY or NAME=KEY}
      WARMCHAT_LOG_FORMAT: json
      # These are passed on if they are set.
      WARMCHAT_ALLOW_ORIGIN:
      HF_TOKEN:
    volumes:
      - sessions:/data
    init: true
    stop_grace_period: 15s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    depends_on: [vllm]
    restart: unless-stopped

  vllm:  # no port is published, as its key guards only some of its routes
    image: vllm/vllm-openai:v0.32.0
    command: ["${MODEL}", --tensor-parallel-size, "${GPUS:-2}", --enable-prompt-tokens-details]
    environment:
      VLLM_API_KEY: ${ENGINE_KEY}
      VLLM_NO_USAGE_STATS: "1"
      HF_TOKEN:
    volumes:
      - weights:/root/.cache/huggingface
    shm_size: 16gb  # its workers talk through shared memory
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    restart: unless-stopped

volumes:
  sessions:
  weights:
