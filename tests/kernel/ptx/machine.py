"""Runs a kernel's threads, many CTAs side by side, as NumPy arrays with an entry for each thread.

Where threads branch apart, those furthest behind run first, unless they must wait for the others.
"""

import math
import re
from typing import NamedTuple

import numpy as np
from kernel.ptx import instructions, numbers, syntax
from kernel.ptx.memory import THREADS, Access, Fault, Writable, check_bounds

WAVE = 64  # CTAs at a time
LANES = 32
_BUFFER_BITS = 44  # An address is a buffer's number, counted from 1, and then an offset.
_EXITED = 2**31


class Kernel(NamedTuple):
    code: syntax.Code
    grid: tuple[int, int, int]
    shared_bytes: int
    parameters: tuple[int, ...]  # for each, which of the inputs and outputs it points to


def launch(kernel, buffers, ctas=None):
    """Runs the whole grid, or only the CTAs that are listed."""
    ctas = np.arange(math.prod(kernel.grid)) if ctas is None else np.asarray(ctas)
    with np.errstate(all="ignore"):
        for start in range(0, len(ctas), WAVE):
            Wave(kernel, buffers, ctas[start : start + WAVE]).run()


def _group_of(instruction):
    """How many threads must execute the instruction together."""
    name = instruction.opcode.partition(".")[0]
    return THREADS if name in ("bar", "barrier") else LANES if ".sync" in instruction.opcode else 1


