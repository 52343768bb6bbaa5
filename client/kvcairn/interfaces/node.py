"""What a node uses of the client: asking its peers, sending them sequences, and probing itself."""

# ruff: noqa: F401
from kvcairn.cluster.cluster import PING_SECONDS, Cluster
from kvcairn.cluster.lookup import Lookup
from kvcairn.cluster.outcomes import end_session
from kvcairn.cluster.peer import Peer
from kvcairn.cluster.placement import home_of, writable_peers
from kvcairn.cluster.prefetch import Prefetcher, plan
from kvcairn.cluster.purging import rules_of
from kvcairn.cluster.search import Search, near, rng
from kvcairn.transfer.arrays import ArrayStore, load_arrays
from kvcairn.transfer.store import store_alone
from kvcairn.transfer.transports import TRANSPORTS
from kvcairn.transfer.transports.base import NodeMemory, Worker
from kvcairn.transfer.transports.compressed import Compressed, send_compressed
