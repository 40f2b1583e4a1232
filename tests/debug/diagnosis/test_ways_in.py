"""The call itself, its notes and its display; the command; the assertion."""

from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from reference import normal

import fp8debug as fd
from fp8debug import cli, testing

NAME = "<img src=x>&amp;\x1b[31m"
FACTORIES = """
import jax.numpy as jnp

def stuck():
    return lambda w: w - 1e-3, (jnp.ones(8, jnp.bfloat16),)

def moving():
    return lambda w: w - 0.5, (jnp.ones(8, jnp.bfloat16),)
"""


def step(params):
    return {name: w - 1e-3 for name, w in params.items()}


def test_text_notebook_and_page_say_the_same_and_keep_names_as_text(tmp_path):
    findings = fd.diagnose(step, {NAME: np.ones(8, jnp.bfloat16)})
    shown = ElementTree.fromstring(findings._repr_html_())
    assert " ".join(shown.itertext()).split() == repr(findings).split()
    assert {node.tag for node in shown.iter()} == {"div"}
    assert "src=x>&amp;" in repr(findings) and "\x1b" not in repr(findings)
    findings.write(tmp_path / "findings.html")
    page = (tmp_path / "findings.html").read_text()
    assert findings[0].title in page and "src=x&gt;&amp;amp;" in page
    assert "<img" not in page and "\x1b" not in page
    with pytest.raises(ValueError, match="is a folder"):
        findings.write(tmp_path)


def test_the_assertion():
    testing.assert_healthy(step, {"w": np.ones(8, np.float32)})
    with pytest.raises(AssertionError, match=r"(?s)An update is rounded away.*args\[0\]\['w'\]"):
        testing.assert_healthy(step, {"w": np.ones(8, jnp.bfloat16)})


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", [])
    (tmp_path / "mine.py").write_text(FACTORIES)
    run = lambda name, *flags: cli.main(["diagnose", f"{tmp_path / 'mine.py'}:{name}", *flags])
    assert run("stuck", "-o", str(tmp_path / "page.html")) == 1
    assert "mine.py:5" in capsys.readouterr().out
    assert "mine.py:5" in (tmp_path / "page.html").read_text()
    assert run("moving") == 0 and "No findings." in capsys.readouterr().out
    for flags, message in [(["--runs", "0"], "from 1 up"), (["-o", str(tmp_path)], "is a folder")]:
        assert run("stuck", *flags) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_shows_a_progress_bar(progress, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    fd.diagnose(step, {"w": np.ones(8, jnp.bfloat16)}, progress=progress)
    shown = capsys.readouterr()
    assert ("Diagnosing" in shown.err) == progress and not shown.out


def test_bad_calls_are_refused():
    with pytest.raises(TypeError, match="needs values"):
        fd.diagnose(jnp.sin, jax.ShapeDtypeStruct((2,), np.float32))
    with pytest.raises(ValueError, match="returns no array"):
        fd.diagnose(lambda x: None, np.ones(2))


def test_a_loss_is_differentiated_and_the_notes_say_what_is_left():
    w, x = np.zeros((2, 2), np.float32), np.ones((1, 2), np.float32)
    (found,) = findings = fd.diagnose(lambda w, x: jnp.sqrt(x @ w).sum(), w, x)
    assert "spoils the gradient of args[0]" in found.detail
    assert any("Not checked: the optimizer" in note for note in findings.notes)


@pytest.mark.slow
def test_what_cannot_be_opened_or_differentiated_is_noted(capsys):
    def loss(w, x):
        jax.debug.print("chatter")
        x = jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, x.dtype), x @ w)
        return lax.while_loop(lambda total: total < 9, lambda total: 2 * total, (x**2).sum())

    notes = " ".join(fd.diagnose(loss, normal(0, 2, 2), normal(1, 2, 2)).notes)
    assert "the gradient, which JAX cannot take" in notes and "inside pure_callback" in notes
    assert "chatter" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_donating_step_keeps_its_arguments_and_compiles_three_programs():
    @jax.jit(donate_argnums=0)
    def train(w, x):
        return w - 0.1 * jax.grad(lambda w: jnp.tanh(x @ w.astype(x.dtype)).sum())(w)

    w, x = (
        jnp.asarray(normal(0, 8, 8, scale=0.1)),
        jnp.asarray(normal(1, 4, 8).astype(jnp.bfloat16)),
    )
    events = []
    listen = lambda event, *args, **kwargs: events.append(event)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert not fd.diagnose(train, w, x)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert events.count("/jax/core/compile/backend_compile_duration") == 3
    assert not w.is_deleted()


def test_an_instrumented_function_logs_nothing_while_it_is_diagnosed():
    records = []
    watched = fd.instrument(lambda w, x: x @ w, fd.Watch(["max"]), sink=records.extend)
    assert not fd.diagnose(watched, normal(0, 4, 4), normal(1, 2, 4))
    jax.effects_barrier()
    assert not records
