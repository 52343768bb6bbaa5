from datetime import timedelta
from types import SimpleNamespace

from kvcairn.protocol.admin_messages import Progress, Usage
from kvcairn.protocol.peer_messages import BalanceState
from kvcairn_operator.decisions.members import LEAVING_SINCE, Member
from kvcairn_operator.decisions.plan import could_grow, holds, next_step
from kvcairn_operator.decisions.status import cluster_status
from tests.operator.conftest import NOW, cache_with, spec_with


def node(
    ordinal, revision="new", ready=True, leaving=None, state="serving", disk=None, engines="e", age=1, used=0
):
    since = (NOW - timedelta(seconds=age)).isoformat()
    metadata = {"name": f"demo-{ordinal}", "labels": {"controller-revision-hash": revision}}
    if leaving is not None:
        metadata["annotations"] = {LEAVING_SINCE: (NOW - timedelta(seconds=leaving)).isoformat()}
    conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": since}]
    seen = SimpleNamespace(
        incarnation=ordinal,
        reached_peers=range(9),
        progress=Progress(state),
        tiers={"host": Usage(min(used, 20) if disk else used, 100)}
        | ({"disk": Usage(used, 100)} if disk else {}),
        balance=BalanceState(100 - used),
        engines=[SimpleNamespace(engine=SimpleNamespace(id=name)) for name in engines],
    )
    claim = disk and {
        "metadata": {},
        "spec": {"resources": {"requests": {"storage": disk}}, "storageClassName": "fast"},
        "status": {"capacity": {"storage": disk}, "phase": "Bound"},
    }
    return Member(
        {"metadata": metadata, "status": {"conditions": conditions}}, claim, seen if ready else None
    )


def step(members, replicas, **spec):
    """The replicas, and the ordinals that hand over, restart, and lose their volume."""
    made = next_step(spec_with(replicas=replicas, **spec), members, "new", NOW)
    return made.replicas, *(
        [m.ordinal for m in chosen] for chosen in (made.hand_over, made.restart, made.drop_volume)
    )


def test_a_node_is_removed_only_once_it_has_handed_over_or_cannot():
    two = [node(0), node(1)]
    assert step([*two, node(2), node(3)], 2) == (4, [2, 3], [], [])
    assert step([*two, node(2, leaving=5, state="draining")], 2) == (3, [2], [], [])
    assert step([*two, node(2, state="drained")], 2)[0] == 3  # By a person, and perhaps only to its disk.
    refused = node(2, leaving=5, state="drained")
    refused.state.progress.failed = 30
    assert step([*two, refused], 2)[0] == 3
    for done in (
        node(2, leaving=5, state="drained"),
        node(2, leaving=121, state="draining"),
        node(2, ready=False),
    ):
        assert step([*two, done], 2)[0] == 2


def test_a_scale_in_waits_for_a_taker_and_can_be_called_off():
    assert step([node(0, ready=False), node(1)], 1) == (2, [], [], [])
    assert step([node(0), node(1, leaving=5, state="drained")], 2) == (2, [], [], [])


def test_nodes_restart_one_at_a_time_once_engines_have_found_the_last():
    old = [node(0, "old"), node(1, "old")]
    assert step([*old, node(2, "old")], 3)[2] == [2]
    assert step(old, 3)[2] == step([*old, node(2, ready=False)], 3)[2] == []
    assert step([*old, node(2, engines="")], 3)[2] == []
    assert step([*old, node(2)], 3)[2] == step([*old, node(2, engines="", age=61)], 3)[2] == [1]


def test_a_bad_update_stops_at_its_first_node_and_its_fix_goes_ahead():
    assert step([node(0, "old"), node(1, ready=False)], 2)[2] == []
    assert step([node(0, "old"), node(1, "bad", ready=False)], 2)[2] == [1]


def test_a_lone_node_gets_a_surge_node_until_it_is_back():
    assert step([node(0, "old")], 1) == (2, [], [], [])
    assert step([node(0, "old"), node(1)], 1) == (2, [], [0], [])
    assert step([node(0, "old")], 1, surge=False) == (1, [], [0], [])
    assert step([node(1)], 1) == step([node(0, ready=False), node(1)], 1) == (2, [], [], [])
    assert step([node(0), node(1)], 1) == (2, [1], [], [])
    assert step([node(0, "old"), node(1, "bad", ready=False)], 1) == (2, [], [1], [])
    assert step([node(0, "old"), node(1, ready=False, age=3600)], 1) == (2, [], [], [])


def test_a_surge_node_comes_where_peers_have_no_room_and_stays_to_the_end_of_the_update():
    assert step([node(0, "old", used=30), node(1, "old", used=60)], 2) == (2, [], [1], [])
    full = [node(0, "old", used=90), node(1, "old", used=90)]
    assert step(full, 2) == (3, [], [], []) and step(full, 2, surge=False) == (2, [], [1], [])
    assert step([*full, node(2)], 2) == (3, [], [1], [])
    assert step([full[0], node(1), node(2, used=90)], 2) == (3, [], [0], [])
    assert step([node(1), node(2, used=90)], 2) == (3, [], [], [])
    (stuck := node(0, ready=False)).pod["status"]["conditions"].append(
        {"type": "PodScheduled", "reason": "Unschedulable"}
    )
    assert step([stuck, node(1, used=90), node(2, used=90)], 2) == (3, [], [], [])
    assert step([stuck, node(1), node(2, used=90)], 2) == (3, [2], [], [])  # It may be in the other's place.
    assert step([node(0), node(1, used=90), node(2, used=90)], 2) == (3, [2], [], [])
    tiers = {"disk": {"size": "2Gi"}}  # Only what is in memory needs room.
    for used, replicas in [(70, 2), (90, 3)]:
        assert step([node(n, "old", disk="2Gi", used=used) for n in (0, 1)], 2, tiers=tiers)[0] == replicas


