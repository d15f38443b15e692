# docs/install.md says how to use this. It takes its variables from the shell, or from a file `.env` beside it.
services:
  v41:
    build: .
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:?set it to a long random key}
    ports:
      # A port that Docker publishes bypasses most firewalls, so other machines reach it only on request.
      - ${V41_PUBLISH:-127.0.0.1:8000}:8000
    volumes:
      - type: bind
        source: ${V41_MODEL:?set it to the model folder}
        target: /models
        read_only: true
      - cache:/var/cache/v41
      - state:/var/lib/v41
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
    shm_size: 2gb  # for vLLM's queues and NCCL's buffers, on up to eight cards
    ulimits:
      memlock: -1
      nofile: 65536
    init: true
    restart: on-failure:5
    stop_grace_period: 2m  # for open requests to end, and for the server to save its state

volumes:
  cache:
  state:
