"""Bugs to plant, each a change to one line of the product, and the complaints that may catch it."""

import inspect
import textwrap
from types import ModuleType
from typing import NamedTuple

from kvcairn.cluster.peer import Peer
from kvcairn.protocol.channel import Channel
from kvcairn.transfer.load import Load
from kvcairn.transfer.store import _Sending
from kvcairn_node.index.index import Index
from kvcairn_node.index.residency.residency import Residency
from kvcairn_node.index.rules.purges import Purges
from kvcairn_node.index.write import IndexWrite
from kvcairn_node.server import tenants
from kvcairn_node.server.requests import parts, storing
from kvcairn_node.storage.purging import Purging
from kvcairn_node.storage.storage import Storage
from kvcairn_node.storage.transfers.loans import Loans
from kvcairn_node.storage.transfers.pending import PendingWrite
from kvcairn_node.storage.transfers.writing import Writing
from tests.system.simulation import faults


class Bug(NamedTuple):
    owner: type | ModuleType
    method: str
    right: str
    wrong: str
    complaint: str
    faults: tuple = ()  # Those that bring it out soonest.

    def plant(self):
        method = inspect.getattr_static(self.owner, self.method)
        source = textwrap.dedent(inspect.getsource(getattr(method, "fget", method)))
        assert source.count(self.right) == 1, f"{self.method} no longer has `{self.right}`"
        defined = {}
        exec(source.replace(self.right, self.wrong), vars(inspect.getmodule(self.owner)), defined)
        setattr(self.owner, self.method, defined[self.method])


BUGS = {
    "publish-before-every-rank-is-in": Bug(
        PendingWrite,
        "is_complete",
        "kind.missing",
        "kind.missing > kind.size // 2 + 4",
        "not whole|hits have not",
        (faults.killed_rank,),
    ),
    "ignore-a-generation": Bug(
        Index, "let_go", "self.tree.is_current(held.chain[-1], held.generation)", "True", "hold"
    ),
    "trust-the-bytes": Bug(Load, "verify", "if good < count:", "if False:", "wrong bytes"),
    "evict-under-a-reader": Bug(
        Residency, "_may_leave_host", "entry in self.attached", "False", "while it was in use"
    ),
    "keep-expired-leases": Bug(Storage, "keep_time", "index.leases.expire(time.monotonic())", "[]", "a leak"),
    "keep-an-abandoned-write-s-room": Bug(
        Writing, "promised", "enumerate(pending.places,", "enumerate((),", "a leak|hits have not"
    ),
    "store-as-another-tenant": Bug(
        IndexWrite,
        "__init__",
        "index.shares.named(tenant)",
        "index.shares.named('b')",
        "wrong bytes|hits have not",
    ),
    "wait-for-ever": Bug(
        Channel, "allow", "min(until, due(seconds, bulk_bytes))", "1e6", "past its deadline|after its time"
    ),
    "never-forgive-a-node": Bug(
        Peer, "ping", "even_if_silent=True", "", "hits have not returned", (faults.frozen_node,)
    ),
    "never-give-a-loan-back": Bug(Loans, "give_back", "if not loan.users:", "if False:", "a leak"),
    "write-past-the-time-given": Bug(
        _Sending, "move", ", self._until)", ")", "after its time", (faults.frozen_in_an_arena,)
    ),
    "free-a-lost-sender-s-room-at-once": Bug(
        parts, "receive", "may_write and begun", "False", "too soon", (faults.cut_off_in_an_arena,)
    ),
    "take-room-when-a-write-opens": Bug(
        storing,
        "_await_ranks",
        "coordinator.reply(",
        "node.writing.take(pending, True, 0); coordinator.reply(",
        "bytes that have not come",
    ),
    "evict-when-quotas-change": Bug(
        Index,
        "set_quotas",
        "self.residency.budgets.apply_quotas()",
        "r = self.residency.budgets; r.apply_quotas(); a = self.shares.named('a'); "
        "r._trim('quota', r._ends, a, lambda: a.excess)",
        "for an edit",
        (faults.edited_tenants,),
    ),
    "keep-credentials-past-a-typo": Bug(
        tenants, "_without_the_revoked", " if c in listed", "", "revoked credential", (faults.edited_tenants,)
    ),
    "order-by-the-clock": Bug(
        Purges, "next_order", "self.highest + 1", "0", "it is back", (faults.purge, faults.stepped_clock)
    ),
    "keep-a-purge-in-redis-alone": Bug(
        Purging, "save", "if not disk or", "if True or", "it is back", (faults.power_cut_after_a_purge,)
    ),
}
