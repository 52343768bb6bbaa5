"""vLLM's way into the cache; see docs/reference/vllm.md. Only the connector's name is public.

__main__.py   the self-check
connector.py  vLLM's hooks, each passed to one of the next two
scheduler/    the scheduler's side: lookups, loads and saves
worker.py     one rank's side: moving bytes
identity/     which space a request is in
internals/    all that reaches into vLLM past its interface for connectors
messages.py   what passes between scheduler and workers
stats.py      counts for vLLM's log and for Prometheus
settings.py   what `kv_connector_extra_config` may hold
"""

import contextlib

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kvcairn_connectors.vllm.connector import KvcairnConnector

__all__ = ["KvcairnConnector"]

# A MultiConnector finds its parts' statistics by their registered names, and not by their modules.
with contextlib.suppress(ValueError):  # It is registered already.
    KVConnectorFactory.register_connector("KvcairnConnector", __name__, "KvcairnConnector")
