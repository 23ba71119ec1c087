# One compute worker for each GPU. `compute` takes GPU 0, and the profiles gpu1, gpu2 and gpu3 add the others.
x-on-gpu: &on-gpu
  image: couchside-gpu:${IMAGE_TAG:-0.1.0}
  environment:
    COUCHSIDE_DEVICE: cuda # a worker that finds no GPU then stops, and does not quietly use the CPU

x-further: &further
  <<: *on-gpu
  extends: {file: docker-compose.yml, service: compute}

services:
  compute:
    <<: *on-gpu
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: gpu
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}}

  compute-gpu1:
    <<: *further
    profiles: [gpu1]
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}}

  compute-gpu2:
    <<: *further
    profiles: [gpu2]
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["2"], capabilities: [gpu]}]}}}

  compute-gpu3:
    <<: *further
    profiles: [gpu3]
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["3"], capabilities: [gpu]}]}}}
