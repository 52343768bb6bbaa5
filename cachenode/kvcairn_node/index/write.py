"""A store under way. Its entries count from 0: the pages, then the checkpoint."""

import contextlib
import math
import operator
from bisect import bisect_left

from msgspec.structs import replace

from kvcairn.model import hashing
from kvcairn.model.identity import Origin
from kvcairn.protocol import messages as wire
from kvcairn_node.config import WritePolicy
from kvcairn_node.index.allocation.extents import Runs, extents_for
from kvcairn_node.index.eviction.conversations import Lineage
from kvcairn_node.index.eviction.policy import Rank
from kvcairn_node.index.eviction.turns import Fingerprints, Prediction, StoreInfo, fingerprints_of
from kvcairn_node.index.index import Index
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.quotas.shares import SCOPE_BYTES, scoped
from kvcairn_node.index.tree import CHECKPOINT, NONE, PAGE

_END = operator.itemgetter(0)  # Of an origin's span.
_STALE_PART = 0.25  # Of a retention time.


class IndexWrite:
    """One store in the index. Making it skips what is here already, and it must be finished."""

    def __init__(self, index: Index, tenant: str, request: wire.Prepare, now: float = 0.0) -> None:
        """`now` is the monotonic clock."""
        self.request = request
        self.share = index.shares.named(tenant)
        self._index, self._tree, self._residency = index, index.tree, index.residency
        self._room = index.room
        self._keys = scoped(self.share.scope, request.chain)
        self._began = now
        self._has_retention = index.purges.retention.of(tenant) < math.inf
        self._cleared_by = -1  # The serial number of the last rule that it has passed.
        self._origins = [(end, self._ordered(origin)) for end, origin in request.origins]
        self.pages = len(self._keys) - 1
        self.next, self.end = 0, self.pages + (request.checkpoint is not None)
        self.cut = ""  # Why `end` is short of what was offered.
        self.patience = wire.NODE_WAIT_SECONDS  # How much longer it may wait for room.
        self.tip = root = index.root(self.share, request.space)  # The last entry that is in the tree; held.
        self.generation = self._tree.generation[root]
        self._residency.hold(root)
        self._skip_continued(request.continues)
        if not (request.space.strict or request.space.objects):
            self._skip_to_deepest_page()
        self._skip_existing(hashing.split(request.content_hashes))
        self.first_new, self._stored_chain = self.next, list[int]()
        self._lineage, self._to_disk, self._host_only = Lineage(), False, False
        self._displaced = 0
        self.is_outranked = False  # It gets no more room, since all that could make way is worth more.
        self._prediction: Prediction | None = None
        self._grade: int | None = None
        self._rank: Rank | None = None
        has_signals = request.signals.finish or request.signals.running
        if has_signals and request.idle_seconds is None and not request.space.objects:
            self._weigh()
        if self.next < self.end:
            self._fit()
        if self._rank and not request.part:
            self._settle_rank(self._rank)
        if self.next < self.end and request.arrival:
            self._find_room_to_arrive()
        if self.next < self.end:
            earlier = index.first_present(scoped(self.share.scope, request.earlier))
            continued = self.tip if earlier == NONE else earlier
            lineage = Lineage() if continued == root else index.conversations.claim(continued)
            self._lineage = lineage._replace(hits=max(lineage.hits, request.hits))
            self._to_disk |= index.config.write_policy.copies(self._lineage.hits, index.config.hit_threshold)
        if request.opening:
            index.history.stored(self.share.scope + request.opening, index.spaces[root].space)

    def _weigh(self) -> None:
        """Predict a request's return before it takes room, so that it evicts nothing worth more."""
        index, request = self._index, self.request
        length = request.checkpoint.length if request.checkpoint else self.pages * request.space.page_tokens
        self._prediction = prediction = self._predict(self.pages, length)
        # Part of a store is of no use with a state, and another tier may want it all.
        may_be_cut = not (request.space.recurrent or request.signals.keep_seconds)
        has_guarantee = self.share.quota is not None
        is_last_tier = not (self._residency.disk or self._residency.device or index.outbox.policy)
        if prediction and prediction.worths is not None and may_be_cut and is_last_tier and not has_guarantee:
            self._grade = index.policy.grade_for(prediction)
            self._rank = index.policy.rank_of(self._grade, index.policy.now_tick())

    def _settle_rank(self, rank: Rank) -> None:
        """Ranks are told what to send before anything is evicted, so the next victim decides for all."""
        self._rank, free = None, self._residency.host.free
        if self._extents_wanted() > free and self._room.outranks(rank):
            self.end = min(self.end - 1, self.next + free // extents_for(self.request.page_bytes))
            self.cut, self.is_outranked = "outranked", True

    def _ordered(self, origin: Origin) -> Origin:
        purges = self._index.purges
        if not origin.born:  # Nobody's word carries an entry past a later purge.
            return origin if origin.order <= purges.highest else replace(origin, order=purges.highest)
        age = age if (age := self.request.sent - origin.born) > 0 else 0
        if self._has_retention:  # An engine's clock must not decide that.
            origin = replace(origin, time=self._index.now - age)
        return replace(origin, order=purges.order_at(self._began - age), born=0.0)

    def size(self, position: int) -> int:
        checkpoint = self.request.checkpoint
        return checkpoint.size if checkpoint and position == self.pages else self.request.page_bytes

    def alike(self, position: int) -> int:
        """How many entries from this one on are of its kind."""
        return max(1, min(self.pages, self.end) - position)

    def _extents_wanted(self) -> int:
        if self.next >= self.end:
            return 0
        page, last = extents_for(self.request.page_bytes), extents_for(self.size(self.end - 1))
        return (self.end - 1 - self.next) * page + last

    def reserve(self, position: int, most: int) -> list[Runs]:
        """Reserve room for up to `most` entries of one kind, from this one on."""
        places = self._room.reserve(self.size(position), self.share, most, self.request.arrival, self._rank)
        if self._rank:
            self.is_outranked = not places and self._room.outranks(self._rank)
        return places

    def stop(self, why: str) -> None:
        self.end, self.cut = self.next, "outranked" if why == "no_room" and self.is_outranked else why

    def publish(self, reserved: list[Runs], content_hashes: list[bytes]) -> None:
        """Make the next entries visible, or stop the write. Either way `reserved` is taken care of."""
        first, last = self.next, self.next + len(reserved)
        if not self._tree.is_current(self.tip, self.generation):
            self.stop("damaged")
        elif self._is_revoked(self._next_entry()[1]):
            self.stop("purged")
        while self.next < min(last, self.end):
            at, most = self.next - first, self._index.config.max_checkpoints
            if (entry := self._existing(self.tip, content_hashes[at])) != NONE:  # Another writer was faster.
                self._room.unreserve(reserved[at], self.size(self.next), self.share)
                self._advance(entry)
                self.next += 1
            elif self.next == self.pages and not self._residency.make_room_for_checkpoint(self.share, most):
                self.stop("no_room")
            else:  # Nothing follows a new entry, so the others of its kind are new too.
                alike = slice(at, at + self.alike(self.next))
                self._add(reserved[alike], content_hashes[alike])
        for position in range(self.next, last):
            self._room.unreserve(reserved[position - first], self.size(position), self.share)
        if self._to_disk and self.next > first:
            self._residency.save(self.tip)

    def _add(self, reserved: list[Runs], content_hashes: list[bytes]) -> None:
        tree, size, origins = self._tree, self.size(self.next), self._origins
        if self.request.space.objects and (replaced := tree.newest(self._keys[1])) != NONE:
            later = max(origins[-1][1].time, math.nextafter(tree.origin[replaced].time, math.inf))
            origins = [(1, replace(origins[-1][1], time=later))]
            self._residency.remove(replaced, "replaced")
        line, entry, version = [], self.tip, tree.version[self.tip]
        for content_hash in content_hashes:
            kind, key, length = self._next_entry()
            _, origin = origins[bisect_left(origins, length, hi=len(origins) - 1, key=_END)]
            version = hashing.version(version, key[SCOPE_BYTES:], content_hash)
            line.append(entry := tree.add(kind, entry, key, version, content_hash, length, size, origin))
            self.next += 1
        self._index.register(line, self._lineage)
        self._residency.add_to_host(line, reserved, self._host_only)
        self._advance(entry)

    def finish(self) -> wire.Stored:
        index, tip = self._index, self.tip
        if not self._tree.is_current(tip, self.generation):
            return wire.Stored(0, "damaged")
        length = 0 if self.cut and self.request.space.recurrent else self._tree.length[tip]
        chain = self._tree.chain(tip)
        if self.request.idle_seconds is None:
            index.policy.touch(chain)
        else:  # Or the cold sequences that a leaving node sends last would evict the hot ones it sent first.
            index.policy.backdate(chain[self.first_new :], self._last_use())
            for entry in chain[self.first_new :]:
                self._residency.reconsider(entry)
        if chain and not index.is_probe(tip):
            self._learn(chain)
        if self.request.signals.keep_seconds == 0:
            self._give_up()
        if self.cut == "outranked":  # So that a miss is put down to room, and not to the engine.
            index.history.outranked(self._next_entry()[1], index.now)
        if chain and not self.cut and self.request.arrival:
            self._note_arrival(chain[self.first_new :])
        if chain and not index.is_probe(tip):
            self._stored_chain = chain
            if not self.request.arrival:
                size = max(0, len(chain) - self.first_new - 1) * self.request.page_bytes
                size += self._tree.size[tip]
                index.churn.add(extents_for(size) * (len(chain) > self.first_new) / index.capacity, index.now)
        if length:
            index.copy_down(tip, index.conversations.hits(tip))
            if self.request.pinned_seconds and not self.cut:
                with contextlib.suppress(Gone):
                    index.pins.check_room(tip)
                    index.pins.pin(tip, self._began + self.request.pinned_seconds)
        index.copy_up(chain)
        history = index.history_of(tip)
        self._residency.unhold(tip)
        return wire.Stored(length, self.cut, history, self._displaced, tip in index.copies.ends)

    def _last_use(self) -> float:
        return self._index.policy.now() - (self.request.idle_seconds or 0)

    def _find_room_to_arrive(self) -> None:
        index, request, copies = self._index, self.request, self._index.copies
        extents, entries = self._extents_wanted(), self.end - self.next
        if request.arrival != "copy":
            copies.drop_given(extents, entries)
        if request.arrival == "displace":
            last_use = math.inf if request.pinned_seconds else self._last_use()
            self._displaced = copies.displace(self.share, extents, entries, last_use)
        is_at_limit = request.checkpoint and self.share.checkpoints >= index.config.max_checkpoints
        is_past_limit = is_at_limit and request.arrival != "displace"
        if not copies.has_room(self.share, extents, entries) or is_past_limit:
            self.stop("no_room")
        elif self.share.whole_quota and not self.share.excess:  # Until the peers' news says the same.
            self.share.kept = max(self.share.kept, self.share.used) + extents
        if index.config.write_policy != WritePolicy.THROUGH:  # Its room may be in the host tier alone.
            self._host_only |= not self._residency.fits_on_disk(self.tip, extents)

    def _note_arrival(self, new: list[int]) -> None:
        if self.request.superseded and new:
            self._index.policy.supersede(self.tip)
        if self.request.arrival != "copy":
            self._index.copies.keep(self.tip)
        elif new:
            demoted = new[:-1] if self.request.superseded else new  # An old turn stays one.
            self._index.copies.add(self.tip, sum(extents_for(self._tree.size[e]) for e in new), demoted)

    def _fingerprints(self) -> Fingerprints:
        return fingerprints_of(self.share.scope, self.request.chain)[1:]

    def _predict(self, pages: int, length: int) -> Prediction | None:
        request, present = self.request, min(self.first_new, pages)
        sizes = request.space.page_tokens, request.prompt_tokens or length, request.generated, present
        known = StoreInfo(self._fingerprints()[:pages], *sizes, self.share.scope, request.signals)
        return self._index.policy.predict(known)

    def _learn(self, chain: list[int]) -> None:
        index, request, pages = self._index, self.request, min(len(chain), self.pages)
        if request.space.objects:
            return
        if request.idle_seconds is None:
            if prediction := self._prediction or self._predict(pages, self._tree.length[self.tip]):
                index.policy.stored(chain, request.space, prediction)
            else:  # It may go on from a session that had ended.
                index.policy.reinstate(chain)
        elif request.standing and pages and (new := chain[self.first_new :]):
            known = request.standing, self._last_use()
            if prediction := index.policy.arrived(self._fingerprints()[:pages], self.first_new, *known):
                index.policy.stored(chain, request.space, prediction, self.first_new)
                for entry in new:
                    self._residency.reconsider(entry)
        if request.signals.session:
            index.sessions.add(self.share.scope + request.signals.session, chain)

    def _give_up(self) -> None:
        """Act on a conversation's last turn, however little of it was stored."""
        index = self._index
        if session := self.request.signals.session:
            index.end_session(self.share.tenant, session)
        else:
            index.note_given_up(index.sessions.give_up(self.tip))

    def sample(self) -> None:
        """Add a finished write to the estimates for other capacities. Its sender need not wait for that."""
        index, request, chain = self._index, self.request, self._stored_chain
        is_here = bool(chain) and self._tree.is_current(self.tip, self.generation)
        if not (is_here or (self.is_outranked and not chain)):
            return
        if len(chain) > self.pages:
            extents = extents_for(self.size(self.pages))
            index.sizing.stored(index.fingerprint_of(self.tip), [self.tip], extents, 0)
        fingerprints = self._fingerprints()
        # Or a larger cache would have taken the rest too.
        if self.cut not in ("too_large", "no_room", "outranked"):
            fingerprints = fingerprints[: len(chain)]
        sizes = extents_for(request.page_bytes), request.space.page_tokens
        index.sizing.stored(fingerprints, chain, *sizes, self._grade)

    def _is_revoked(self, key: bytes) -> bool:
        """Whether it was computed on something purged, or is an object that has been deleted."""
        purges, space = self._index.purges, self.request.space
        if self._cleared_by != purges.serial:
            tenant, named = self.share.tenant, key if space.objects else b""
            if any(purges.cover(tenant, space.model, origin, named) for _, origin in self._origins):
                return True
            self._cleared_by = purges.serial
        return False

    def _next_entry(self) -> tuple[int, bytes, int]:
        """The next entry's kind, key and length."""
        if self.request.checkpoint and self.next == self.pages:
            return CHECKPOINT, self.share.scope + self.request.checkpoint.key, self.request.checkpoint.length
        return PAGE, self._keys[self.next + 1], (self.next + 1) * self.request.space.page_tokens

    def _skip_continued(self, history: wire.History) -> None:
        if not 0 < history.pages <= self.pages:
            return
        if (page := self._tree.find(self._keys[history.pages], history.version)) != NONE:
            self._advance(page)
            self.next = history.pages

    def _skip_to_deepest_page(self) -> None:
        """Skip to the deepest page that is here.

        In a mixed space any version serves, so there is no need to walk.
        """
        pages, tree = self._tree.count_present(self._keys) - 1, self._tree
        page = tree.newest(self._keys[pages])
        fits = tree.kind[page] == PAGE and tree.root[page] == tree.root[self.tip]
        length = pages * self.request.space.page_tokens
        if (
            pages > self.next
            and fits
            and not (self._has_retention and self._is_stale(tree.chain(page)[0]))
            and (tree.size[page], tree.length[page]) == (self.request.page_bytes, length)
        ):
            self._advance(page)
            self.next = pages

    def _skip_existing(self, content_hashes: list[bytes]) -> None:
        if checkpoint := self.request.checkpoint:
            unknown = [b""] * (self.pages - len(content_hashes))
            content_hashes = [*content_hashes[: self.pages], *unknown, checkpoint.content_hash]
        tip = self.tip
        while self.next < self.end:
            entry = self._existing(tip, content_hashes[self.next] if self.next < len(content_hashes) else b"")
            if entry == NONE:
                break
            tip, self.next = entry, self.next + 1
        self._advance(tip)

    def _existing(self, parent: int, content_hash: bytes) -> int:
        """The entry that already serves for the next one, or NONE."""
        tree, space = self._tree, self.request.space
        _, key, _ = self._next_entry()
        newest = tree.newest(key)
        if newest == NONE:
            return NONE
        if space.objects:  # The later put wins, also when the earlier one comes by hand-over.
            handed_over = self.request.idle_seconds is not None
            return newest if handed_over and tree.origin[newest].time >= self._origins[-1][1].time else NONE
        # In a mixed space the first version serves all, but a checkpoint of another size holds other state.
        is_alike = not space.strict and tree.parent[newest] == parent
        if is_alike and tree.size[newest] == self.size(self.next) and not self._is_stale(newest):
            return newest
        same = tree.find(key, hashing.version(tree.version[parent], key[SCOPE_BYTES:], content_hash))
        if same != NONE and self._is_stale(same):
            tree.origin[same] = replace(tree.origin[same], time=self._origin_at(tree.length[same]).time)
        return same

    def _is_stale(self, entry: int) -> bool:
        """Whether the writer computed an entry again so much later that what follows should outlive it."""
        if not self._has_retention:
            return False
        later = self._origin_at(self._tree.length[entry]).time - self._tree.origin[entry].time
        return later > self._index.purges.retention.of(self.share.tenant) * _STALE_PART

    def _origin_at(self, length: int) -> Origin:
        return self._origins[bisect_left(self._origins, length, hi=len(self._origins) - 1, key=_END)][1]

    def _advance(self, entry: int) -> None:
        self._residency.hold(entry)
        self._residency.unhold(self.tip)
        self.tip, self.generation = entry, self._tree.generation[entry]

    def _fit(self) -> None:
        """Cut the write to what the tiers and the quota can hold, before it evicts anything in vain."""
        host, disk = self._residency.host.capacity, self._residency.disk
        page, last = extents_for(self.request.page_bytes), extents_for(self.size(self.end - 1))

        def fitting(room: int) -> int:
            # Loads and stores pass through the host tier an entry at a time.
            if self.pages and page > host:
                return 0
            whole = last <= host and (self.end - 1) * page + last <= room
            return self.end if whole else min(self.pages, room // page)

        in_host = fitting(host)
        on_disk = min(disk.slots, fitting(disk.extents.capacity)) if disk else 0
        count = max(in_host, on_disk)
        # Pages whose state could never follow them would only push what is resumable off the disk.
        self._host_only = self.request.space.recurrent and on_disk < self.end
        if self.share.quota is not None:
            count = min(count, fitting(self.share.whole_quota or self.share.quota))
        if count < self.end:
            self.cut = "too_large"
            self.end = self.next if self.request.space.recurrent else max(self.next, count)
        # Part of it has to go down whatever the policy, and a part alone could not be resumed there.
        self._to_disk = self.end > in_host
