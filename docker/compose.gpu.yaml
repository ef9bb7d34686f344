# vLLM on this machine's NVIDIA GPUs: docker compose -f compose.yaml -f compose.gpu.yaml up --build --wait
# Every service gets the same image, since all of a Ray cluster must have the same Python and Ray.
x-vllm: &vllm
  image: ${IMAGE:-rollstream:vllm}
  environment:
    ROLLSTREAM_OVERRIDES: >-
      redis=redis://:$${REDIS_PASSWORD}@redis:6379 ray=ray-head:6379 dir=/data engine.kind=vllm ${OVERRIDES:-}

services:
  ray-head:
    <<: *vllm
    build:
      args:
        # Not the slim one: vLLM compiles kernels as it starts.
        BASE_IMAGE: ${BASE_IMAGE:-python:3.12}
        EXTRAS: ${EXTRAS:-vllm}
  ray-worker:
    <<: *vllm
    shm_size: 16gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  scheduler: *vllm
  standby: *vllm
  pipeline: *vllm
  scorer: *vllm
  feeder: *vllm
  gateway: *vllm
  dashboard: *vllm
