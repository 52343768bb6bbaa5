"""`vllm serve`, and chats with it."""

import contextlib
import json
import random
import secrets
from concurrent.futures import ThreadPoolExecutor

import openai
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.rig import free_port
from tests.connectors.vllm.turns import is_same
from tests.support import http_get, wait_for


def text(length, seed):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz ", k=length))


class Server:
    def __init__(self, host, model, transfer, *flags, variables=None, address="127.0.0.1"):
        self.url = f"http://{address}:{(port := free_port())}"
        flags += ("--host", address, "--port", port, "--served-model-name", "m", "--dtype", "float32")
        flags += ("--enforce-eager", "--max-model-len", 1024, "--kv-cache-memory-bytes", 32 << 20)
        flags += ("--enable-prompt-tokens-details",)
        flags += ("--kv-transfer-config", json.dumps(transfer)) if transfer else ()
        self.process = host(
            "module", "vllm.entrypoints.cli.main", "serve", model, *map(str, flags), variables=variables
        )
        self._client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)

    def wait_until_up(self):
        def is_up():
            assert not self.process.has_answered(), self.process.log[-6000:]
            with contextlib.suppress(OSError):
                return http_get(f"{self.url}/health") is not None

        wait_for(is_up, 300)

    def ask(self, messages, count=8, salt=None, **options):
        extras = {"return_token_ids": True} | ({"cache_salt": salt} if salt else {})
        return self._client.chat.completions.create(
            model="m",
            messages=messages,
            max_tokens=count,
            temperature=0,
            logprobs=True,
            extra_body=extras,
            **options,
        )

    def reply(self, messages, count=8, salt=None, engine=None):
        headers = {} if engine is None else {"X-data-parallel-rank": str(engine)}
        answer = self.ask(messages, count, salt, extra_headers=headers)
        (choice,), details = answer.choices, answer.usage.prompt_tokens_details
        return {
            "text": choice.message.content,
            "tokens": choice.token_ids,
            "logprobs": [step.logprob for step in choice.logprobs.content],
            "cached": details.cached_tokens if details else 0,
            "length": answer.usage.total_tokens - 1,
        }

    def complete(self, prompt):
        extras = {"return_token_ids": True, "ignore_eos": True}
        answer = self._client.completions.create(
            model="m", prompt=prompt, max_tokens=16, temperature=0, extra_body=extras
        )
        details = answer.usage.prompt_tokens_details
        return answer.id, answer.choices[0].token_ids, details.cached_tokens if details else 0

    def abandon(self, messages):
        with self.ask(messages, 500, stream=True) as stream:
            next(stream), next(stream)

    def metric(self, name, **labels):
        samples = [
            s
            for family in text_string_to_metric_families(http_get(f"{self.url}/metrics"))
            for s in family.samples
        ]
        return sum(
            s.value for s in samples if s.name == f"vllm:{name}" and labels.items() <= s.labels.items()
        )

    def settle(self):
        """Until the saves are done and every block is free."""
        wait_for(lambda: not self.metric("kv_cache_usage_perc") and not self.metric("num_requests_waiting"))


def together(function, *arguments):
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(function, *arguments))


def go_on(chats, replies, seed):
    return [
        [
            *chat,
            {"role": "assistant", "content": reply["text"]},
            {"role": "user", "content": text(20, seed + n)},
        ]
        for n, (chat, reply) in enumerate(zip(chats, replies, strict=True))
    ]


def check_against_cold(server, chats, replies):
    for chat, reply in zip(chats, replies, strict=True):
        reference = server.reply(chat, len(reply["tokens"]), secrets.token_hex(8))
        assert reference["cached"] == 0 and is_same(reply, reference)


def opening(count):
    system = {"role": "system", "content": text(270, 0)}
    return [[system, {"role": "user", "content": text(10 + 13 * n, n + 1)}] for n in range(count)]
