"""vLLM's hooks, each passed to the scheduler's or the worker's side.

Only this file and what it imports must work on every vLLM. The rest is imported once the version has passed.
"""

from collections import Counter
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    SupportsHMA,
)

import kvcairn
from kvcairn_connectors.gates import EXACT, RANKS_MISSING, UNCACHED, Gate, as_gate, log
from kvcairn_connectors.vllm.internals.contract import check_release
from kvcairn_connectors.vllm.settings import read_settings
from kvcairn_connectors.vllm.stats import ConnectorMetrics, Stats

if TYPE_CHECKING:
    from kvcairn_connectors.vllm.scheduler.scheduler import SchedulerSide
    from kvcairn_connectors.vllm.worker import WorkerSide


class KvcairnConnector(KVConnectorBase_V1, SupportsHMA):
    """The connector that vLLM makes, once in its scheduler and once in each worker."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._counts: Counter[str] = Counter()
        self._gate: Gate | None = None
        self._cache: kvcairn.Cache | None = None
        self._scheduler: SchedulerSide | None = None
        self._worker: WorkerSide | None = None
        self._has_metrics = True
        # vLLM reads this once we are made. By default it fails a request whose load fails.
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        try:
            self._settings = read_settings(vllm_config.kv_transfer_config)
            self._has_metrics = self._settings.metrics
            if role == KVConnectorRole.SCHEDULER:
                self._connect()
            check_release(self._settings.checked_version)
            from kvcairn_connectors.vllm.internals.config import check_engine

            check_engine(vllm_config)
            if role == KVConnectorRole.SCHEDULER:
                from kvcairn_connectors.vllm.internals.events import catch_publishers

                catch_publishers()
            else:
                from kvcairn_connectors.vllm import worker

                self._worker = worker.WorkerSide(vllm_config, kv_cache_config, self._settings, self._counts)
        except Exception as error:  # noqa: BLE001
            if role == KVConnectorRole.SCHEDULER:
                self._settle(as_gate(error))
            else:  # The scheduler meets the same, and says so.
                log.debug("kvcairn does nothing on this rank", exc_info=True)

    def _connect(self) -> None:
        try:
            self._cache = kvcairn.connect(
                self._settings.address, engine="vllm", timeout=self._settings.timeout
            )
        except ValueError as error:
            raise Gate("settings", str(error)) from error

    def _settle(self, gate: Gate | None, space: kvcairn.Space | None = None) -> None:
        self._gate = gate
        if self._cache:
            self._cache.announce(space, gate.level if gate else EXACT, str(gate or ""))
        if gate:
            log.warning("kvcairn falls back to the level %s. %s", gate.level, gate)
        else:
            log.info("kvcairn is at the level exact, for %s", space and space.model)

    def _on_weights_named(self, base: Future[kvcairn.Space]) -> None:
        assert self._scheduler
        if error := base.exception():
            self._settle(as_gate(error))
        else:
            self._settle(self._scheduler.apart or self._scheduler.gate, base.result())

    def shutdown(self) -> None:
        for part in (self._scheduler, self._worker, self._cache):
            if part:
                part.close()

    # Statistics

    def get_kv_connector_stats(self) -> Stats | None:
        counts = dict(self._counts)
        self._counts.clear()
        return Stats(counts) if counts and self._has_metrics else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> ConnectorMetrics:
        return ConnectorMetrics(*arguments)

    # The scheduler's

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # A lost save is only a miss.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Any]) -> None:
        if self._scheduler or self._gate or not self._cache:  # It comes again after a sleep.
            return
        try:
            from kvcairn_connectors.vllm.scheduler import scheduler

            self._scheduler = scheduler.SchedulerSide(
                *(self._vllm_config, self._kv_cache_config, self._kv_cache_manager, list(metadata.values())),
                *(self._settings, self._cache, self._counts),
            )
        except Exception as error:  # noqa: BLE001
            self._settle(as_gate(error))
        else:
            self._scheduler.spaces.base.add_done_callback(self._on_weights_named)

    def on_new_request(self, request: Any) -> None:
        if not (self._scheduler or self._gate):
            self._settle(Gate(*RANKS_MISSING))
        if self._gate:
            self._counts[f"gated_requests:{self._gate.name}"] += 1
        if self._scheduler and not (self._gate and self._gate.level == UNCACHED):
            self._scheduler.follow(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.matched(request, num_computed_tokens) if self._scheduler else 0
        # Always between steps: a state that is loaded within one is lost if it ends a block.
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """Name no group, so that vLLM still zeroes new blocks.

        A load runs after that, and may not fill its last.
        """
        return ()

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler:
            self._scheduler.admitted(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        return self._scheduler.jobs(scheduler_output) if self._scheduler else KVConnectorMetadata()

    def update_connector_output(self, connector_output: Any) -> None:
        if self._scheduler:
            self._scheduler.take_output(connector_output)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finished(request) if self._scheduler else None

    request_finished = request_finished_all_groups  # A MultiConnector calls this if a part knows no hybrids.

    def has_pending_push_work(self) -> bool:
        return bool(self._scheduler and self._scheduler.saves)

    def has_pending_block_frees(self) -> bool:
        return bool(self._scheduler and self._scheduler.saves.will_free_soon())

    def reset_cache(self) -> bool:
        if self._scheduler:
            self._scheduler.reset(
                "its connector was reset, which a sleep or pause does without reset_connector=false"
            )
        return True

    # The workers'

    @property
    def supports_transfer_polling(self) -> bool:
        return True  # A load that ends during a step is then reported with that step.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        if self._worker:
            self._worker.declare(kv_caches)

    def get_handshake_metadata(self) -> Any:
        return self._worker.greeting if self._worker else None

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        """Start a step's jobs, before its forward pass, on which none depends."""
        super().bind_connector_metadata(connector_metadata)
        if self._worker and type(connector_metadata) is not KVConnectorMetadata:
            self._worker.start(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        if self._worker:
            results.finished_recving, results.failed_recving = self._worker.finished_loads()
        return results

    def build_connector_worker_meta(self) -> Any:
        return self._worker.take_results() if self._worker else None

    def start_load_kv(self, forward_context: Any, **options: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **options: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
