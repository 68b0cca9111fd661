# A cluster on one machine: a coordinator on SQLite, and workers that share the volume at /data.
#   export TRANCHE_TOKEN=$(openssl rand -hex 32) TRANCHE_WORKER_TOKEN=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build
#   tranche workers --coordinator 127.0.0.1:7420
name: tranche

x-tranche: &tranche
  image: tranche
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  init: true

services:
  coordinator:
    <<: *tranche
    # No TLS, so the port is published on loopback alone.
    command: >-
      coordinator --listen 0.0.0.0:7420 --advertise coordinator:7420 --insecure
      --credentials /etc/tranche/credentials --state /var/lib/tranche/state
    ports: ["127.0.0.1:7420:7420"]
    configs: [{source: credentials, target: /etc/tranche/credentials}]
    volumes: ["state:/var/lib/tranche"]

  worker:
    <<: *tranche
    command: worker --coordinator http://coordinator:7420 --root /data
    environment:
      TRANCHE_TOKEN: ${TRANCHE_WORKER_TOKEN:?}
    volumes: ["data:/data"]
    deploy: {replicas: 2}
    stop_grace_period: 30s

configs:
  credentials:
    content: |
      submit token ${TRANCHE_TOKEN:?}
      worker token ${TRANCHE_WORKER_TOKEN:?}

volumes:
  state:
  data:
