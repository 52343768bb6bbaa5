"""Which disks belong together.

A sequence is spread over all of a node's disks, so to start without one is to lose nearly everything. And a
disk that was away has missed deletes, so what it holds counts only if its home has listed it all along.
"""

import logging
import secrets

from kvcairn_node.config import StartError
from kvcairn_node.tiers.disk.metadata_log import Membership, MetadataRecord
from kvcairn_node.tiers.disk.volume import Volume

log = logging.getLogger("kvcairn.node")


def _name(volume: Volume) -> str:
    return volume.metadata.membership.own if volume.metadata.membership else ""


def _path(volume: Volume) -> str:
    return str(volume.directory.absolute())


def _is_a_home(volume: Volume) -> bool:
    """A disk that has only ever been alone has no membership."""
    membership = volume.metadata.membership
    return membership.own == membership.home if membership else not volume.metadata.is_empty()


def _has_been_away(volume: Volume, volumes: list[Volume]) -> bool:
    """Whether another went on without it, while it has not gone on alone or with other disks."""
    own = volume.metadata.membership
    if not own or len(own.paths) == 1:
        return False
    others = filter(None, (other.metadata.membership for other in volumes))
    return any(own.own in other.left and own.paths.keys() <= {*other.paths, *other.left} for other in others)


def find_home(volumes: list[Volume], may_lose: bool) -> Volume:
    """The disk with the log of all. Raises StartError if to start on these disks would cost a cache."""
    current = [volume for volume in volumes if not _has_been_away(volume, volumes)]
    homes = list(filter(_is_a_home, current))
    if len(homes) > 1 and not may_lose:
        raise StartError(
            f"{homes[0].directory} and {homes[1].directory} hold two different caches: "
            "leave one out, empty it, or say --shrink-disk to drop the second"
        )
    names, paths = set(map(_name, volumes)), set(map(_path, volumes))
    for volume in current:
        for name, path in volume.metadata.membership.paths.items() if volume.metadata.membership else ():
            if name in names:
                continue
            # Where the path is the same, no flag is mistyped: that disk has been emptied or replaced.
            if path not in paths and not may_lose:
                raise StartError(
                    f"the cache in {volume.directory} is spread over {path} too: give that as --disk or "
                    "--extra-disk, or say --shrink-disk to start without it and lose most of the cache"
                )
            log.warning("the disk that was at %s is gone, and with it most of %s", path, volume.directory)
    return homes[0] if homes else volumes[0]


def strangers(volumes: list[Volume], home: Volume) -> list[Volume]:
    """The disks whose entries do not count."""
    listed = set(home.metadata.membership.paths if home.metadata.membership else ()) - {_name(home)}
    found = []
    for volume in volumes:
        if (volume is not home and _name(volume) not in listed) or _has_been_away(volume, volumes):
            found.append(volume)
        listed.discard(_name(volume))  # A second of that name is a copy.
    return found


def enrol(volumes: list[Volume], home: Volume, new: list[Volume]) -> None:
    """Record that these disks go together, once the `new` ones are empty."""
    if len(volumes) == 1 and not home.metadata.membership:
        return
    # A new home takes over from all the disks, so that it knows the old one if that comes back.
    heirs = [home] if _is_a_home(home) and home not in new else volumes
    memberships = filter(None, (volume.metadata.membership for volume in heirs))
    known = {name for membership in memberships for name in (*membership.paths, *membership.left)}
    for volume in new:
        if volume.metadata.membership:
            log.warning("emptied %s, which has been away or belongs to another cache", volume.directory)
        volume.metadata = volume.metadata.emptied()
    names = {volume: _name(volume) or secrets.token_hex(8) for volume in volumes}
    paths = {name: _path(volume) for volume, name in names.items()}
    left = sorted(known - paths.keys())
    # The home's word counts, so it is last.
    for volume in sorted(volumes, key=lambda volume: volume is home):
        if volume.metadata.membership != (membership := Membership(names[volume], names[home], paths, left)):
            volume.metadata.add(MetadataRecord(membership=membership))
