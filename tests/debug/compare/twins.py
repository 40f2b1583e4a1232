"""Random programs, each with a twin that is written differently, and may have one planted change.

A program is a few stages. Each stage has a plain spelling in JAX, one in PyTorch, and rewritten
ones. In those, `{right|wrong|...}` marks where a change can be planted. The twin also has other
names for its weights and stores them transposed, and may be scanned, sharded or in bfloat16.
"""

import dataclasses
import functools
import importlib.util
import random
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

B, T, D, N, H, F = 4, 6, 16, 2, 8, 24
SHAPES = {"g": (D,), "b": (D,), "up": (D, F), "gate": (D, F), "down": (F, D), "taps": (3, D)}
SHAPES |= dict.fromkeys("qkvo", (D, D)) | {"places": (T + 2, D)}
CHOICE = re.compile(r"\{([^{}]*)\}")


@dataclasses.dataclass
class Stage:
    plain: str
    torch: str
    rewritten: list[str]


STAGES = {
    "layer_norm": Stage(
        """c = x - x.mean(-1, keepdims=True)
        x = c / jnp.sqrt((c**2).mean(-1, keepdims=True) + 1e-3) * w["g"] + w["b"]""",
        'x = nn.layer_norm(x, [D], w["g"], w["b"], 1e-3)',
        [
            """mean = x.mean({-1|1}, keepdims=True)
            power = (x * x).mean(-1, keepdims=True)
            spread = power {- mean * mean|+ mean * mean}
            scale = lax.rsqrt(spread + {1e-3|1e-1})
            y = (x - mean) * (scale * w.{g|b})
            x = y {+|-} w.b""",
            """spread = jnp.var(x, -1, keepdims=True, ddof={0|1})
            root = {jnp.sqrt(spread + 1e-3)|jnp.sqrt(spread) + 1e-1}
            y = (x - x.mean(-1, keepdims=True)) / root
            x = w.b + y * {w.g|(1 + w.g)}""",
        ],
    ),
    "rms_norm": Stage(
        'x = x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-3) * w["g"]',
        'x = nn.rms_norm(x, [D], w["g"], 1e-3)',
        [
            """scaled = x * w.g
            power = jnp.{mean|sum}(jnp.square(x), -1, keepdims=True)
            root = jnp.sqrt(power + {1e-3|5e-2})
            x = scaled / root"""
        ],
    ),
    "gated": Stage(
        'x = x + (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]',
        'x = x + (nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]',
        [
            """both = jnp.einsum("btd,fd->btf", x, jnp.concatenate([w.gate, w.up]))
            {gate, up|up, gate} = jnp.split(both, 2, -1)
            opened = {gate / (1 + jnp.exp(-gate))|jax.nn.relu(gate)|jax.nn.sigmoid(gate)}
            hidden = up {*|+} opened
            update = hidden @ w.down.T
            x = {update + x|update|update + 0.5 * x}"""
        ],
    ),
    "mlp": Stage(
        'x = x + jax.nn.gelu(x @ w["up"], approximate=False) @ w["down"] + w["b"]',
        'x = x + nn.linear(nn.gelu(x @ w["up"]), w["down"].T, w["b"])',
        [
            """rows = x.reshape(-1, D)
            hidden = (w.{up|gate} @ rows.T).T
            hidden = {jax.nn.gelu(hidden, approximate=False)|hidden * jax.nn.sigmoid(hidden)}
            update = hidden @ w.down.T{ + w.b|}
            x = x + update.{reshape(x.shape)|reshape(T, -1, D).swapaxes(0, 1)}"""
        ],
    ),
    "attention": Stage(
        """q, k, v = ((x @ w[n]).reshape(B, T, N, H).transpose(0, 2, 1, 3) for n in "qkv")
        s = jnp.where(jnp.tri(T, dtype=bool), q @ k.swapaxes(2, 3) / H**0.5, -jnp.inf)
        x = x + (jax.nn.softmax(s) @ v).transpose(0, 2, 1, 3).reshape(B, T, D) @ w["o"]""",
        """q, k, v = ((x @ w[n]).view(B, T, N, H).transpose(1, 2) for n in "qkv")
        y = nn.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + y.transpose(1, 2).reshape(B, T, D) @ w["o"]""",
        [
            """fused = jnp.stack([w.q, w.k, w.v]).reshape(3, N, H, D)
            {q, k, v|q, v, k} = jnp.einsum("btd,cnhd->cbtnh", x, fused)
            q = q * {H**-0.5|D**-0.5|1 / H}
            s = jnp.einsum("btnh,bsnh->bnts", q, k)
            s = s - 1e9 * (jnp.arange(T) > jnp.arange(T)[:, None]{| + 1}).astype(s.dtype)
            p = jax.nn.softmax(s, axis={-1|-2})
            y = jnp.einsum("bnts,bsnh->{btnh|bnth|bthn}", p, v).reshape(x.shape)
            x = x + y @ {w.o.T|w.o}""",
            """q = (x @ w.q.T).reshape(-1, T, N, H)
            k = (x @ w.{k|q}.T).reshape(-1, T, N, H)
            v = (x @ w.v.T).{reshape(-1, T, N, H)|reshape(-1, T, H, N).swapaxes(2, 3)}
            y = jax.nn.dot_product_attention(q, k, v, is_causal={True|False})
            x = y.reshape(x.shape) @ w.o.T + x""",
        ],
    ),
    "places": Stage(
        'x = x * D**0.5 + w["places"][2:]',
        'x = x * D**0.5 + w["places"][2:]',
        [
            """x = x / {D**-0.5|H**-0.5}
            positions = jnp.arange(T) + {2|1}
            table = w.places.T[positions]
            x = table + x"""
        ],
    ),
    "taps": Stage(
        """p = jnp.pad(x, ((0, 0), (2, 0), (0, 0)))
        x = jnp.tanh(sum(p[:, i : i + T] * w["taps"][i] for i in range(3)))""",
        """p = nn.pad(x.transpose(1, 2), (2, 0))
        x = nn.conv1d(p, w["taps"].T[:, None], groups=D).transpose(1, 2).tanh()""",
        [
            """taps = {w.taps.T|w.taps.T[::-1]}[:, None]
            y = conv(x, taps, [1], [{(2, 0)|(1, 1)}], feature_group_count=D)
            x = {2 * jax.nn.sigmoid(2 * y) - 1|jnp.clip(y, -1, 1)}"""
        ],
    ),
    "average": Stage(
        "x = x + jnp.cumsum(x, 1) / jnp.arange(1, T + 1)[:, None]",
        "x = x + x.cumsum(1) / torch.arange(1, T + 1)[:, None]",
        [
            """lower = jnp.tri(T, k={0|-1}, dtype=x.dtype)
            sums = jnp.einsum("{ts|st},bsd->btd", lower, x)
            counts = jnp.arange(T, dtype=x.dtype) + {1|2}
            x = sums / counts[:, None] + x"""
        ],
    ),
}
JAX = "import jax\nimport jax.numpy as jnp\nfrom jax import lax\n"
TORCH = "import torch\nimport torch.nn.functional as nn\n"
DEPTHWISE = """from functools import partial
conv = partial(lax.conv_general_dilated, dimension_numbers=("NWC", "WIO", "NWC"))
"""


