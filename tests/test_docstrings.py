"""Every public name says what it is for, takes and returns, and the examples are true."""

import doctest
import importlib
import inspect
import pathlib
import re

import pytest

import fp8debug as fd
from fp8debug import testing

ROOT = pathlib.Path(__file__).parents[1]
EXPORTED = {name: getattr(fd, name) for name in fd.__all__} | {
    f"testing.{name}": getattr(testing, name) for name in testing.__all__
}
# The first things that a user calls.
MAIN = ("diagnose", "instrument", "collect", "value_and_grad", "sites", "find_nonfinite", "guard")
MAIN += ("check_range", "autocast", "sensitivity", "plan", "quantize", "stats", "write_report")
# Users build these. The other classes are results or errors, whose constructors are not public.
BUILT = ("Config", "Watch", "Quantize", "Inspect", "Kernel", "Statistic", "testing.Recorder")
BUILT += ("RunWriter", "MetricWriter", "TELogWriter", "TensorBoardWriter", "Tee", "Printer")


def members(owner):
    """The public methods and properties that a class has from this package."""
    for name, member in inspect.getmembers(owner):
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        is_ours = inspect.isroutine(function) and "fp8debug" in str(inspect.getmodule(function))
        if is_ours and not name.startswith("_"):
            yield name, member


PUBLIC = EXPORTED | {
    f"{name}.{member_name}": member
    for name, owner in EXPORTED.items()
    if inspect.isclass(owner)
    for member_name, member in members(owner)
}


def section(text, title):
    found = re.search(rf"^{title}:\n((?:(?: .*)?\n)+)", text + "\n", re.M)
    return found[1] if found else ""


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_documented(name):
    public = PUBLIC[name]
    text = inspect.cleandoc(public.__doc__ or "")
    # A dataclass with no docstring is given its signature for one.
    assert text and not text.startswith(f"{name}("), "It has no docstring."
    is_function = inspect.isfunction(inspect.unwrap(public)) or inspect.ismethod(public)
    if is_function or name in BUILT:
        signature = inspect.signature(public)
        taken = {key for key in signature.parameters if key != "self" and key[0] != "_"}
        described = re.findall(r"^    \**(\w+):", section(text, "Args"), re.M)
        assert set(described) == taken, "Args does not match the signature."
        if is_function and signature.return_annotation not in (None, "None"):
            assert section(text, "Returns") or section(text, "Yields"), "It has no Returns."
    if name in MAIN:
        assert ">>>" in section(text, "Example"), "It has no Example."


def test_the_lists_above_name_what_is_public():
    assert {*MAIN, *BUILT} <= EXPORTED.keys()


def examples():
    for path in sorted(ROOT.glob("fp8debug/**/*.py")):
        if ">>> " in path.read_text():
            module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            yield from (test for test in doctest.DocTestFinder().find(module) if test.examples)


@pytest.mark.manual
@pytest.mark.parametrize("example", list(examples()), ids=lambda example: example.name)
def test_an_example_prints_what_it_shows(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs = {}  # A reader has only what the example imports.
    report = []
    outcome = doctest.DocTestRunner().run(example, out=report.append)
    assert not outcome.failed, "".join(report)
