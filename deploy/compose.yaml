# A scheduler and workers on one host. No port is published. See docs/clusters.md.
name: chunkseg

x-host: &host
  image: chunkseg
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  user: ${CHUNKSEG_USER:?set it to $$(id -u):$$(id -g), so that the key can be read}
  volumes:
    - ${CHUNKSEG_DATA:?set it to the directory of the cohort}:/data
    - ${CHUNKSEG_KEYS:-~/.chunkseg-keys}:/keys:ro

services:
  scheduler:
    <<: *host
    command: [cluster.sh, scheduler, scheduler]
    restart: unless-stopped

  worker:
    <<: *host
    command: [cluster.sh, worker, scheduler, --memory-limit, 2GB]
    depends_on: [scheduler]
    restart: unless-stopped
    deploy:
      replicas: 4

  chunkseg:
    <<: *host
    entrypoint: [cluster.sh, client, chunkseg]
    depends_on: [worker]
    profiles: [client]
