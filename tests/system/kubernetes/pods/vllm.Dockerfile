# Like vLLM's image, it has no kvcairn and a PYTHONPATH of its own. vLLM itself is mounted from the machine,
# since an image of 3 GB would take minutes to build, load and unpack.
FROM python:3.11-slim
ENV PYTHONPATH=/engine/site-packages:/engine/checkout HOME=/tmp USER=vllm \
    DO_NOT_TRACK=1 VLLM_NO_USAGE_STATS=1 HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 OMP_NUM_THREADS=1
ENTRYPOINT ["python", "-m", "tests.system.kubernetes.pods.seeded_vllm"]
