"""The HiCache storage back end. SGLang calls it on a thread each for lookups, loads and stores."""

from collections import OrderedDict
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolTransferResult

from kvcairn.util.latest import remember
from kvcairn_connectors.gates import as_gate
from kvcairn_connectors.sglang.client import RankClient
from kvcairn_connectors.sglang.internals import config
from kvcairn_connectors.sglang.internals.pools import host_pools, pages_of
from kvcairn_connectors.sglang.sequences import Pools

_KEPT_PATHS = 1024


def _request(extra_info: Any) -> str:
    return str((extra_info.extra_info or {}).get("request_id", ""))


def _hashes(keys: list[str], extra_info: Any) -> list[str]:
    return [*(extra_info.prefix_keys or ()), *keys]


class KvcairnStorage(HiCacheStorage):
    """Moves pages and states between one rank's host pools and the cache, with no copy in between."""

    requires_rank_local_backup = True  # Which ranks store is decided by what their pools hold.

    def __init__(self, storage_config: Any, _options: Any = None) -> None:
        self._config, self.registered_pools = storage_config, dict[str, Any]()
        self._client: RankClient | None = None
        self._paths = OrderedDict[str, list[str]]()

    def on_host_pools_registered(self) -> None:
        self._client = RankClient(self._config.extra_config, self._find_pools)

    def _find_pools(self) -> Pools:
        config.check_hicache()
        return host_pools(self.mem_pool_host, self.registered_pools, self._config)

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        hashes = _hashes(keys, extra_info)
        return self._client.find(_request(extra_info), hashes, len(hashes) - len(keys)) if self._client else 0

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        """A hybrid can resume only where there is a state, and a hit ends at one."""
        pages = self.batch_exists(keys, extra_info)
        states = {transfer.name: pages for transfer in pool_transfers or ()}
        return PoolTransferResult(pages, states, restorable_prefix_pages=[pages] if pages else [])

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return [self._load(keys, extra_info, host_indices, None)] * len(keys)

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {
            each.name: [self._load(each.keys, extra_info, None, int(each.host_indices))] for each in transfers
        }

    def _load(self, keys: list[str], extra_info: Any, indices: Any, slot: int | None) -> bool:
        if not (self._client and (sequences := self._client.sequences)):
            return False
        try:
            blocks = [] if indices is None else pages_of(indices, len(keys))
            return sequences.load(_request(extra_info), _hashes(keys, extra_info), blocks, slot)
        except Exception as error:  # noqa: BLE001  # SGLang would end its scheduler.
            self._client.stop(as_gate(error))
            return False

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        if not (sequences := self._client and self._client.sequences):
            return [True] * len(keys)  # Or SGLang would warn of each, and try again.
        return [sequences.store(_hashes(keys, extra_info), pages_of(host_indices, len(keys)))] * len(keys)

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        """SGLang offers a state before its pages. `store_state` follows once those are stored."""
        return {each.name: [True] * len(each.keys) for each in transfers}

    def note_path(self, hashes: list[str]) -> None:
        """Remember the pages that lead up to a state which is about to be stored."""
        remember(self._paths, hashes[-1], hashes, _KEPT_PATHS)

    def store_state(self, key: str, slot: int) -> None:
        if (sequences := self._client and self._client.sequences) and (hashes := self._paths.get(key)):
            sequences.store(hashes, [], slot)

    def close(self) -> None:
        if self._client:
            self._client.close()

    # SGLang calls the rest only without `interface_v1`, which is gated.

    def exists(self, key: str) -> bool:
        return False

    def get(self, *_: Any, **__: Any) -> None:
        return None

    def batch_get(self, keys: list[str], *_: Any, **__: Any) -> list[None]:
        return [None] * len(keys)

    def set(self, *_: Any, **__: Any) -> bool:
        return True

    batch_set = set
