"""The docs' code and commands run and print what the docs show, and so does each example."""

import pathlib
import re
import shlex
import subprocess
import sys

import pytest

import fp8debug as fd
from fp8debug import testing
from fp8debug.cli import demo

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")

# Each script, how it is marked, and something that it prints only if it got to its end.
SCRIPTS = {
    "linen_loop.py": (pytest.mark.manual, "final loss"),
    "nnx_loop.py": (pytest.mark.manual, "final loss"),
    "compare_recipes.py": (pytest.mark.manual, "final loss"),
    "gpt2.py": (pytest.mark.network, "Measured loss increase"),
    "gpt2_port.py": (pytest.mark.network, "They agree"),
    "t5_float16.py": (pytest.mark.network, "Fixed: True"),
}
# The other files of `examples/`, and what runs each.
RUN_BY = {
    "gpt2_model.py": "examples/gpt2.py",
    "gpt2_plan.py": "examples/gpt2.py",
    "gpt2_train.py": "tests/watch/test_main_job.py",
    "t5_model.py": "examples/t5_float16.py",
    "maxtext_train.py": "tests/frameworks/test_maxtext.py",
    "test_numerics.py": "tests/test_pytest_plugin.py",
    "debug.yaml": "tests/config/test_writing.py",
}


def run(folder, *arguments, statuses=(0,)):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, text=True, capture_output=True)
    assert done.returncode in statuses, done.stdout + done.stderr
    return done.stdout


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def script(page):
    return "\n".join(blocks(page, "python"))


def run_python(page, folder):
    (folder / "page.py").write_text(script(page))
    return run(folder, "page.py")


def assert_shows(shown, printed, rel):
    """Each line shown is printed, in order, with its numbers within `rel`. `...` skips lines."""

    def parsed(text):
        lines = (" ".join(line.split()) for line in text.splitlines())
        return [(NUMBER.sub("#", x), [*map(float, NUMBER.findall(x))]) for x in lines if x]

    rest = iter(parsed(printed))
    for words, numbers in parsed(shown):
        if words != "...":
            assert (words, pytest.approx(numbers, rel)) in rest, f"{words}{numbers}\n{printed}"


@pytest.mark.manual
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p != TUTORIAL], ids=lambda p: p.name
)
def test_page(page, tmp_path):
    run_python(page, tmp_path)
    for block in blocks(page, "console"):
        command, _, shown = block.removeprefix("$ ").partition("\n")
        assert_shows(shown, run(tmp_path, "-m", *shlex.split(command), statuses=(0, 1)), rel=0.01)


@pytest.mark.manual
def test_the_demo_shows_what_the_readme_does(tmp_path):
    readme = ROOT / "README.md"
    assert blocks(readme, "python")[0] == demo.SCRIPT
    printed = run(tmp_path, "-m", "fp8debug", "demo", "--steps", "50", "-o", "page.html")
    assert_shows(blocks(readme, "text")[0], printed, rel=0.1)
    assert "An outlier channel grows: block_1/down" in printed
    assert "block_1/down" in (tmp_path / "page.html").read_text()


@pytest.mark.network
def test_tutorial(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    # Rounding to 4 bits magnifies the differences between processors.
    assert_shows("".join(blocks(TUTORIAL, "text")), run_python(TUTORIAL, tmp_path), rel=0.1)


@pytest.mark.parametrize("name", [pytest.param(k, marks=v[0]) for k, v in SCRIPTS.items()])
def test_example(name, tmp_path):
    assert SCRIPTS[name][1] in run(tmp_path, ROOT / "examples" / name)


def test_every_example_is_run():
    found = [path.name for path in ROOT.glob("examples/*") if path.suffix in (".py", ".yaml")]
    assert sorted(found) == sorted(SCRIPTS | RUN_BY)
    for name, runner in RUN_BY.items():
        assert pathlib.Path(name).stem in (ROOT / runner).read_text()


def test_the_reference_lists_every_public_name_once():
    listed = re.findall(r"^::: fp8debug\.(.+)", (ROOT / "docs" / "reference.md").read_text(), re.M)
    assert sorted(listed) == sorted([*fd.__all__, *(f"testing.{n}" for n in testing.__all__)])


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_version_is_the_packages_and_needs_no_jax(tmp_path):
    code = "import sys, fp8debug.cli\ntry: fp8debug.cli.main(['--version'])\n"
    code += "finally: print('jax' in sys.modules)"
    (version,) = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)
    assert run(tmp_path, "-c", code).split() == ["fp8debug", version, "False"]
