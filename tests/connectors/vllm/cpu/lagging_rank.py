"""Our connector, whose second rank fails its loads while the file $LAGGING_RANK exists."""

import os

from vllm.distributed import get_tensor_model_parallel_rank

from kvcairn_connectors.vllm import KvcairnConnector


class LaggingRank(KvcairnConnector):
    def bind_connector_metadata(self, jobs):
        if get_tensor_model_parallel_rank() == 1 and os.path.exists(os.environ["LAGGING_RANK"]):
            jobs.loads = {name: job._replace(ticket=None) for name, job in jobs.loads.items()}
        super().bind_connector_metadata(jobs)
