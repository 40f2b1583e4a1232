"""Random programs, each written twice: in JAX with containers, and unrolled in float64 NumPy.

A part maps `[ROWS, WIDTH]` to the same. Its `oracle` returns the result and the backward pass, and
taps every tensor. Activations are piecewise linear and the data has few bits, so that emulated
products are exact, and both sides round alike.
"""

import collections
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import P, lax
from reference import TENSORS, mxfp8

ROWS, WIDTH = 32, 64
halves = lambda x: x.reshape(*x.shape[:-1], 2, WIDTH // 2)
# How the weight is stored, from `[in, out]`, and the product with it.
SPELLINGS = {
    "plain": (lambda w: w, lambda h, w: h @ w),
    "transposed": (lambda w: w.T, lambda h, w: h @ w.T),
    "on the left": (lambda w: w.T, lambda h, w: (w @ h.T).T),
    "einsum": (lambda w: w.T, lambda h, w: jnp.einsum("oi,bi->bo", w, h)),
    "heads in": (
        lambda w: w.reshape(2, -1, WIDTH),
        lambda h, w: jnp.einsum("tnh,nhd->td", halves(h), w),
    ),
    "heads out": (halves, lambda h, w: jnp.einsum("td,dnh->tnh", h, w).reshape(h.shape)),
}


@dataclasses.dataclass(eq=False)
class Taps:
    is_quantized: bool
    flags: np.ndarray
    seen: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    cuts: tuple = ()  # the vmaps and shard_maps that divide the rows here, outermost first
    apart: int = 0  # how many of those lie outside a custom_vjp

    def members(self):
        """The rows of each wgrad: under vmap, a custom_vjp computes one for each member."""
        rows = np.arange(ROWS).reshape(*(2 if cut == "vmap" else 4 for cut in self.cuts), -1)
        axes = [i for i, cut in enumerate(self.cuts[: self.apart]) if cut == "vmap"]
        return np.moveaxis(rows, axes, range(len(axes))).reshape(2 ** len(axes), -1)

    def product(self, a, b, dtype):
        """`a @ b.T`."""
        a, b = map(mxfp8, (a, b)) if self.is_quantized else (a, b)
        return rounded(a @ b.T, dtype)


def rounded(x, dtype):
    return x.astype(np.float32).astype(dtype).astype(np.float64)


@dataclasses.dataclass(eq=False)
class Dense:
    name: str
    spelling: str
    dtype: type
    is_frozen: bool
    split: str  # over the mesh: "", "columns" or "rows"
    check_vma: bool

    def weights(self):
        return {self.name: self}

    def __call__(self, p, h, flags):
        w = lax.stop_gradient(p[self.name]) if self.is_frozen else p[self.name]
        multiply = SPELLINGS[self.spelling][1]
        if self.split == "columns":
            multiply = sharded(multiply, (P(), P(None, "x")), P(None, "x"), self.check_vma)
        if self.split == "rows":
            summed = lambda h, w: lax.psum(h @ w, "x")
            multiply = sharded(summed, (P(None, "x"), P("x")), P(), self.check_vma)
        y = multiply(h.astype(self.dtype), w.astype(self.dtype)).astype(jnp.float32)
        return jnp.where(y > 0, y, y / 2)

    def oracle(self, p, grads, h, taps, index):
        w, x = p[self.name][index], rounded(h, self.dtype)
        y = taps.product(x, w.T, self.dtype)
        slope = np.where(y > 0, 1, 0.5)

        def backward(dh):
            g = rounded(dh * slope, self.dtype)
            dx = taps.product(g, w, self.dtype)
            members = [slice(None)] if self.is_frozen else taps.members()
            dws = np.stack([taps.product(g[m].T, x[m].T, self.dtype) for m in members])
            layer = self.name + "@" * bool(index) + ".".join(map(str, index))
            for tensor, value in zip(TENSORS, (x, w.T, y, g, dx, np.vstack(dws)), strict=True):
                if tensor != "weight" or not taps.seen[layer, tensor]:
                    taps.seen[layer, tensor].append(value)
            grads[self.name][index] += 0 if self.is_frozen else dws.sum(0).T
            return dx

        return y * slope, backward


def sharded(fn, in_specs, out_specs, check_vma):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": in_specs, "out_specs": out_specs}
    return jax.shard_map(fn, mesh=mesh, check_vma=check_vma, **specs)


def chained(steps, h):
    backwards = []
    for step in steps:
        h, backward = step(h)
        backwards.append(backward)

    def backward(dh):
        for step in reversed(backwards):
            dh = step(dh)
        return dh

    return h, backward


@dataclasses.dataclass(eq=False)
class Pair:
    kind: str  # "then", "beside" or "cond"
    first: object
    second: object
    flag: int

    def weights(self):
        return self.first.weights() | self.second.weights()

    def __call__(self, p, h, flags):
        if self.kind == "cond":
            return lax.cond(flags[self.flag], self.first, self.second, p, h, flags)
        y = self.first(p, h, flags)
        return self.second(p, y, flags) if self.kind == "then" else y - self.second(p, h, flags)

    def oracle(self, p, grads, h, taps, index):
        first, second = (
            lambda h, part=part: part.oracle(p, grads, h, taps, index)
            for part in (self.first, self.second)
        )
        if self.kind == "cond":
            return first(h) if taps.flags[self.flag] else second(h)
        if self.kind == "then":
            return chained([first, second], h)
        (a, back_a), (b, back_b) = first(h), second(h)
        return a - b, lambda dh: back_a(dh) + back_b(-dh)


@dataclasses.dataclass(eq=False)
class Stack:
    kind: str  # "scan", "reverse", "indexed", "split", or "repeat" for the same weights again
    body: object

    def weights(self):
        wrap = (lambda leaf: leaf) if self.kind == "repeat" else (lambda leaf: [leaf])
        return {name: wrap(leaf) for name, leaf in self.body.weights().items()}

    def __call__(self, p, h, flags):
        own = {name: p[name] for name in self.weights()}
        if self.kind == "repeat":
            return lax.fori_loop(0, 2, lambda _, h: self.body(own, h, flags), h)
        if self.kind in ("scan", "reverse"):
            step = lambda h, layer: (self.body(layer, h, flags), None)
            return lax.scan(step, h, own, reverse=self.kind == "reverse")[0]
        for i in range(2):
            cut = lambda w, i=i: w[i] if self.kind == "indexed" else jnp.split(w, 2)[i][0]
            h = self.body(jax.tree.map(cut, own), h, flags)
        return h

    def oracle(self, p, grads, h, taps, index):
        places = {"repeat": [(), ()], "reverse": [(1,), (0,)]}.get(self.kind, [(0,), (1,)])
        steps = [lambda h, i=i: self.body.oracle(p, grads, h, taps, index + i) for i in places]
        return chained(steps, h)


def custom_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda *args: jax.vjp(fn, *args), lambda pull, g: (*pull(g)[:2], None))
    return wrapped


