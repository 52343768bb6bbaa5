"""The engine's errors. Each message is written for the person who will read it."""

from typing import Any

SHUTTING_DOWN = "the engine is shutting down"


def error_body(message: str, kind: str = "invalid_request_error") -> dict[str, Any]:
    """An error's body, as OpenAI's clients expect it."""
    text = message.encode(errors="replace").decode()  # It may quote half a surrogate pair from a request.
    return {"error": {"message": text, "type": kind, "param": None, "code": None}}


class ModelError(Exception):
    """The model cannot be served."""


class Uncacheable(Exception):
    """The model can be served, but what it keeps between tokens cannot safely be stored."""


class BadRequest(Exception):
    """The request cannot be served as it is."""


class PastLimit(Exception):
    """The request is past a limit, and is answered with this status and body."""

    def __init__(self, status: int, why: str) -> None:
        super().__init__(why)
        self.status, self.body = status, error_body(why, "server_error") if status >= 500 else error_body(why)


class ClientGone(Exception):
    """Nobody is left to read the reply."""


class ShuttingDown(Exception):
    """The request was broken off so that the engine can stop."""
