"""`kvcairn explain`"""

import functools
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from kvcairn.interfaces.admin import Lookup
from kvcairn.model.identity import as_text, names_model, without_revision
from kvcairn.model.keys import Keys
from kvcairn.protocol import admin_messages
from kvcairn.protocol import messages as wire
from kvcairn.protocol.misses import cause_of, last_loss, other_spaces
from kvcairn_cli.admin.remote import DEFAULT_CACHE, CacheAddress, Remote, reach
from kvcairn_cli.admin.views import misses
from kvcairn_cli.admin.views.spaces import differences
from kvcairn_cli.common.options import CaFile, CredentialFile, Failure, file_option, require_engine
from kvcairn_cli.common.output import AsJson, print_json, printable, table, when

_SPACES_TRIED = 16
_MISSES_LISTED = 50
_DECLINED = {
    "slower": "the engine judged that loading would take longer than computing",
    "another_history": "the engine had a start of its own, and a strict space never joins two histories",
    "load_failed": "the load failed, and the engine computed the tokens",
}


def _why(cause: str, report: wire.Report, traces: list[admin_messages.Traced]) -> str:
    pages = f"pages go on to {report.paged_tokens} tokens, but"
    if cause == "space_differs":
        nearest = min((differences(report.space, s) for s in other_spaces(report, traces)), key=len)
        fields = "; ".join(
            f"{name} is {ours} here and {theirs} there" for name, (ours, theirs) in nearest.items()
        )
        return f"a prompt with this start was stored in another space: {fields}"
    if (loss := last_loss(traces)) and cause == loss.cause:
        return f"more was stored, and was lost at {when(loss.time)}"
    return {
        "complete": "the whole prompt was there",
        "timeout": "Redis or a node was too slow for this prompt, and may hold more",
        "another_history": f"{pages} another run computed them, and a strict space never joins two histories",
        "no_state": f"{pages} with no recurrent state to resume from",
        "node_unreachable": f"{', '.join(report.unreachable)} did not answer, and may hold more",
        "never_stored": "no further whole page or checkpoint of it was stored, as far as nodes recall",
    }[cause]


def _describe(remote: Remote, past: admin_messages.PastLookup) -> dict[str, Any]:
    report, traces = (
        past.report,
        list(remote.ask(admin_messages.trace_of(past), admin_messages.Traced).values()),
    )
    cause = cause_of(report, traces)
    return {
        "request_id": report.request_id,
        "time": past.time,
        "tenant": past.tenant,
        "engine": past.engine,
        "model": report.space.model,
        "space": report.space.digest,
        "prompt_tokens": report.asked_tokens,
        "hit_tokens": report.leased.length,
        "own_tokens": report.own_tokens,
        "loaded_tokens": past.loaded_tokens,
        "declined": past.declined or None,
        "node": report.node or None,
        "tier": report.leased.tier or None,
        "origins": [{"end": end, "origin": origin} for end, origin in report.leased.origins],
        "cause": cause,
        "why": _why(cause, report, traces),
    }


def _lines(lookup: dict[str, Any]) -> list[str]:
    asker = (
        f"{lookup['request_id']} by {lookup['engine']} at {when(lookup['time'])}"
        if lookup["request_id"]
        else "Now"
    )
    place = f", from the {lookup['tier']} tier at {lookup['node']}" if lookup["node"] else ""
    use = f"  loaded {lookup['loaded_tokens']} tokens; the engine had {lookup['own_tokens']} itself"
    if declined := lookup["declined"]:
        use += f"; {declined}: {_DECLINED[declined]}"
    return [
        f"{asker}: tenant {lookup['tenant']}, {lookup['model']} (space {lookup['space'].hex()[:8]})",
        f"  hit {lookup['hit_tokens']} of {lookup['prompt_tokens']} tokens{place}",
        *(
            f"    up to {span['end']}: run {o.run}, engine {o.engine}, pod {o.pod}, {when(o.time)}"
            for span in lookup["origins"]
            for o in [span["origin"]]
        ),
        f"  {lookup['cause']}: {lookup['why']}",
        *([use] if lookup["request_id"] and (lookup["hit_tokens"] or lookup["own_tokens"]) else []),
    ]


