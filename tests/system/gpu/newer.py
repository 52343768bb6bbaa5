"""In vLLM's worker: once this is imported, the connector takes vLLM for a release that is yet to come."""

import vllm
from vllm.renderers import online_renderer

vllm.__version__ = "0.99.0"
vars(online_renderer).setdefault("_OFFLOAD_ONLY_CONNECTORS", frozenset())  # 0.35 lacks it.


class Newer:
    """For `--worker-extension-cls`."""
