"""For the benchmark: our connector, which does less for requests whose salt says so."""

from kvcairn_connectors.vllm import KvcairnConnector


class HeldBack(KvcairnConnector):
    def on_new_request(self, request):
        if request.cache_salt != "passed over":
            super().on_new_request(request)

    def request_finished_all_groups(self, request, block_ids):
        if "tails" in request.cache_salt:  # It saves only what vLLM's own offloading would.
            self._scheduler._forget(request.request_id)
        return super().request_finished_all_groups(request, block_ids)
