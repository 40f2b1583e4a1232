"""The docs' Python blocks, the docstrings' examples and `examples/` all run."""

import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = ["linen_loop", "nnx_loop", "compare_recipes"]


def run(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.manual
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_page(page, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    run(tmp_path, "page.py")


@pytest.mark.manual
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    assert "final loss" in run(tmp_path, ROOT / "examples" / f"{name}.py")


@pytest.mark.network
def test_distilgpt2_matches_the_reference_figures(tmp_path):
    assert "all 25 layers agree" in run(tmp_path, ROOT / "examples" / "gpt2.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_version_is_the_packages_and_needs_no_jax(tmp_path):
    code = "import sys, fp8debug.cli\ntry: fp8debug.cli.main(['--version'])\n"
    code += "finally: print('jax' in sys.modules)"
    (version,) = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)
    assert run(tmp_path, "-c", code).split() == ["fp8debug", version, "False"]
