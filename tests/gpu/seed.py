"""In vLLM's environment: `python -m tests.gpu.seed FOLDER KIND...` saves a seeded model of each kind."""

import sys

from tests.connectors.vllm.models import save_model

for kind in sys.argv[2:]:
    save_model(kind, f"{sys.argv[1]}/{kind}")