class Wave:
    def __init__(self, kernel, buffers, ctas):
        self.kernel, self.buffers = kernel, buffers
        self.slot, tid = np.divmod(np.arange(len(ctas) * THREADS), THREADS)
        self.thread, self.lane = ctas[self.slot] * THREADS + tid, tid % LANES
        z, y, x = np.unravel_index(ctas[self.slot], kernel.grid[::-1])
        special = {"%tid.x": tid, "%ctaid.x": x, "%ctaid.y": y, "%ctaid.z": z, "%laneid": self.lane}
        self.registers = {name: value.astype(np.uint64) for name, value in special.items()}
        self.unrounded = {}  # the products that an addition may still fuse with
        self.shared = Writable(len(ctas) * kernel.shared_bytes)
        self.barriers, self.next = np.zeros_like(tid), np.zeros_like(tid)
        self.active = np.ones_like(tid, bool)

    def run(self):
        while (self.next != _EXITED).any():
            for at in np.unique(self.next[self.next != _EXITED]):
                if (ready := self._ready(at, self.next == at)).any():
                    self._run_from(at, ready)
                    break
            else:
                raise Fault("deadlock: only some of a group's threads arrive")

    def _ready(self, at, here):
        """Those of the threads that need not wait for others of their warp or CTA."""
        group = _group_of(self.kernel.code.instructions[at])
        return here.reshape(-1, group).all(1).repeat(group) if group > 1 else here

    def _run_from(self, at, here):
        """Up to a jump, a label, or an instruction at which some thread must wait."""
        code, labels = self.kernel.code
        while True:
            instruction, at = code[at], at + 1
            self.active = here & self._holds(instruction.guard) if instruction.guard else here
            if instruction.opcode in ("bra", "bra.uni", "ret"):
                self.next[here] = at
                goal = instruction.operands
                self.next[self.active] = labels[goal[0]] if goal else _EXITED
                return
            if (self._ready(at - 1, self.active) != self.active).any():
                raise Fault(f"only some of a group's threads take part in `{instruction}`")
            if self.active.any():
                self._execute(instruction)
            if at in labels.values() or (self._ready(at, here) != here).any():
                self.next[here] = at
                return

    def _holds(self, guard):
        return self._get(guard) != 0

    def _get(self, operand):
        if operand in self.registers:
            return self.registers[operand]
        if operand.startswith("!"):
            return numbers.bits(self._get(operand[1:]) == 0)
        value = 0 if operand.startswith("__dynamic_shmem") else syntax.literal(operand)
        # The compiler reads a register that nothing wrote where it does not care what it gets.
        return np.full(len(self.thread), 0xDEADBEEF if value is None else value, np.uint64)

    def _set(self, name, value):
        assert "|" not in name, "A second destination is not modelled."
        self.unrounded.pop(name, None)
        whole = self.active.all()
        self.registers[name] = value if whole else np.where(self.active, value, self._get(name))

    def _execute(self, instruction):
        try:
            for pattern, method in _SPECIAL:
                if match := pattern.fullmatch(instruction.opcode):
                    return method(self, *match.groups(), *instruction.operands)
            compute = instructions.lookup(instruction.opcode)
            target, *sources = instruction.operands
            self._set(target, compute(*map(self._get, sources)))
        except Fault as fault:
            raise Fault(f"{fault}, at `{instruction}`") from None

    # Without a rounding modifier, the assembler may fuse a multiplication and an addition.

    def _multiply(self, target, a, b):
        exact = instructions.product(self._get(a), self._get(b))
        self._set(target, numbers.rounded(exact, "f32"))
        self.unrounded[target] = np.where(self.active, exact, self._float(target))

    def _add(self, name, target, a, b):
        fused = next((source for source in (a, b) if source in self.unrounded), None)
        a, b = (self.unrounded[s] if s == fused else self._float(s) for s in (a, b))
        self._set(target, instructions.add_exact(name, a, b))

    def _float(self, operand):
        return numbers.exactly(self._get(operand), "f32")

    def _move(self, size, target, source):
        """Packs or unpacks, where one side is a vector."""
        targets, sources = syntax.members(target), syntax.members(source)
        value = numbers.join([self._get(name) for name in sources], int(size) // len(sources))
        fields = numbers.split(value, int(size) // len(targets), len(targets))
        for name, field in zip(targets, fields, strict=True):
            self._set(name, field)

    # Memory

    def _load_parameter(self, target, source):
        buffer = self.kernel.parameters[int(source.strip("[]").rpartition("_")[2])]
        self._set(target, self._get(str((buffer + 1) << _BUFFER_BITS)))

    def _locate(self, space, operand, size):
        base, offset = syntax.address(operand)
        addresses = self._get(base)[self.active].astype(np.int64) + offset
        access = Access(addresses, self.thread[self.active], self.barriers[self.active], size)
        if space == ".shared":
            access = access._replace(offsets=addresses % 2**32)
            check_bounds(access, self.kernel.shared_bytes)
            start = self.slot[self.active] * self.kernel.shared_bytes
            return self.shared, access._replace(offsets=access.offsets + start)
        number, offsets = np.divmod(addresses, 2**_BUFFER_BITS)
        if (number != number[0]).any() or not 0 < number[0] <= len(self.buffers):
            raise Fault("out of bounds: an address in no buffer")
        return self.buffers[number[0] - 1], access._replace(offsets=offsets)

    def _load(self, space, kind, target, source):
        names, dtype = syntax.members(target), numbers.DTYPES[kind]
        buffer, access = self._locate(space, source, len(names) * dtype.itemsize)
        values = np.zeros((len(self.thread), len(names)), dtype)
        values[self.active] = buffer.read(access).view(dtype)
        for name, column in zip(names, values.T, strict=True):
            self._set(name, numbers.bits(np.ascontiguousarray(column)))

    def _store(self, space, kind, target, source):
        columns = [numbers.read(self._get(name), kind) for name in syntax.members(source)]
        data = np.stack(columns, 1)[self.active].view(np.uint8)
        buffer, access = self._locate(space, target, data.shape[1])
        buffer.write(access, data)

    # Threads together

    def _check_whole_warps(self, mask):
        named = numbers.read(self._get(mask), "s32")[self.active]
        assert (named == -1).all(), "Only whole warps are modelled."

    def _barrier(self, name, count=str(THREADS)):
        assert (self._get(count) == THREADS).all(), "Only barriers of the whole CTA are modelled."
        self.barriers += self.active

    def _shuffle(self, mode, target, source, lane, clamp, mask):
        assert clamp == "31", "Only shuffles across the whole warp are modelled."
        self._check_whole_warps(mask)
        lane = self._get(lane).astype(np.int64) % LANES
        lane = lane ^ self.lane if mode == "bfly" else lane
        self._set(target, self._get(source)[np.arange(len(lane)) - self.lane + lane])

    def _reduce(self, name, kind, target, source, mask):
        self._check_whole_warps(mask)
        warps = numbers.read(self._get(source), kind).reshape(-1, LANES)
        reduce = {"add": np.sum, "min": np.min, "max": np.max}[name]
        self._set(target, numbers.bits(reduce(warps, 1).repeat(LANES)))

    def _elect(self, targets, mask):
        self._check_whole_warps(mask)
        leader, is_leader = targets.split("|")
        self._set(leader, self._get("0"))
        self._set(is_leader, numbers.bits(self.lane == 0))


_ACCESS = r"(\.global|\.shared|)(?:\.nc)?(?:\.v[248])?\.([bsuf]\d+)"
_SPECIAL = [
    (re.compile(pattern), method)
    for pattern, method in {
        r"mul\.f32": Wave._multiply,
        r"(add|sub)\.f32": Wave._add,
        r"mov\.b(\d+)": Wave._move,
        r"ld\.param(?:::entry)?\.[bu]64": Wave._load_parameter,
        rf"ld{_ACCESS}": Wave._load,
        rf"st{_ACCESS}": Wave._store,
        r"bar\.sync|barrier\.sync(?:\.aligned)?": Wave._barrier,
        r"shfl\.sync\.(bfly|idx)\.b32": Wave._shuffle,
        r"redux\.sync\.(add|min|max)\.([su]32)": Wave._reduce,
        r"elect\.sync": Wave._elect,
        # The kernels use no mbarrier.
        r"fence\.mbarrier_init\.release\.cluster": lambda wave: None,
    }.items()
]