def in_words(lookups: list[dict[str, Any]]) -> str:
    return "\n\n".join("\n".join(map(printable, _lines(lookup))) for lookup in lookups)


def of_request(remote: Remote, request_id: str) -> list[dict[str, Any]]:
    answers = remote.ask(admin_messages.Recall(as_text(request_id)), admin_messages.Recalled).values()
    lookups = sorted((past for answer in answers for past in answer.lookups), key=lambda past: past.time)
    if not lookups:
        silent = f", and {', '.join(remote.errors)} did not answer" if remote.errors else ""
        raise Failure(
            f"no node remembers a lookup for {request_id!r}{silent}. It is too old, or reached no node"
        )
    return [_describe(remote, past) for past in lookups]


def _look_up_now(
    remote: Remote, tokens_for: Callable[[str], list[int]], model: str, tenant: str
) -> list[admin_messages.PastLookup]:
    """Look a prompt up in the space where the prompt gets furthest."""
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
        report = Lookup(remote.cluster, keys, deadline, tenant=owner, peek=True).run().report("")
        lookups.append(admin_messages.PastLookup(time.time(), owner, "", report))
    return [max(lookups, key=lambda p: (p.report.leased.length, p.report.paged_tokens, len(p.report.wanted)))]


def _parse_tokens(text: str) -> list[int]:
    words = re.split(r"[\s,]+", text.strip("[], \n"))
    if not all(re.fullmatch(r"[0-9]{1,10}", word) and int(word) < 1 << 32 for word in words):
        raise Failure("--tokens: give token ids with commas, as in 1,52,907")
    return list(map(int, words))


def _name_on_the_hub(weights: str) -> str:
    """A model's name on the hub. Any client may have chosen it, so it must never be taken for a path here."""
    name = without_revision(weights)
    if name == "local" or not re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name) or Path(name).exists():
        raise Failure(f"{name!r} is not a model's name on the hub: name its tokenizer with --tokenizer")
    return name


@functools.cache
def _tokenize(name: str, prompt: str | None, messages: Path | None) -> list[int]:
    require_engine("kvcairn explain with text")
    import transformers

    from kvcairn_engine.errors import BadRequest
    from kvcairn_engine.http.chat import chat_prompt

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


def _list_misses(remote: Remote, model: str, tenant: str, as_json: bool) -> None:
    recent = [
        m for m in misses.recent(remote) if tenant in ("", m["tenant"]) and names_model(model, m["model"])
    ]
    del recent[_MISSES_LISTED:]
    if as_json:
        print_json({"misses": recent})
    else:
        print(
            table(misses.HEADINGS, list(map(misses.row, recent))) if recent else "No node remembers a miss."
        )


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
    list_misses: Annotated[bool, typer.Option("--misses", help="Or list the recent misses.")] = False,
    cache: CacheAddress = DEFAULT_CACHE,
    as_json: AsJson = False,
    credential_file: CredentialFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show what a lookup hit, who computed that, and why it went no further."""
    if sum(given is not None for given in (request_id, prompt, messages, tokens)) + list_misses != 1:
        raise Failure("give one of a request id, --prompt, --messages, --tokens and --misses")
    if list_misses:
        with reach(cache, credential_file, ca_file, read_only=True) as remote:
            _list_misses(remote, model, tenant, as_json)
        return
    ids = None if tokens is None else _parse_tokens(tokens)

    def tokens_for(weights: str) -> list[int]:
        return ids or _tokenize(tokenizer or _name_on_the_hub(weights), prompt, messages)

    with reach(cache, credential_file, ca_file, read_only=True) as remote:
        if request_id is None:
            lookups = [_describe(remote, past) for past in _look_up_now(remote, tokens_for, model, tenant)]
        else:
            lookups = of_request(remote, request_id)
    if as_json:
        print_json({"lookups": lookups})
    else:
        print(in_words(lookups))
