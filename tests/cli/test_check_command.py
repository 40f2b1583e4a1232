import json
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import fp8debug as fd
from fp8debug.cli import main

FACTORIES = """
import numpy as np
import jax.numpy as jnp

print("importing")

def fine():
    return (lambda x: jnp.sqrt(x * 1000)), (np.array([1, 100], np.float32),)

def signed():
    return jnp.log, (np.linspace(-1, 1, 50, dtype=np.float32),)

def shapeless():
    return jnp.log

def crashing():
    return (lambda x: x.missing), (np.ones(1),)
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda *words: (main(["check", *words]), *capsys.readouterr())
    sys.modules.pop("factories", None)


def test_the_exit_status_tells_findings_from_none(check):
    status, out, _ = check("factories:fine", "--accuracy", "--print")
    assert status == 0 and "Every output is finite." in out and "they agree" in out
    assert (
        out.startswith("importing\nPassed: finite outputs, accuracy.")
        and "sqrt" in out.split("\n\n")[-1]
    )
    status, out, _ = check("factories.py:fine", "--range", "float16")
    assert status == 1 and "float16 overflows, first at mul" in out
    assert out.removeprefix("importing\n").startswith("Failed: float16's range.")


def test_json_is_strict_and_alone_on_standard_output(check):
    flags = "--json", "--ops", "0:1", "--accuracy", "--range", "float16"
    status, out, _ = check("factories.py:signed", *flags)
    found = json.loads(out, parse_constant=pytest.fail)
    assert (status, found["version"], found["ok"]) == (1, 1, False)
    assert (found["origin"]["value"], found["ops"][0]["nans"]) == ("nan", 25)
    assert found["range"]["nonfinite"] == ["output"] and found["accuracy"]["compiled"]["ok"]


def test_random_inputs_follow_the_seed(check):
    run = lambda seed: check("factories.py:signed", "--random-inputs", "--seed", seed)[1]
    assert run("1") == run("1") != run("2")


def test_a_guards_inputs_replay_in_another_process(check, tmp_path):
    with pytest.raises(fd.NonFiniteError, match="sqrt of a negative") as raised:
        fd.guard(jnp.sqrt, tmp_path)(np.array([1, 2, -3], np.float32))
    command = ["check", "factories.py:fine", "--json", "--inputs", str(raised.value.path)]
    done = subprocess.run([sys.executable, "-m", "fp8debug", *command], capture_output=True)
    origin = json.loads(done.stdout)["origin"]
    assert (done.returncode, origin["index"], origin["operands"][0]["value"]) == (1, [2], -3000)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["factories.py"], "is neither package.module:factory"),
        (["missing.py:fine"], "There is no file missing.py"),
        (["missing.module:fine"], "There is no module 'missing.module'"),
        (["factories.py:fin"], "Did you mean 'fine'"),
        (["factories.py:shapeless"], "must return a function and a tuple"),
        (["factories.py:crashing"], "stopped at the AttributeError above"),
        (["factories.py:fine", "--range", "flaot16"], "not a float dtype"),
        (["factories.py:fine", "--seed", "1"], "without --random-inputs"),
        (["factories.py:fine", "--ops", "50:"], "runs 2 operations"),
        (["factories.py:fine", "--inputs", "factories.py"], "was not saved by fd.guard"),
        (["factories.py:fine", "--inputs", "nothing"], "No such file"),
    ],
)
def test_bad_input_exits_with_2_and_says_why(check, words, message):
    status, _, error = check(*words)
    assert status == 2 and message in error
