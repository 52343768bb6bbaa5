"""The sizes of stored entries.

A stored page is its slices, by layer, then part (K or V), then head, followed by one checksum for each. A
stored checkpoint is the same for its tail tokens, its windows and its state groups, with the named state as
one more slice.
"""

from kvcairn.model.layout import Group, Layout
from kvcairn.model.space import Space

SUM_BYTES = 4


def page_slots(space: Space, group: Group) -> int:
    return group.slots(space.page_tokens) if group.is_paged else 0


def checkpoint_slots(space: Space, group: Group, length: int) -> int:
    return group.slots(length % space.page_tokens if group.is_paged else length)


def page_slices(layout: Layout) -> int:
    return sum(group.slices for group in layout.groups if group.is_paged)


def checkpoint_slices(layout: Layout) -> int:
    return sum(group.slices for group in layout.groups) + 1


def page_bytes(space: Space) -> int:
    data = sum(page_slots(space, group) * group.slot_bytes for group in space.layout.groups)
    return data + page_slices(space.layout) * SUM_BYTES


def checkpoint_bytes(space: Space, length: int, state_bytes: int) -> int:
    data = sum(checkpoint_slots(space, group, length) * group.slot_bytes for group in space.layout.groups)
    return data + state_bytes + checkpoint_slices(space.layout) * SUM_BYTES


def has_checkpoint(space: Space, length: int, state_bytes: int) -> bool:
    """Whether a store of these tokens has more to it than whole pages."""
    layout = space.layout
    declared_state = not all(group.is_paged for group in layout.groups)
    has_tail = length % space.page_tokens and not layout.recurrent
    return bool(length and (state_bytes or declared_state or has_tail))