def recomputing_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    backward = lambda args, g: (*jax.vjp(fn, *args)[1](g)[:2], None)
    wrapped.defvjp(lambda *args: (fn(*args), args), backward)
    return wrapped


def custom_jvp(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(fn, primals, tangents))
    return wrapped


def vmap(fn):
    each = jax.vmap(fn, (None, 0, None))
    return lambda p, h, flags: each(p, h.reshape(2, -1, WIDTH), flags).reshape(h.shape)


WRAPPERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "remat dots": lambda fn: jax.checkpoint(fn, policy=jax.checkpoint_policies.dots_saveable),
    "vmap": vmap,
    "custom_vjp": custom_vjp,
    "recomputing vjp": recomputing_vjp,
    "custom_jvp": custom_jvp,
    "shard_map": lambda fn: sharded(fn, (P(), P("x"), P()), P("x"), True),
    "unchecked shard_map": lambda fn: sharded(fn, (P(), P("x"), P()), P("x"), False),
}


@dataclasses.dataclass(eq=False)
class Wrapped:
    kind: str
    body: object

    def weights(self):
        return self.body.weights()

    def __call__(self, p, h, flags):
        own = {name: p[name] for name in self.weights()}
        return WRAPPERS[self.kind](lambda *args: self.body(*args))(own, h, flags)

    def oracle(self, p, grads, h, taps, index):
        if "map" in self.kind:
            taps = dataclasses.replace(taps, cuts=(*taps.cuts, self.kind))
        if "vjp" in self.kind:
            taps = dataclasses.replace(taps, apart=len(taps.cuts))
        return self.body.oracle(p, grads, h, taps, index)


def generate(rng, may_freeze):
    """A split contraction would round its partial sums to bfloat16, so a program has one only."""
    is_narrow = rng.random() < 0.4
    names = (f"w{i}" for i in itertools.count())
    pick = lambda options: list(options)[rng.integers(len(options))]

    def part(budget, in_mesh):
        if budget <= 0:
            split = "" if in_mesh or is_narrow else pick(["", "", "columns", "rows"])
            spelling = "plain" if split else pick(SPELLINGS)
            dtype = pick([np.float32, ml_dtypes.bfloat16]) if is_narrow else np.float32
            is_frozen = may_freeze and rng.random() < 0.2
            return Dense(next(names), spelling, dtype, is_frozen, split, pick([True, False]))
        kind = pick([Pair, Stack, Wrapped, Wrapped])
        if kind is Pair:
            both = part(budget - 2, in_mesh), part(budget - 2, in_mesh)
            return Pair(pick(["then", "beside", "cond"]), *both, int(rng.integers(2)))
        if kind is Stack:
            how = pick(["scan", "scan", "reverse", "indexed", "split", "repeat"])
            return Stack(how, part(budget - 2, in_mesh))
        how = pick([name for name in WRAPPERS if not (in_mesh and "shard_map" in name)])
        return Wrapped(how, part(budget - 1, in_mesh or "shard_map" in how))

    return part(4, False)


def coarse(rng, shape, scale):
    return np.round(rng.normal(size=shape) * 16) * scale


def initial(program, rng):
    """Each weight as `[*stack, in, out]`."""

    def weight(leaf):
        if isinstance(leaf, Dense):
            return coarse(rng, (WIDTH, WIDTH), 1 / 128)
        return np.stack([weight(leaf[0]), weight(leaf[0])])

    return {name: weight(leaf) for name, leaf in program.weights().items()}


def stored(program, matrices):
    """The same as the JAX program holds them."""

    def store(leaf, w):
        if isinstance(leaf, Dense):
            return SPELLINGS[leaf.spelling][0](w).astype(np.float32)
        return np.stack([store(leaf[0], part) for part in w])

    return {name: store(leaf, matrices[name]) for name, leaf in program.weights().items()}
