"""The manual names every field and chart value, and none that does not exist."""

import re
from pathlib import Path

import pytest
import yaml

from kvcairn_operator.resources import crds

CHECKOUT = Path(__file__).parents[2]
CHART = CHECKOUT / "charts/kvcairn"


def described(page, heading):
    """What the first column of that section's tables names."""
    section = (CHECKOUT / "docs" / page).read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name for cell in cells for name in re.findall("`(.*?)`", cell)}


def fields(schema, path=()):
    if "properties" not in schema or path[-2:] in (
        ("redis", "podTemplate"),
        ("resources", "requests"),
        ("resources", "limits"),
    ):
        return {".".join(path)}
    return {found for name, inner in schema["properties"].items() for found in fields(inner, (*path, name))}


@pytest.mark.parametrize("kind", ["CacheCluster", "CacheTenant"])
def test_the_reference_has_every_field(kind):
    (version,) = yaml.safe_load(crds.files()[f"{kind.lower()}s.yaml"])["spec"]["versions"]
    assert described("reference/resources.md", kind) == fields(version["schema"]["openAPIV3Schema"])


def test_the_reference_has_every_chart_value():
    def paths(value, path=()):
        if not (isinstance(value, dict) and value) or path[-1:] in (("resources",), ("labels",)):
            return {".".join(path)}
        return {found for name, inner in value.items() for found in paths(inner, (*path, name))}

    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert described("reference/resources.md", "Chart values") == paths(values)
