"""Where in the user's code an equation comes from."""

import os.path
import site
from collections.abc import Iterator, Sequence

import jax

from fp8debug import compat
from fp8debug.compat import Eqn
from pallas_kernels import floats

CodePosition = tuple[str, int, int]  # file, line and column

_JAX = tuple(
    os.path.join(os.path.dirname(jax.__file__), "_src", folder)
    for folder in ("numpy", "nn", "scipy", "random")
)
_OURS = tuple(os.path.dirname(file) + os.sep for file in (compat.__file__, floats.__file__))
_FLAX = f"{os.sep}flax{os.sep}nnx{os.sep}"  # JAX leaves out the frames of Linen by itself.
_LINEN = f"{os.sep}flax{os.sep}linen{os.sep}"
# What models are built from. Any other installed package may be the model itself.
_TOOLKITS = tuple(
    os.path.join(folder, package, "")
    for folder in (*site.getsitepackages(), site.getusersitepackages())
    for package in (
        *("jax", "flax", "optax", "equinox", "haiku", "keras"),
        *("qwix", "aqt", "tokamax", "transformer_engine", "jaxtyping", "einops"),
    )
)


def frames(eqns: Sequence[Eqn]) -> tuple[CodePosition, ...]:
    """The user's frames, innermost first, of an equation that follows its containers in `eqns`."""
    found: list[CodePosition] = []
    for eqn in _outside_jax(eqns):
        own = compat.frames_of(eqn)
        ours = [i for i, frame in enumerate(own) if frame[0].startswith(_OURS)]
        own = [frame for frame in own[: min(ours, default=None)] if _FLAX not in frame[0]]
        found = own + [frame for frame in found if frame not in own]
    return tuple(found)


def linen_file(eqns: Sequence[Eqn]) -> str:
    """The file of the Flax layer that made the equation, if one did."""
    file = compat.maker_of([*_outside_jax(eqns)][-1])
    return file if _LINEN in file else ""


def _outside_jax(eqns: Sequence[Eqn]) -> Iterator[Eqn]:
    """JAX traces its own jitted functions once, so their frames are their first caller's."""
    for eqn in eqns:
        yield eqn
        if eqn.primitive.name == "jit" and compat.file_of(eqn.params["jaxpr"]).startswith(_JAX):
            return


def stack(positions: Sequence[CodePosition]) -> tuple[str, ...]:
    """`file:line` of the innermost frame, then of those outside the toolkits."""
    places = list(dict.fromkeys(f"{file}:{line}" for file, line, _ in positions))
    return (*places[:1], *(place for place in places[1:] if not place.startswith(_TOOLKITS)))


def line(positions: Sequence[CodePosition]) -> str:
    """The model's own line, where there is one, rather than a toolkit's."""
    places = stack(positions)
    return next((p for p in places if not p.startswith(_TOOLKITS)), places[0] if places else "")