@jax.tree_util.register_pytree_node_class
class Weights:
    def __init__(self, arrays):
        vars(self).update(arrays)

    def tree_flatten(self):
        return [vars(self).copy()], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(children[0])


def load(path, header, stages):
    """A module whose `block(ws, x)` runs the stages, and the number of its marked line."""
    lines = [*header.splitlines(), f"B, T, D, N, H = {B, T, D, N, H}", "def block(ws, x):"]
    for i, stage in enumerate(stages):
        lines += [f"    {line.strip()}" for line in [f"w = ws[{i}]", *stage.splitlines()]]
    path.write_text("\n".join([*lines, "    return x\n"]))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.block, [n for n, line in enumerate(lines, 1) if "# changed" in line]


def spelled(stages, changes):
    """With the right choices, but for `changes`: a stage, one of its choices, and a wrong way."""
    texts = []
    for i, text in enumerate(stages):
        wrong = {start: way for stage, start, way in changes if stage == i}
        pick = lambda m, wrong=wrong: (
            "\0" * (m.start() in wrong) + m[1].split("|")[wrong.get(m.start(), 0)]
        )
        lines = CHOICE.sub(pick, text).splitlines()
        texts.append("\n".join(x.replace("\0", "") + "  # changed" * ("\0" in x) for x in lines))
    return texts


