services:
  cpullm:
    build: .
    command: ["serve", "${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}", "--host", "0.0.0.0"]
    environment: [HF_TOKEN, VLLM_API_KEY]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/cache"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    init: true
    restart: unless-stopped
    stop_grace_period: 20s

volumes:
  cache:
