"""What an engine does of a request. Importing this needs no torch."""

import enum


class Role(enum.StrEnum):
    """Which part of a request an engine runs."""

    COMBINED = "combined"
    PREFILL = "prefill"  # It samples nothing. The first token is the decoder's, from the last hidden vector.
    DECODE = "decode"
