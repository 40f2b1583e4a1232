"""The manual's way from a pretrained model to its checkpoint, with transformers as the server."""

import runpy

import numpy as np
import pytest
import scipy.special
import test_manual

import fp8debug as fd

pytestmark = pytest.mark.network
# The page as it stands takes minutes, so it gets three blocks, short texts and named remedies.
BLOCKS, LENGTH = "^layers/(0|15|29)/", 32
REMEDIES = ("centering", "smoothing", "scale_search", "gptq")


def test_the_served_model_has_the_plans_kl_on_unseen_text(tmp_path, monkeypatch):
    for library in ("torch", "transformers", "compressed_tensors"):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(test_manual.ROOT / "benchmarks")
    (code,) = test_manual.blocks(test_manual.ROOT / "docs" / "planning.md", "py")
    (tmp_path / "page.py").write_text(code)
    whole = fd.plan

    def in_part(*args, recipes, **options):
        options |= {"pin": {".": None, BLOCKS: recipes[0]}, "max_bits": 16, "remedies": REMEDIES}
        for key in ("batches", "validation"):
            options[key] = [(ids[:, :LENGTH],) for (ids,) in options[key]]
        return whole(*args, recipes=recipes, **options)

    monkeypatch.setattr(fd, "plan", in_part)
    page = runpy.run_path("page.py")
    from serving import served

    plan, unseen = page["plan"], page["texts"][4:, :LENGTH]
    exact, found = (served(folder)(unseen) for folder in (page["source"], "smollm2-int4"))
    log_p, log_q = (scipy.special.log_softmax(np.float64(z), -1) for z in (exact, found))
    kl = (np.exp(log_p) * (log_p - log_q)).sum(-1).mean()
    assert kl == pytest.approx(plan.validation_kl, rel=0.05)
    assert list(plan.remedies.values()) == [REMEDIES] * 3 * 7
    size = (tmp_path / "smollm2-int4" / "model.safetensors").stat().st_size
    assert size == pytest.approx(plan.weight_bytes, rel=0.01)
