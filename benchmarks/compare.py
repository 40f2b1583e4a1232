"""How often `fd.compare` is right, and what it costs.

python benchmarks/compare.py twins [COUNT]    random programs against rewritten twins
python benchmarks/compare.py distilgpt2       against transformers, healthy and with a fault
python benchmarks/compare.py smollm2          likewise
python benchmarks/compare.py depth            ten times the layers
"""

import collections
import dataclasses
import functools
import resource
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import fp8debug as fd

sys.path.append(str(Path(__file__).parents[1] / "tests" / "debug" / "compare"))


def random_twins(count=30, first_seed=84200):
    """The seeds are not those of the tests. Every third reference is in PyTorch."""
    import twins

    score = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first_seed, first_seed + int(count)):
            healthy, faulty = (twins.make(seed, Path(folder), n, seed % 3 == 0) for n in (0, 1))
            score["verdicts"] += 2
            score["right verdicts"] += not fd.compare(
                healthy.reference, healthy.candidate, tolerance=1
            )
            found = fd.compare(faulty.reference, faulty.candidate, tolerance=1)
            score["right verdicts"] += bool(found)
            off = twins.lines_apart(found[0].source, faulty.lines[0]) if found else np.inf
            score.update(
                {"the line": off == 0, "within one line": off <= 1, "more": len(found) > 1}
            )
            print(seed, faulty.traits, f"{off} lines off", flush=True)
    print(dict(score))


def timed(name, reference, candidate):
    start, wall = time.process_time(), time.perf_counter()
    findings = fd.compare(reference, candidate)
    seconds = time.process_time() - start
    print(f"{name}: {seconds:.0f} CPU seconds, {time.perf_counter() - wall:.0f} on the clock")
    print(findings, flush=True)
    return seconds


def real_model(name):
    import pretrained
    import torch
    import transformers

    hub = pretrained.HUB_NAMES[name]
    model = transformers.AutoModelForCausalLM.from_pretrained(hub, dtype=torch.float32).eval()
    if name == "smollm2":
        healthy, _, params, _ = pretrained.smollm2()
        faulty = pretrained.smollm2(theta=1e4)[0]
    else:
        port, params = pretrained.gpt2_model.load()
        healthy, faulty = port.apply, dataclasses.replace(port, heads=8).apply
    ids = np.int32([next(iter(pretrained.TEXTS.values()))["distilgpt2"]]) % model.config.vocab_size
    reference = torch.no_grad()(lambda: model(torch.tensor(ids), use_cache=False).logits)
    reference(), healthy(params, ids)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    weights, before = 8 * model.num_parameters(), pages * resource.getpagesize()
    for label, port in (("With a fault", faulty), ("Healthy", healthy)):
        timed(label, reference, functools.partial(port, params, ids))
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(
            f"Peak memory in float64 weights: {peak / weights:.1f} for the whole process,", end=" "
        )
        print(f"{(peak - before) / weights:.1f} beyond the loaded models", flush=True)


def depth():
    rng = np.random.default_rng(0)
    x = jnp.float32(rng.normal(size=(16, 32)))

    def model(weights, last=jnp.tanh):
        y = x
        for w in weights:
            y = y + jnp.tanh(jax.nn.standardize(y) @ w)
        return last(y)

    def seconds(layers):
        weights = list(jnp.float32(rng.normal(0, 0.02, (layers, 32, 32))))
        return timed(f"{layers} layers", lambda: model(weights), lambda: model(weights, jnp.sin))

    _, few, many = map(seconds, (2, 20, 200))
    print(f"Ten times the layers take {many / few:.1f} times as long.")


if __name__ == "__main__":
    job, *rest = sys.argv[1:] or ["twins"]
    {"twins": random_twins, "depth": depth}.get(job, functools.partial(real_model, job))(*rest)
