import os

from kvcairn.protocol.admin_messages import Loss
from kvcairn_node.index.losses import MAX_LOSSES, LossLog


def test_a_key_s_newest_loss_is_told_unless_it_came_later():
    history, (a, b, never) = LossLog(), (os.urandom(24) for _ in range(3))
    history.lost(a, "evicted", 1.5)
    history.lost(b, "purged", 2)
    history.lost(a, "deleted", 3)
    assert history.losses([a, never, b], 3) == [Loss("deleted", 3), Loss("purged", 2)]
    assert history.losses([a, never, b], 2.5) == [Loss("purged", 2)]


def test_a_store_that_is_outranked_does_not_hide_the_eviction_before_its_lookup():
    history, (evicted, purged, new) = LossLog(), (os.urandom(24) for _ in range(3))
    history.lost(evicted, "evicted", 1)
    history.lost(purged, "purged", 1)
    for key in (evicted, purged, new):
        history.outranked(key, 3)
    assert history.losses([evicted, purged, new], 3) == [Loss("evicted", time) for time in (1, 3, 3)]


def test_old_losses_make_way_for_new_ones():
    history, keys = LossLog(), [number.to_bytes(24) for number in range(4 * MAX_LOSSES)]
    for number, key in enumerate(keys):
        history.lost(key, "evicted", number)
    assert not history.losses(keys[:MAX_LOSSES], len(keys))
    recent = history.losses(keys[-MAX_LOSSES // 4 :], len(keys))
    assert [loss.time for loss in recent] == list(range(len(keys) - MAX_LOSSES // 4, len(keys)))


def test_keys_that_are_lost_again_and_again_push_no_others_out():
    history, keys = LossLog(), [number.to_bytes(24) for number in range(10_000)]
    for key in keys + keys[:200] * 64:
        history.lost(key, "deleted", 1)
    assert len(history.losses(keys, 1)) == len(keys)