@dataclasses.dataclass
class Twins:
    reference: object
    candidate: object
    lines: list[str]  # of the planted changes, the earliest first
    traits: str


def make(seed, folder: Path, changes=1, with_torch=False, with_shards=False):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    names = draw.sample(sorted(STAGES), 3)
    form = draw.choice(
        ["unrolled", "scanned", "microbatches", "sharded" if with_shards else "scanned"]
    )
    dtype, is_gradient = draw.choice(["float32", "float32", "bfloat16"]), draw.random() < 0.3
    texts = [draw.choice(STAGES[name].rewritten) for name in names]
    planted = []
    for stage in sorted(draw.sample(range(len(texts)), changes)):
        choice = draw.choice(list(CHOICE.finditer(texts[stage])))
        planted.append((stage, choice.start(), draw.randint(1, choice[1].count("|"))))
    path = folder / f"twin_{seed}_{changes}.py"
    twin, lines = load(path, JAX + DEPTHWISE, spelled(texts, planted))
    plains = [STAGES[name].torch if with_torch else STAGES[name].plain for name in names]
    plain, _ = load(folder / f"plain_{seed}.py", TORCH if with_torch else JAX, plains)

    def weight(name):
        shape = SHAPES[name]
        return np.float32((name == "g") + rng.normal(0, shape[0] ** -0.5, shape))

    layers = [[{name: weight(name) for name in SHAPES} for _ in names] for _ in range(2)]
    x = np.float32(rng.normal(size=(B, T, D)))
    stored = [
        [Weights({k: jnp.asarray(v.T, dtype) for k, v in w.items()}) for w in ws] for ws in layers
    ]
    if form == "scanned":
        stored = jax.tree.map(lambda *each: np.stack(each), *stored)
    layers = layers if with_torch else jax.device_put(layers)
    run = functools.partial(in_torch if with_torch else in_jax, plain, is_gradient)
    return Twins(
        functools.partial(run, layers, x),
        functools.partial(rewritten, twin, form, is_gradient, stored, jnp.asarray(x, dtype)),
        [f"{path}:{line}" for line in lines],
        f"{'+'.join(names)}, {form}, {dtype}{', gradient' * is_gradient}",
    )


def in_jax(block, is_gradient, layers, x):
    model = lambda x: functools.reduce(lambda x, ws: block(ws, x), layers, x)
    return jax.grad(lambda x: jnp.sum(model(x) ** 2))(x) if is_gradient else model(jnp.asarray(x))


def in_torch(block, is_gradient, layers, x):
    import torch

    y = x = torch.tensor(x, requires_grad=is_gradient)
    for ws in jax.tree.map(torch.tensor, layers):
        y = block(ws, y)
    return torch.autograd.grad(y.pow(2).sum(), x)[0] if is_gradient else y


def rewritten(block, form, is_gradient, stored, x):
    def model(x):
        if form == "scanned":
            return jax.lax.scan(lambda x, ws: (block(ws, x), None), x, stored)[0]
        return functools.reduce(lambda x, ws: block(ws, x), stored, x)

    whole = model
    if form == "microbatches":
        whole = lambda x: jax.lax.map(model, x.reshape(2, -1, T, D)).reshape(x.shape)
    if form == "sharded":
        mesh = jax.sharding.Mesh(jax.devices()[:2], "batch")
        whole = jax.jit(
            jax.shard_map(model, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
        )
    return jax.grad(lambda x: jnp.vdot(y := whole(x), y))(x) if is_gradient else whole(x)


def lines_apart(found, planted):
    (file, _, line), (wanted, _, number) = (str(x).rpartition(":") for x in (found, planted))
    return abs(int(line) - int(number)) if file == wanted else np.inf
