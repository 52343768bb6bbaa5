"""Kubernetes' quantities."""

import re
from decimal import Decimal

_UNITS = {unit: Decimal(1000) ** power for power, unit in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)}
_UNITS |= {f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)}


def bytes_in(quantity: str | int) -> int:
    """Kubernetes writes what is no whole number of bytes, such as 1.1Gi, in thousandths or less."""
    parts = re.fullmatch(r"([-+]?[\d.]+(?:[eE][-+]?\d+)?)([a-zA-Z]*)", str(quantity))
    assert parts
    return int(Decimal(parts[1]) * _UNITS[parts[2]])
