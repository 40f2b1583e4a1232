"""flan-t5-small's encoder overflows float16. Find where, and run it in float16 all the same.

python examples/t5_float16.py [google-t5/t5-small]
"""

import json
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
from t5_model import load

import fp8debug as fd


def main(name: str = "google/flan-t5-small") -> None:
    encode, params = load(name)
    texts = json.loads(Path(__file__).with_name("real_models.json").read_text())["t5"]
    ids = jnp.array([texts["google/flan-t5-small"]["ids"]])  # The T5s share a tokenizer.
    exact = jax.jit(encode)(params, ids)

    print("1. With every parameter cast to float16")
    halved = jax.tree.map(lambda array: array.astype(jnp.float16), params)
    print(fd.find_nonfinite(jax.jit(encode), halved, ids) or "Every output is finite.")

    print("\n2. The float32 run, held against float16's range")
    with warnings.catch_warnings(action="ignore", category=fd.RangeWarning):
        found = fd.check_range(encode, params, ids, dtype=jnp.float16)
    print(found)

    print("\n3. In float16, but for what does not fit")
    half = fd.autocast(encode, jnp.float16, keep=found)
    output = jax.jit(half)(params, ids)
    error = jnp.linalg.norm(output - exact) / jnp.linalg.norm(exact)
    matmuls = [op for op in fd.trace_ops(half, params, ids) if op.primitive == "dot_general"]
    wide = [op.layer for op in matmuls if op.dtype != "float16"]
    print(f"Finite: {jnp.isfinite(output).all()}. Relative error against float32: {error:.2%}.")
    print(f"{len(matmuls) - len(wide)} of {len(matmuls)} matmuls are in float16. The rest: {wide}")

    print("\n4. The model of step 1, diagnosed and fixed")
    print(findings := fd.diagnose(encode, halved, ids))
    output = jax.jit(fd.fix(encode, findings))(halved, ids)
    error = jnp.linalg.norm(output - exact) / jnp.linalg.norm(exact)
    print(f"Fixed: {error < 0.01}. Relative error against float32: {error:.2%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
