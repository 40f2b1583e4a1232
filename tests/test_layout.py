"""The source keeps the shape that docs/architecture.md describes."""

import ast
import collections
import pathlib
import re
import sys
import tomllib

import pytest

ROOT = pathlib.Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for package in ("fp8debug", "pallas_kernels")
    for path in sorted((ROOT / package).rglob("*.py"))
}
# Each may import only those after it.
LAYERS = ["__main__", "cli", "pytest_plugin", "testing", "__init__", "_api", "planning"]
LAYERS += ["checkpoints", "debug", "watch", "report", "runs", "findings", "program", "config"]
LAYERS += ["pages", "files", "numerics", "names", "display", "messages", "compat"]
LAYERS += ["pallas_kernels"]


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def depth(package, *inner):
    """`import fp8debug` itself is lazy, so it counts as the lowest layer of that package."""
    layer = package if package == "pallas_kernels" else (inner or ["compat"])[0]
    return LAYERS.index(layer)


def test_imports_run_one_way():
    upward = [
        (str(path), ".".join(name))
        for path, tree in SOURCES.items()
        for name in imported(tree)
        if name[0] in ("fp8debug", "pallas_kernels")
        and depth(*name) < depth(*path.with_suffix("").parts)
    ]
    assert upward == []


@pytest.mark.parametrize("library", ["jax", "flax"])
def test_only_compat_imports_what_is_private_to(library):
    users = {
        path.name
        for path, tree in SOURCES.items()
        for name in imported(tree)
        if name[0] == library and any(part.startswith("_") for part in name)
    }
    assert users <= {"compat.py"}


def test_ruamel_yaml_is_imported_only_to_read_or_write_a_config():
    users = {
        path.name
        for path, tree in SOURCES.items()
        for node in tree.body
        if isinstance(node, ast.Import | ast.ImportFrom)
        and any({"ruamel", "yaml_file"} & set(name) for name in imported(node))
    }
    assert users == {"yaml_file.py"}


def test_the_parts_of_a_program_import_one_way():
    parts = ["call", "matmuls", "casts", "ir"]  # What builds on `Call` is not listed.
    rank = lambda name: parts.index(name) if name in parts else -1
    upward = [
        (str(path), ".".join(name))
        for path, tree in SOURCES.items()
        if path.parts[1] == "program"
        for name in imported(tree)
        if name[:2] == ["fp8debug", "program"]
        and name[2] != "processes"
        and rank(name[2]) < rank(path.with_suffix("").parts[2])
    ]
    assert upward == []


def test_types_say_what_they_hold():
    lines = [line for path in SOURCES for line in (ROOT / path).read_text().splitlines()]
    assert sum(bool(re.search(r"\bAny\b", line)) for line in lines) < len(lines) / 100


@pytest.mark.parametrize("page", ["architecture.md", "internals.md"])
def test_the_files_that_the_docs_name_exist(page):
    named = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs" / page).read_text())
    exists = lambda name: (ROOT / name).exists() or (ROOT / "fp8debug" / name).exists()
    assert named and [name for name in named if not exists(name)] == []


def test_no_two_classes_share_a_name():
    classes = (node for tree in SOURCES.values() for node in ast.walk(tree))
    counts = collections.Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_whatever_a_module_imports_at_once_is_a_declared_dependency():
    """What JAX itself brings changes: 0.12.2 no longer installs SciPy."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {re.split(r"\W", line)[0] for line in project["dependencies"]}
    declared |= {"upath"} if "universal" in declared else set()  # universal-pathlib's module
    # That one is itself imported only for a PyTorch program.
    trees = (tree for path, tree in SOURCES.items() if path.name != "torch_run.py")
    at_once = (node for tree in trees for node in tree.body)
    statements = (node for node in at_once if isinstance(node, ast.Import | ast.ImportFrom))
    used = {name[0] for node in statements for name in imported(node)}
    assert used - declared - sys.stdlib_module_names == {"fp8debug", "pallas_kernels", "pytest"}
