"""In vLLM's worker: once this is imported, the connector takes vLLM for a release that is yet to come."""

import vllm

vllm.__version__ = "0.99.0"


class Newer:
    """For `--worker-extension-cls`."""
