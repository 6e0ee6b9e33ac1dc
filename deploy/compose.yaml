# TORCHBERRY_API_KEY=$(openssl rand -hex 32) docker compose -f deploy/compose.yaml up --build
services:
  torchberry:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: torchberry
    environment:
      TORCHBERRY_API_KEY: ${TORCHBERRY_API_KEY:?Set it to one or more keys}
      TORCHBERRY_GRPC_PORT: 50051
      # These are passed on if they are set.
      TORCHBERRY_MODELS:
      TORCHBERRY_JWT_SECRET:
      TORCHBERRY_ALLOW_ORIGIN:
      TORCHBERRY_TOKENS_PER_MINUTE:
      HF_TOKEN:
    # For a proxy on this machine that ends TLS.
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:50051:50051
    volumes:
      - data:/data
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 40s
    logging:
      driver: local # which rotates

volumes:
  data:
