"""How much of the loss gap between MXFP4 and float32 a plan for training closes, at equal bits.

    python benchmarks/training.py dense experts distilgpt2 [--seeds 3] [--narrow nvfp4]

The usual rule keeps the first block and the head in MXFP8, and its bits are the budget of both
plans. They are made once, at the first seed's checkpoint, on batches that no run sees. A seed sets
the batches and the first weights. Its runs all leave one float32 checkpoint, and each is judged on
held-out text with its own forward pass. The text is Python's own documentation.

distilgpt2 needs `pip install fp8debug[examples]`. To suit a CPU, its vocabulary is cut to the
tokens of that text.
"""

import argparse
import dataclasses
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fp8debug as fd

TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
WIDTH, HEADS, EXPERTS = 64, 4, 4


@dataclasses.dataclass(frozen=True)
class Job:
    logits: Callable
    init: Callable
    tokens: np.ndarray
    ends: str  # the first block and the head
    batch: tuple[int, int]
    early: int  # steps in float32
    steps: int
    rate: float
    held_out: int  # batches

    def sample(self, seed, step, is_held_out=False):
        """Every tenth page of 1,024 tokens is held out."""
        pages = self.tokens[: len(self.tokens) // 1024 * 1024].reshape(-1, 1024)
        text = (pages[::10] if is_held_out else np.delete(pages, np.s_[::10], 0)).ravel()
        rows, length = self.batch
        starts = np.random.default_rng([seed, step]).integers(len(text) - length, size=rows)
        return text[starts[:, None] + np.arange(length + 1)].astype(np.int32)

    def loss(self, params, ids):
        return optax.softmax_cross_entropy_with_integer_labels(
            self.logits(params, ids), ids[:, 1:]
        ).mean()


def attend(qkv, heads):
    q, k, v = (part.reshape(*qkv.shape[:2], heads, -1) for part in jnp.split(qkv, 3, -1))
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*qkv.shape[:2], -1)


