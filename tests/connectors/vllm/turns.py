"""A conversation's first turn, and the check that its second resumes."""

import random
import secrets

import pytest

REPLY = 8


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(10, 500), k=length)


def cold(engine, tokens, count=REPLY, **options):
    """Under a salt of its own, nothing can be reused."""
    (reply,) = engine.generate([tokens], count, **options | {"salt": secrets.token_hex(8)})
    assert reply["cached"] == 0
    return reply


def first_turn(engine, length, seed=0, **options):
    """Leaves a checkpoint at `length`, and returns the next turn's prompt."""
    tokens = prompt(length - REPLY + 1, seed)
    (reply,) = engine.generate([tokens], REPLY, **options)
    return tokens + reply["tokens"] + prompt(20, seed)


def is_same(reply, reference):
    close = reply["logprobs"] == pytest.approx(reference["logprobs"], abs=2e-4)
    return reply["tokens"] == reference["tokens"] and close


def resumes_at(engine, tokens, reference=None, **options):
    (reply,) = engine.generate([tokens], REPLY, **options)
    assert is_same(reply, reference or cold(engine, tokens, **options))
    return reply["cached"]
