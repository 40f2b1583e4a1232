"""Two programs side by side: whether their mathematics is the same."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import numpy as np

from fp8debug.debug.compare import limits
from fp8debug.debug.compare.constants import Constants, reconcile, step_of
from fp8debug.debug.compare.jax_run import JaxProgram
from fp8debug.debug.compare.matching import Marks, tolerances
from fp8debug.debug.compare.outputs import error_between, named_arrays, named_leaves, pair_outputs
from fp8debug.debug.compare.tape import Tape
from fp8debug.messages import percent
from fp8debug.numerics.measures import amax
from fp8debug.program.ir.dtypes import is_inexact
from fp8debug.program.processes import on_host


class Runnable(Protocol):
    def run(self, constants: Constants, tape: Tape) -> list[np.ndarray]:
        """The outputs in float64."""
        ...


class Entrant:
    """One of the two programs.

    Attributes:
        written: Its outputs as it computes them itself.
        unread: The names of what else it returns, such as a cache object.
    """

    def __init__(self, role: str, fn: Callable[[], object], on_run: Callable[[], None]) -> None:
        if not callable(fn):
            raise TypeError(
                f"The {role} is a {type(fn).__name__}. compare takes callables without arguments, "
                "such as `lambda: model(x)`."
            )
        self.role, self.on_run, self.constants = role, on_run, Constants()
        first = named_arrays(result := fn())
        self.unread = [name for name in named_leaves(result) if name not in first]
        torch = sys.modules.get("torch")  # Whoever holds a tensor has imported it.
        if torch and any(map(torch.is_tensor, first.values())):
            from fp8debug.debug.compare.torch_run import TorchProgram, numbers

            read = lambda x: np.array(numbers(x) if torch.is_tensor(x) else x)
            make: Callable[[Callable[[], object]], Runnable] = TorchProgram
            is_on_cpu = all(getattr(x, "is_cpu", True) for x in first.values())
        elif any(isinstance(x, jax.Array) for x in first.values()):
            read, make = lambda x: np.asarray(on_host(x)), JaxProgram
            is_on_cpu = jax.default_backend() == "cpu"
        else:
            raise ValueError(
                f"The {role} returns no JAX array and no PyTorch tensor, so its work cannot be "
                "seen. Return its results as they are, without NumPy or float()."
            )
        self.written = {name: read(x) for name, x in first.items()}
        self._check_repeats({name: read(x) for name, x in named_arrays(fn()).items()}, is_on_cpu)
        self.program = make(fn)
        self.run(Tape(is_on=False), is_plain=True)  # It learns the constants.

    def _check_repeats(self, again: dict[str, np.ndarray], is_on_cpu: bool) -> None:
        for name, first in self.written.items():
            allowed = limits.REPEATS if is_inexact(first) else 0
            if allowed and not is_on_cpu:  # The order of a GPU's sums may tip a rounding.
                allowed = max(allowed, step_of(first.dtype))
            if (error := error_between(again.get(name, first[None]), first)) > allowed:
                raise ValueError(
                    f"The {self.role} is not repeatable: a second call moves {name} by "
                    f"{percent(error) if np.isfinite(error) else 'any amount'}. Seed its random "
                    "numbers inside it, turn dropout off, and let it update a copy of its state."
                )

    def run(self, tape: Tape, seed: int = 0, is_plain: bool = False) -> list[np.ndarray]:
        constants = dataclasses.replace(self.constants, seed=seed, is_plain=is_plain)
        outputs = self.program.run(constants, tape)
        self.on_run()
        return outputs


class Contest:
    """The reference comes first in each of its lists.

    Attributes:
        written_gaps: For each output, the error between the programs as they are written.
        gaps: The same in float64.
        noise: How much of that the constants that are in doubt can explain.
        is_zero: Whether it is zero on paper, as the gradient of a key's bias is, and so all noise.
        pairing: What the user should know of how the outputs were paired.
    """

    def __init__(self, reference: Entrant, candidate: Entrant) -> None:
        self.sides = reference, candidate
        reconcile(reference.constants, candidate.constants)
        self.tapes, moved = [Tape(), Tape()], [Tape(), Tape()]
        self.wide = [side.run(tape) for side, tape in zip(self.sides, self.tapes, strict=True)]
        self.written = [list(side.written.values()) for side in self.sides]
        self.pairs, self.pairing = pair_outputs(  # As written, an overflow could mislead it.
            *(
                dict(zip(s.written, x, strict=True))
                for s, x in zip(self.sides, self.wide, strict=True)
            )
        )
        self.gaps, self.written_gaps = self.between(*self.wide), self.between(*self.written)
        wide, written = self._peaks(self.wide), self._peaks(self.written)
        self.is_zero = (wide < limits.ZERO * written) & np.isfinite(written)
        self.written_gaps[self.is_zero & (written < limits.AGREE)] = 0
        self.noise = self._noise(1, moved)
        self.tolerances = list(map(tolerances, self.tapes, moved))
        if not any(np.isfinite(x).any() for outputs in self.wide for x in outputs):
            raise ValueError("No output of either is finite. fd.find_nonfinite says why.")
        self._try_again()

    def between(self, references: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([error_between(*pair.arrays(references, got)) for pair in self.pairs])

    def own_errors(
        self, i: int, got: Sequence[np.ndarray], want: Sequence[np.ndarray]
    ) -> np.ndarray:
        """For each pair, between two runs of the program `i`."""
        places = (pair.place(i) for pair in self.pairs)
        return np.array([error_between(got[place], want[place]) for place in places])

    def _peaks(self, outputs: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
        return np.array([max(float(amax(x)) for x in p.arrays(*outputs)) for p in self.pairs])

    def _noise(self, seed: int, tapes: Sequence[Tape]) -> np.ndarray:
        runs = (side.run(tape, seed) for side, tape in zip(self.sides, tapes, strict=True))
        moves = sum(self.own_errors(i, outputs, self.wide[i]) for i, outputs in enumerate(runs))
        return limits.MARGIN * np.nan_to_num(moves, posinf=0) + limits.EXACT

    def _try_again(self) -> None:
        """Moves the constants in other directions, while the verdict is close."""
        is_smooth = [is_inexact(self.wide[1][p.candidate]) for p in self.pairs]  # An index jumps.
        for seed in range(2, 2 + limits.MORE_TRIES):
            if self.wrong and not (self.gaps > limits.CLEAR_GAP * self.noise)[is_smooth].any():
                noise = self._noise(seed, [Tape(is_on=False), Tape(is_on=False)])
                self.noise = np.maximum(self.noise, noise)

    @property
    def wrong(self) -> list[int]:
        """The outputs that rounding cannot explain."""
        return np.flatnonzero(self.gaps > self.noise).tolist()

    def marks(self, i: int, tape: Tape | None = None) -> Marks:
        return Marks(tape or self.tapes[i], self.tolerances[i])
