"""`kvcairn explain`"""

import functools
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from kvcairn import _admin
from kvcairn import _protocol as wire
from kvcairn._keys import Keys
from kvcairn._lookup import Lookup
from kvcairn._protocol import without_revision
from kvcairn_cli.admin.remote import DEFAULT_CACHE, CacheAddress, Remote, reach
from kvcairn_cli.admin.spaces import differences
from kvcairn_cli.common import CaFile, CredentialFile, Failure, file_option, require_engine
from kvcairn_cli.output import AsJson, print_json, printable, when

_SPACES_TRIED = 16


def _cause(remote: Remote, past: _admin.PastLookup) -> tuple[str, str]:
    """Why the hit went no further, as a name and in words."""
    report, leased = past.report, past.report.leased
    if leased.length == report.asked_tokens:
        return "complete", "the whole prompt was there"
    if report.reason == "timeout":
        return "timeout", "Redis or a node was too slow for this prompt, and may hold more"
    traces = remote.ask(
        _admin.Trace(past.tenant, report.wanted, report.opening, past.time), _admin.Traced
    ).values()
    if losses := [loss for trace in traces for loss in trace.losses]:
        loss = max(losses, key=lambda loss: loss.time)
        return loss.cause, f"more was stored, and was lost at {when(loss.time)}"
    if leased.other_history:
        return "another_history", (
            f"pages go on to {report.paged_tokens} tokens, but another run computed them, and a strict space "
            "never joins two histories"
        )
    if report.reason == "no_state":
        return (
            "no_state",
            f"pages go on to {report.paged_tokens} tokens, but with no recurrent state to resume from",
        )
    if report.unreachable:
        return "node_unreachable", f"{', '.join(report.unreachable)} did not answer, and may hold more"
    others = [
        differences(report.space, s)
        for trace in traces
        for s in trace.spaces
        if s.digest != report.space.digest
    ]
    if others and not leased.length and not report.paged_tokens:
        fields = "; ".join(
            f"{name} is {ours} here and {theirs} there"
            for name, (ours, theirs) in min(others, key=len).items()
        )
        return "space_differs", f"a prompt with this start was stored in another space: {fields}"
    return (
        "never_stored",
        "no further whole page or checkpoint of this prompt was stored, as far as nodes recall",
    )


def _describe(remote: Remote, past: _admin.PastLookup) -> dict[str, Any]:
    report, (cause, words) = past.report, _cause(remote, past)
    return {
        "request_id": report.request_id,
        "time": past.time,
        "tenant": past.tenant,
        "engine": past.engine,
        "model": report.space.model,
        "space": report.space.digest,
        "prompt_tokens": report.asked_tokens,
        "hit_tokens": report.leased.length,
        "node": report.node or None,
        "tier": report.leased.tier or None,
        "origins": [{"end": end, "origin": origin} for end, origin in report.leased.origins],
        "cause": cause,
        "why": words,
    }


def _lines(lookup: dict[str, Any]) -> list[str]:
    asker = (
        f"{lookup['request_id']} by {lookup['engine']} at {when(lookup['time'])}"
        if lookup["request_id"]
        else "Now"
    )
    place = f", from the {lookup['tier']} tier at {lookup['node']}" if lookup["node"] else ""
    return [
        f"{asker}: tenant {lookup['tenant']}, {lookup['model']} (space {lookup['space'].hex()[:8]})",
        f"  hit {lookup['hit_tokens']} of {lookup['prompt_tokens']} tokens{place}",
        *(
            f"    up to {span['end']}: run {o.run}, engine {o.engine}, pod {o.pod}, {when(o.time)}"
            for span in lookup["origins"]
            for o in [span["origin"]]
        ),
        f"  {lookup['cause']}: {lookup['why']}",
    ]


def _recall(remote: Remote, request_id: str) -> list[_admin.PastLookup]:
    answers = remote.ask(_admin.Recall(wire.text(request_id)), _admin.Recalled).values()
    lookups = sorted((past for answer in answers for past in answer.lookups), key=lambda past: past.time)
    if not lookups:
        silent = f", and {', '.join(remote.errors)} did not answer" if remote.errors else ""
        raise Failure(
            f"no node remembers a lookup for {request_id!r}{silent}. It is too old, or reached no node"
        )
    return lookups


