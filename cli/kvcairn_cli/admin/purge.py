"""`kvcairn purge`"""

import sys
from collections import defaultdict
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from kvcairn.interfaces.admin import PURGE_SECONDS, purge_cluster, rules_of
from kvcairn.model.identity import as_label, as_text, names_model
from kvcairn.protocol import admin_messages
from kvcairn.protocol import messages as wire
from kvcairn.util.sizes import format_size
from kvcairn_cli.admin.remote import DEFAULT_CACHE, CacheAddress, Remote, reach
from kvcairn_cli.common.options import CaFile, CredentialFile, Failure
from kvcairn_cli.common.output import AsJson, print_json, printable, table, unreachable


def purge(
    model: Annotated[
        str | None, typer.Option(help="One revision as in org/name@revision, or all as in org/name.")
    ] = None,
    tenant: Annotated[str | None, typer.Option(help="A tenant's name.")] = None,
    origin: Annotated[
        str | None, typer.Option(help="A run, an engine or a pod; also what was computed on it.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Everything.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="Remove nothing, and show the rules.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Remove nothing, and say what would go.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Purge a --model that the cache does not know.")
    ] = False,
    cache: CacheAddress = DEFAULT_CACHE,
    as_json: AsJson = False,
    credential_file: CredentialFile = None,
    ca_file: CaFile = None,
) -> None:
    """Remove from every tier, for good, what was stored up to now and matches all that is given."""
    given = [selector for selector in (model, tenant, origin) if selector is not None]
    if listing:
        if everything or given:
            raise Failure("--list shows all rules, and takes no --model, --tenant, --origin or --all")
        with reach(cache, credential_file, ca_file) as remote:
            _list(remote, as_json)
        return
    if everything == bool(given):
        raise Failure("say what to purge: any of --model, --tenant and --origin, or --all")
    if not all(selector.strip() for selector in given):  # An unset shell variable must not widen a purge.
        raise Failure("--model, --tenant and --origin cannot be empty")
    with reach(cache, credential_file, ca_file) as remote:
        states = remote.states(models=bool(model))
        if any(state.read_only for state in states.values()):
            raise Failure("this credential is read-only, and a purge needs an administrator's")
        if model and not force:
            _check_model(remote, as_text(model), states)
        known = {name for state in states.values() for name in state.tenants}
        if tenant and tenant not in known:
            others = printable(", ".join(sorted(known)))
            print(f"No node knows a tenant {tenant!r}, only {others}.", file=sys.stderr)
        names = as_label(tenant or ""), as_text(model or ""), as_label(origin or "")
        if dry_run:
            _preview(remote, admin_messages.Rule(0, *names), states, as_json)
            return
        done = purge_cluster(remote.cluster, *names)
    if as_json:
        print_json(vars(done))
    else:
        print(
            f"Purged {done.entries} pages and checkpoints from {done.nodes} nodes, "
            f"and {done.redis_entries} from {_shared_tiers(states)}."
        )
        for address, warning in done.warnings.items():
            print(f"{address}: {printable(warning)}")
        for address, why in done.unreachable.items():
            advice = "It learns of the purge from its --peers or from Redis."
            print(f"{address} was not reached ({printable(why)}). {advice}")
    if done.warnings or done.unreachable:
        raise typer.Exit(1)


def _shared_tiers(states: dict[str, admin_messages.NodeState]) -> str:
    if not any(state.s3 for state in states.values()):
        return "Redis"
    return "Redis and S3" if any(state.redis for state in states.values()) else "S3"


def _preview(
    remote: Remote, rule: admin_messages.Rule, states: dict[str, admin_messages.NodeState], as_json: bool
) -> None:
    answers = remote.ask(admin_messages.Preview(rule), admin_messages.Previewed, PURGE_SECONDS).values()
    errors, tiers = dict(remote.errors), defaultdict[str, admin_messages.Amount](admin_messages.Amount)
    in_redis = _preview_redis(remote, rule, states, errors)
    for answer in [*answers, in_redis]:
        for tier, amount in answer.tiers.items():
            tiers[tier].add(amount.bytes, amount.entries)
    entries = sum(answer.entries for answer in answers)
    if as_json:
        counts = {"entries": entries, "redis_entries": in_redis.entries}
        print_json(counts | {"tiers": tiers, "warnings": {}, "unreachable": errors})
    else:
        print(
            f"Would purge {entries} pages and checkpoints from {len(answers)} nodes, "
            f"and {in_redis.entries} from {_shared_tiers(states)}. Nothing has been changed."
        )
        if tiers:
            print(
                table("TIER ENTRIES BYTES", [[t, a.entries, format_size(a.bytes)] for t, a in tiers.items()])
            )
        for line in unreachable(errors):
            print(line)
    if errors:
        raise typer.Exit(1)


def _preview_redis(
    remote: Remote,
    rule: admin_messages.Rule,
    states: dict[str, admin_messages.NodeState],
    errors: dict[str, str],
) -> admin_messages.Previewed:
    """Ask one node what a purge would remove from Redis.

    If there is one and none can ask it, `errors` says why.
    """
    for peer in remote.cluster.peers():
        if (state := states.get(str(peer.address))) and (
            state.redis or state.s3 or (peer.status and peer.status.redis)
        ):
            try:
                answer = peer.ask(
                    admin_messages.Preview(rule, redis=True), admin_messages.Previewed, PURGE_SECONDS
                )
            except OSError as error:
                errors[_shared_tiers(states)] = str(error)
            else:
                errors.pop(_shared_tiers(states), None)
                return answer
    return admin_messages.Previewed()


def _check_model(remote: Remote, model: str, states: dict[str, admin_messages.NodeState]) -> None:
    """Fails for a name that the whole cache does not know. A part that is away might, and is purged later."""
    errors = dict(remote.errors)
    known = {usage.model for state in states.values() for usage in state.models}
    known |= {s.model for state in states.values() for seen in state.engines for s in seen.engine.spaces}
    if errors or any(names_model(model, name) for name in known):
        return
    known |= set(_preview_redis(remote, admin_messages.Rule(0, model=model), states, errors).models)
    # A purge may be repeated, as after a backup of Redis has been restored.
    purged = {rule.model for rule in _rules(remote)}
    if errors or remote.errors or any(names_model(model, name) for name in known | purged):
        return
    raise Failure(
        printable(
            f"the cache has no model {model!r}, and nothing was purged. It has: "
            f"{', '.join(sorted(known)) or 'none'}. If only a disk that is away has it, add --force"
        )
    )


def _rules(remote: Remote) -> set[admin_messages.Rule]:
    rules: set[admin_messages.Rule] = set()
    for peer in remote.ask(wire.Ping(), wire.Pong):
        try:
            rules.update(rules_of(peer)[0])
        except OSError as error:
            remote.errors[str(peer.address)] = str(error)
    return rules


def _list(remote: Remote, as_json: bool) -> None:
    rules = _rules(remote)
    rows: list[dict[str, Any]] = [
        {name: getattr(rule, name) for name in ("order", "time", "kind", "tenant", "model", "origin")}
        | {"key": rule.key.hex()}
        for rule in sorted(rules, key=lambda rule: (rule.order, rule.time))
        if rule.kind in ("purge", "delete")
    ]
    if as_json:
        print_json({"rules": rows, "unreachable": remote.errors})
        return
    for row in rows:
        what = " ".join(f"{name}={row[name]}" for name in ("tenant", "model", "origin", "key") if row[name])
        when = datetime.fromtimestamp(row["time"], UTC)
        print(printable(f"{when:%Y-%m-%d %H:%M:%S} UTC  {row['kind']:6} {what or 'all'}"))
    print(f"{len(rows)} rules.", file=sys.stderr)
    for address, why in remote.errors.items():
        print(f"{address} was not reached ({printable(why)}).", file=sys.stderr)
