"""What the CLI and the operator use of the client: asking nodes, looking a prompt up, and purging."""

# ruff: noqa: F401
from kvcairn.cluster.cluster import Cluster
from kvcairn.cluster.lookup import Lookup
from kvcairn.cluster.peer import Peer
from kvcairn.cluster.purging import PURGE_SECONDS, purge_cluster, rules_of, rules_on