def _look_up_now(
    remote: Remote, tokens_for: Callable[[str], list[int]], model: str, tenant: str
) -> list[_admin.PastLookup]:
    """In the space where the prompt gets furthest."""
    states = remote.states().values()
    homes = [
        (seen.tenant, space) for state in states for seen in state.engines for space in seen.engine.spaces
    ]
    homes += [(home.tenant, home.space) for state in states for home in reversed(state.spaces)]
    wanted = {
        (owner, space.digest): space
        for owner, space in homes
        if tenant in ("", owner) and space.is_of(model) and not space.objects
    }
    if not wanted:
        known = ", ".join(sorted({f"{space.model} of tenant {owner}" for owner, space in homes})) or "none"
        raise Failure(f"the cache knows no such model or tenant, only: {known}")
    lookups = []
    for (owner, _), space in list(wanted.items())[:_SPACES_TRIED]:
        keys, deadline = Keys(space, tokens_for(space.model)), time.monotonic() + remote.cluster.timeout
        report = Lookup(remote.cluster, keys, deadline, tenant=owner, peek=True).report("")
        lookups.append(_admin.PastLookup(time.time(), owner, "", report))
    return [max(lookups, key=lambda p: (p.report.leased.length, p.report.paged_tokens, len(p.report.wanted)))]


def _parse_tokens(text: str) -> list[int]:
    words = re.split(r"[\s,]+", text.strip("[], \n"))
    if not all(re.fullmatch(r"[0-9]{1,10}", word) and int(word) < 1 << 32 for word in words):
        raise Failure("--tokens: give token ids with commas, as in 1,52,907")
    return list(map(int, words))


def _name_on_the_hub(weights: str) -> str:
    """Any client may have chosen it, so it must never be taken for a path here."""
    name = without_revision(weights)
    if name == "local" or not re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name) or Path(name).exists():
        raise Failure(f"{name!r} is not a model's name on the hub: name its tokenizer with --tokenizer")
    return name


@functools.cache
def _tokenize(name: str, prompt: str | None, messages: Path | None) -> list[int]:
    require_engine("kvcairn explain with text")
    import transformers

    from kvcairn_engine.chat import chat_prompt
    from kvcairn_engine.errors import BadRequest

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise Failure(f"cannot load the tokenizer {name}; name one with --tokenizer: {error}") from error
    if messages is None:
        return list(tokenizer.encode(prompt))
    try:
        body = json.loads(messages.read_bytes())
        body = body if isinstance(body, dict) else {"messages": body}
        return chat_prompt(tokenizer, body["messages"], {"tools": body.get("tools")})[0]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, BadRequest) as error:
        raise Failure(
            f"--messages: {messages} must hold a chat request or its messages, as JSON: {error}"
        ) from error


def explain(
    request_id: Annotated[
        str | None, typer.Argument(help="A recent request's id, such as a response's `id`.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="Or a prompt to look up now, as text,")] = None,
    messages: Annotated[Path | None, file_option("or as a chat request in JSON,")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="1,2,3", help="or as token ids.")] = None,
    model: Annotated[str, typer.Option(help="Look the prompt up for this model only.")] = "",
    tenant: Annotated[str, typer.Option(help="Look it up for this tenant only.")] = "",
    tokenizer: Annotated[str | None, typer.Option(help="For text.  [default: the model's]")] = None,
    cache: CacheAddress = DEFAULT_CACHE,
    as_json: AsJson = False,
    credential_file: CredentialFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show what a lookup hit, who computed that, and why it went no further."""
    if sum(given is not None for given in (request_id, prompt, messages, tokens)) != 1:
        raise Failure("give one of a request id, --prompt, --messages and --tokens")
    ids = None if tokens is None else _parse_tokens(tokens)

    def tokens_for(weights: str) -> list[int]:
        return ids or _tokenize(tokenizer or _name_on_the_hub(weights), prompt, messages)

    with reach(cache, credential_file, ca_file) as remote:
        found = (
            _look_up_now(remote, tokens_for, model, tenant)
            if request_id is None
            else _recall(remote, request_id)
        )
        lookups = [_describe(remote, past) for past in found]
    if as_json:
        print_json({"lookups": lookups})
    else:
        print("\n\n".join("\n".join(map(printable, _lines(lookup))) for lookup in lookups))
