"""The engine's errors. Each message is written for the person who will read it."""


class ModelError(Exception):
    """The model cannot be served."""


class Uncacheable(Exception):
    """The model can be served, but what it keeps between tokens cannot safely be stored."""


class BadRequest(Exception):
    """The request cannot be served as it is."""


class ShuttingDown(Exception):
    """The request was broken off so that the engine can stop."""
