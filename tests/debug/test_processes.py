"""Every analysis takes arrays that span processes, and each process gets one process's answer."""

import json

import jax
import pytest
from debug import every_analysis
from processes import launch


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the processes have CPU devices")
def test_two_processes_get_the_answers_of_one(tmp_path):
    printed = launch(every_analysis.__file__, tmp_path / "two", devices=2, timeout=600)
    first, second = (text.splitlines()[-1] for text in printed)
    assert first == second
    alone = json.loads(json.dumps(dict(every_analysis.answers(tmp_path / "one"))))
    assert alone["guard"] == [[15, 3], [True] * 4, 1]
    assert [kind for kind, *_ in alone["diagnose cast in one shard"]] == ["overflow"]
    close = lambda x: pytest.approx(x, 1e-3) if isinstance(x, float) else x
    assert json.loads(first) == jax.tree.map(close, alone)
