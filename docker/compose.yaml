# OPSERVE_API_KEY=... docker compose -f docker/compose.yaml up
name: opserve

services:
  opserve:
    build: {context: .., dockerfile: docker/Dockerfile}
    image: opserve
    ports: ["8000:8000"]
    environment:
      OPSERVE_API_KEY: ${OPSERVE_API_KEY:?the server needs a key}
      OPSERVE_READ_KEY: ${OPSERVE_READ_KEY:-}
      OPSERVE_DATA: /data
    volumes:
      - ${MODELS:-../models}:/models:ro
      - data:/data
      - kernels:/var/cache/opserve
    mem_limit: 4g
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped

volumes:
  data:
  kernels:
