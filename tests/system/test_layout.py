"""The rules on how the source is laid out that ruff and import-linter cannot check."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = sorted(
    path.parent for top in ROOT.glob("[a-z]*/kvcairn*/py.typed") for path in top.parent.rglob("__init__.py")
)
NODES = {
    path: list(ast.walk(ast.parse(path.read_text()))) for package in PACKAGES for path in package.glob("*.py")
}


def packages_in(folder):
    return sorted(path.parent for path in (ROOT / folder).rglob("__init__.py"))


def entries_of(package):
    """By its files, since git leaves a folder behind that has only compiled files in it."""
    files = [path for path in package.rglob("*") if path.is_file() and path.suffix not in (".pyc", ".so")]
    return {path.relative_to(package).parts[0] for path in files}


def name_of(package):
    return str(package.relative_to(ROOT))


@pytest.mark.parametrize("package", PACKAGES + packages_in("benchmarks") + packages_in("tests"), ids=name_of)
def test_a_package_has_at_most_a_dozen_entries(package):
    assert len(entries_of(package)) <= 12


@pytest.mark.parametrize("package", [*PACKAGES, *packages_in("benchmarks"), ROOT / "tests"], ids=name_of)
def test_a_package_says_what_each_entry_is_for(package):
    docstring = ast.get_docstring(ast.parse((package / "__init__.py").read_text()))
    listed = re.findall(r"(?m)^([\w.-]+)/? {2,}\S", docstring)
    assert set(listed) == entries_of(package) - {"__init__.py", "py.typed"}


def test_no_two_classes_have_one_name():
    classes = [node for nodes in NODES.values() for node in nodes if isinstance(node, ast.ClassDef)]
    assert [
        name for name, count in Counter(node.name.lstrip("_") for node in classes).items() if count > 1
    ] == []


def test_no_module_imports_a_private_name_of_another():
    imported = {
        f"{node.module}.{alias.name}"
        for path, nodes in NODES.items()
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("kvcairn")
        for alias in node.names
        if path.parent.name != "kvcairn_kernels"  # It wraps its own extension.
    }
    assert imported and not [name for name in imported if "._" in name]


def test_the_tour_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/internals/tour.md").read_text())
    assert named and not [
        name for name in named if not any([*ROOT.glob(name), *ROOT.glob(f"*/{name}"), "/" not in name])
    ]
