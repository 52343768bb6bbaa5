"""`kvcairn purge`"""

import sys
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from kvcairn import _admin, _purging
from kvcairn import _protocol as wire
from kvcairn_cli.admin.remote import DEFAULT_CACHE, CacheAddress, Remote, reach
from kvcairn_cli.common import CaFile, CredentialFile, Failure
from kvcairn_cli.output import AsJson, print_json, printable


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
        states = remote.states()
        known = {name for state in states.values() for name in state.tenants}
        if tenant and tenant not in known:
            others = printable(", ".join(sorted(known)))
            print(f"No node knows a tenant {tenant!r}, only {others}.", file=sys.stderr)
        names = wire.label(tenant or ""), wire.text(model or ""), wire.label(origin or "")
        done = _purging.purge(remote.cluster, *names)
    if as_json:
        print_json(vars(done))
    else:
        print(
            f"Purged {done.entries} pages and checkpoints from {done.nodes} nodes, "
            f"and {done.redis_entries} from Redis."
        )
        for address, warning in done.warnings.items():
            print(f"{address}: {printable(warning)}")
        for address, why in done.unreachable.items():
            advice = "It learns of the purge from its --peers or from Redis."
            print(f"{address} was not reached ({printable(why)}). {advice}")
    if done.warnings or done.unreachable:
        raise typer.Exit(1)


def _list(remote: Remote, as_json: bool) -> None:
    rules: set[_admin.Rule] = set()
    for peer in remote.ask(wire.Ping(), wire.Pong):
        try:
            rules.update(_purging.rules_of(peer)[0])
        except OSError as error:
            remote.errors[str(peer.address)] = str(error)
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
