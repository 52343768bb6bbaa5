"""In vLLM's environment: `python -m tests.system.gpu.seed FOLDER KIND...` saves seeded models."""

import sys

from tests.connectors.vllm.cpu.models import save_model

for kind in sys.argv[2:]:
    save_model(kind, f"{sys.argv[1]}/{kind}")
