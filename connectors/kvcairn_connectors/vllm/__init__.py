"""vLLM's way into the cache; see docs/vllm.md. Only the connector's name is public."""

import contextlib

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kvcairn_connectors.vllm.connector import KvcairnConnector

__all__ = ["KvcairnConnector"]

# A MultiConnector finds its parts' statistics by their registered names, and not by their modules.
with contextlib.suppress(ValueError):  # It is registered already.
    KVConnectorFactory.register_connector("KvcairnConnector", __name__, "KvcairnConnector")