def test_an_evicted_node_that_lacks_room_gets_a_surge_node_and_is_told_when_no_more_will_come():
    evicted, other = node(0, state="draining", used=90), node(1, used=90)
    evicted.state.progress.stopping = True
    assert step([evicted, other], 2)[0] == 2
    evicted.state.progress.lacks_room, evicted.state.reached_peers = True, [1]

    def told(*members, **spec):
        made = next_step(spec_with(replicas=2, **spec), list(members), "new", NOW)
        return made.replicas, [hold.room for _, hold in holds(made, list(members))]

    assert told(evicted, other) == (3, ["coming", ""]) and told(evicted, other, surge=False) == (
        2,
        ["none", ""],
    )
    assert told(evicted, other, node(2)) == (3, ["coming", "", ""])
    evicted.state.reached_peers = [1, 2]
    assert told(evicted, other, node(2)) == (3, ["none", "", ""])


def test_a_surge_node_does_not_make_a_cache_ready():
    members, cache = [node(0), node(1, ready=False), node(2)], cache_with(replicas=2)
    made = next_step(cache.spec, members, "new", NOW)
    for member in members:
        member.state = None
    status = cluster_status(cache, members, 2, made, "", [], NOW)
    assert (status.ready, status.conditions[0].status) == ("1/2", "False")


def test_a_cache_scales_to_zero_at_once():
    assert step([node(0, used=50), node(1)], 0) == (0, [], [], [])


def test_volumes_are_added_from_the_lowest_node_up():
    tiers = {"disk": {"size": "2Gi"}}
    assert step([node(1, "old"), node(0, "old")], 3, tiers=tiers)[2] == [0]
    assert step([node(1, "old")], 3, tiers=tiers)[2] == []
    assert step([node(0, disk="2Gi"), node(1, "old")], 3, tiers=tiers)[2] == [1]


def test_a_volume_is_replaced_after_a_hand_over_unless_it_can_grow():
    tiers, other = {"disk": {"size": "2Gi"}}, node(0, "old", disk="4Gi")
    assert step([other, node(1, "old", disk="4Gi")], 2, tiers=tiers) == (2, [1], [], [])
    drained = node(1, "old", disk="4Gi", leaving=1, state="drained")
    assert step([other, drained], 2, tiers=tiers) == step([other, drained], 2) == (2, [1], [1], [1])
    assert step([other, drained], 2, volumeRetention="Retain") == (2, [1], [1], [])

    disk = spec_with(tiers=tiers).tiers.disk
    assert could_grow(disk, node(0, disk="1Gi")) and not could_grow(disk, other)
    members = [node(0, disk="2048Mi"), growing := node(1, "old", disk="2Gi")]
    growing.claim["status"]["capacity"]["storage"] = "1Gi"
    assert step(members, 2, tiers=tiers) == (2, [], [], [])
    growing.claim["status"]["conditions"] = [{"type": "FileSystemResizePending"}]
    assert step(members, 2, tiers=tiers) == (2, [], [1], [])


def test_a_volume_of_another_size_is_kept_until_its_node_has_had_the_chance_to_start():
    tiers, first = {"disk": {"size": "2Gi"}}, node(0, disk="2Gi")
    assert step([first, node(1, "old", ready=False, disk="1Gi")], 2, tiers=tiers) == (2, [], [1], [])
    starting = node(1, ready=False, disk="1Gi")
    assert step([first, starting], 2, tiers=tiers) == (2, [], [], [])
    starting.pod["status"]["containerStatuses"] = [{"restartCount": 1}]
    assert step([first, starting], 2, tiers=tiers) == (2, [1], [1], [1])


def test_another_number_of_disks_replaces_a_nodes_volumes_and_more_start_with_the_lowest():
    def with_two(ordinal, second="1Gi", **options):
        member = node(ordinal, disk="1Gi", **options)
        member.extra_claims = [node(ordinal, disk=second).claim]
        return member

    one, two = ({"disk": {"size": "1Gi", "count": count}} for count in (1, 2))
    assert step([with_two(0), with_two(1)], 2, tiers=two) == (2, [], [], [])
    assert step([node(0, "old", disk="1Gi"), node(1, "old", disk="1Gi")], 2, tiers=two) == (2, [0], [], [])
    drained = with_two(1, revision="old", leaving=5, state="drained")
    assert step([with_two(0, revision="old"), drained], 2, tiers=one) == (2, [1], [1], [1])
    assert could_grow(spec_with(tiers=two).tiers.disk, with_two(0, second="512Mi"))