def rms_norm(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def routed(block, x):
    """Each gated expert takes the quarter of the tokens that it scores highest."""
    rows = x.reshape(-1, WIDTH)
    gates, taken = jax.lax.top_k(jax.nn.softmax(rows @ block["router"]).T, len(rows) // EXPERTS)
    gate, up = jnp.split(rows[taken] @ block["up"], 2, -1)
    y = (jax.nn.silu(gate) * up) @ block["down"] * gates[..., None]
    return jnp.zeros_like(rows).at[taken].add(y).reshape(x.shape)


def small(has_experts, depth, steps):
    """A byte-level transformer whose blocks are scanned."""

    def init(seed):
        random = np.random.default_rng(seed)
        normal = lambda *shape: random.standard_normal(shape, np.float32)
        stack = lambda *shape: normal(depth, *shape) * shape[-2] ** -0.5
        blocks = {"qkv": stack(WIDTH, 3 * WIDTH), "out": stack(WIDTH, WIDTH) / 2}
        if has_experts:
            blocks["router"] = stack(WIDTH, EXPERTS)
            blocks |= {"up": stack(EXPERTS, WIDTH, 256), "down": stack(EXPERTS, 128, WIDTH)}
        else:
            blocks |= {"up": stack(WIDTH, 256), "down": stack(256, WIDTH) / 2}
        tables = {"bytes": normal(256, WIDTH) * 0.3, "places": normal(32, WIDTH) * 0.3}
        return tables | {"blocks": blocks, "head": normal(WIDTH, 256) * WIDTH**-0.5}

    def logits(params, ids):
        def layer(x, block):
            x += attend(rms_norm(x) @ block["qkv"], HEADS) @ block["out"]
            h = rms_norm(x)
            y = routed(block, h) if has_experts else jax.nn.gelu(h @ block["up"]) @ block["down"]
            return x + y, None

        x = jnp.asarray(params["bytes"])[ids[:, :-1]] + params["places"]
        return rms_norm(jax.lax.scan(layer, x, params["blocks"])[0]) @ params["head"]

    tokens = np.frombuffer(TEXT.encode(), np.uint8)
    return Job(logits, init, tokens, "@0$|^head$", (16, 32), 60, steps, 6e-3, 32)


def distilgpt2(name="distilbert/distilgpt2"):
    from huggingface_hub import hf_hub_download
    from pretrained import encoder
    from safetensors.numpy import load_file

    used, tokens = np.unique(encoder("distilgpt2")(TEXT), return_inverse=True)
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    both = lambda read: {"kernel": read("weight"), "bias": read("bias")}
    stack = lambda part: both(
        lambda leaf: np.stack([stored[f"transformer.h.{i}.{part}.{leaf}"] for i in range(6)])
    )
    parts = {"ln_1": "ln_1", "qkv": "attn.c_attn", "out": "attn.c_proj", "ln_2": "ln_2"}
    parts |= {"up": "mlp.c_fc", "down": "mlp.c_proj"}
    pretrained = {
        "head": stored["transformer.wte.weight"][used],  # It is the embedding too.
        "places": stored["transformer.wpe.weight"][:64],
        "blocks": {short: stack(part) for short, part in parts.items()},
        "ln_f": both(lambda leaf: stored[f"transformer.ln_f.{leaf}"]),
    }

    def logits(params, ids):
        dense = lambda p, x: x @ p["kernel"] + p["bias"]
        norm = lambda p, x: jax.nn.standardize(x, epsilon=1e-5) * p["kernel"] + p["bias"]

        def layer(x, p):
            x += dense(p["out"], attend(dense(p["qkv"], norm(p["ln_1"], x)), 12))
            return x + dense(p["down"], jax.nn.gelu(dense(p["up"], norm(p["ln_2"], x)))), None

        x = jnp.asarray(params["head"])[ids[:, :-1]] + params["places"]
        x = norm(params["ln_f"], jax.lax.scan(layer, x, params["blocks"])[0])
        return jnp.einsum("btd,vd->btv", x, params["head"])

    return Job(logits, lambda seed: pretrained, tokens, "@0$|^head$", (2, 64), 0, 20, 2e-4, 6)


JOBS = {
    "dense": lambda: small(has_experts=False, depth=4, steps=400),
    "experts": lambda: small(has_experts=True, depth=3, steps=300),
    "distilgpt2": distilgpt2,
}


def study(job, seeds, narrow):
    peak, warm_up = job.rate, max(job.steps // 20, 2)
    rate = optax.warmup_cosine_decay_schedule(peak / warm_up, peak, warm_up, job.steps, peak / 10)
    optimizer = optax.adamw(rate, b2=0.95, weight_decay=0.1)

    def train_step(state, ids):
        loss, grads = jax.value_and_grad(job.loss)(state["params"], ids)
        updates, moments = optimizer.update(grads, state["opt_state"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt_state": moments}, loss

    def compiled(fn, config):
        """As a function of the arguments and the step."""
        if config is None:
            return lambda *args: fn(*args[:-1])
        wrapped = fd.collect(fn, config)
        return lambda *args: wrapped(*args[:-1], step=args[-1])[0]

    def advance(train, state, seed, steps):
        for step in steps:
            state, _ = train(state, job.sample(seed, step), step)
        return state

    jitted = jax.jit(train_step, donate_argnums=0)

    def checkpoint(seed):
        params = jax.tree.map(jnp.array, job.init(seed))
        state = {"params": params, "opt_state": optimizer.init(params)}
        return advance(compiled(jitted, None), state, seed, range(job.early))

    def final_losses(config):
        """For each seed; and the CPU seconds of a step, once it is compiled."""
        train, judge = compiled(jitted, config), compiled(jax.jit(job.loss), config)
        losses, steps = [], range(job.early, job.steps)
        for seed in seeds:
            state = jax.block_until_ready(advance(train, checkpoint(seed), seed, steps[:2]))
            start = time.process_time()
            params = jax.block_until_ready(advance(train, state, seed, steps[2:]))["params"]
            seconds = (time.process_time() - start) / len(steps[2:])
            held_out = (job.sample(0, i, is_held_out=True) for i in range(job.held_out))
            losses.append(np.mean([judge(params, ids, 0) for ids in held_out]))
        return np.array(losses), seconds

    params, batches = checkpoint(0)["params"], [(job.sample(1000, i),) for i in range(4)]
    rule = fd.Quantize("mxfp8", layers=job.ends)
    sites = fd.sites(job.loss, params, *batches[0])
    flops = {layer: site.flops for site in sites for layer in site.layers}
    bits = np.average([8 if rule.selects([k]) else 4 for k in flops], weights=[*flops.values()])
    asked = {"batches": batches, "recipes": [narrow, "mxfp8"], "max_bits": float(bits)}
    start = time.process_time()
    plan = fd.plan(job.loss, params, training=True, **asked)
    planning = time.process_time() - start
    print(plan, f"\nPlanning took {planning:.0f} CPU s, compilation included.")
    forward = fd.plan(job.loss, params, logits_fn=job.logits, **asked)
    configs = {
        "4 bits": (4, fd.Quantize(narrow)),
        "usual rule": (bits, fd.Config(fd.Quantize(narrow), rule)),
        "forward-only plan": (forward.bits, forward.config),
        "training plan": (plan.bits, plan.config),
    }
    (exact, _), gaps = final_losses(None), {}
    print(f"float32 ends at {exact.mean():.3f}, after {job.steps} steps of {job.batch} tokens.")
    for name, (own, config) in configs.items():
        losses, seconds = final_losses(config)
        gaps[name] = gap = losses - exact
        closed, each = 1 - gap.mean() / gaps["4 bits"].mean(), 1 - gap / gaps["4 bits"]
        print(
            f"{name:18} {own:.2f} bits, gap {gap.mean():.3f} {gap.round(3)}, closes {closed:.0%} "
            f"({each.min():.0%} to {each.max():.0%}). Planning took {planning / seconds:.0f} of "
            f"its steps of {seconds:.3g} CPU s."
        )
    left = gaps["training plan"].mean() / gaps["usual rule"].mean()
    print(f"The plan leaves {left:.2f} of the gap that the usual rule leaves.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--narrow", choices=["mxfp4", "nvfp4"], default="mxfp4")
    options = parser.parse_args()
    for name in options.jobs:
        print(f"\n{name}, {options.seeds} seeds")
        study(JOBS[name](), range(options.seeds), options.narrow)
