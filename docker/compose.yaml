# OPSERVE_API_KEY=... docker compose -f docker/compose.yaml up
# On a GPU, add `opserve-cuda` to that command: naming it turns its profile on, and starts only it.
name: opserve

services:
  opserve: &server
    build: {context: .., dockerfile: docker/Dockerfile}
    image: opserve
    ports: ["8000:8000", "8001:8001"]
    environment:
      OPSERVE_API_KEY: ${OPSERVE_API_KEY:?the server needs a key}
      OPSERVE_READ_KEY: ${OPSERVE_READ_KEY:-}
      OPSERVE_DATA: /data
      OPSERVE_GRPC_PORT: "8001"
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

  opserve-cuda:
    <<: *server
    profiles: [cuda]
    build: {context: .., dockerfile: docker/Dockerfile.cuda}
    image: opserve-cuda
    mem_limit: 16g
    deploy: {resources: {reservations: {devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]}}}

volumes:
  data:
  kernels:
