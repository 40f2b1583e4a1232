"""A check is one file in `checks/`."""

import textwrap

import jax.numpy as jnp
import numpy as np

import fp8debug as fd
from fp8debug.debug.diagnosis import checks


def test_the_file_that_the_folder_shows_is_a_whole_check(tmp_path, monkeypatch):
    fn, x = lambda x: jnp.exp(x).astype(np.float32), np.float16([10, 1])
    assert not fd.diagnose(fn, x)
    lines = (line for line in checks.__doc__.splitlines() if line.startswith("    "))
    (tmp_path / "exponents.py").write_text(textwrap.dedent("\n".join(lines)))
    monkeypatch.setattr(checks, "__path__", [*checks.__path__, str(tmp_path)])
    (found,) = fd.diagnose(fn, x)
    assert (found.kind, found.size) == ("near_overflow", float(np.exp(x[0])) / 65504)
    assert found.source.startswith(__file__)
    assert not fd.diagnose(fn, x - 1)
    assert [found.kind for found in fd.diagnose(fn, x + 2)] == ["nonfinite"]
