"""Reads the body of a PTX kernel."""

import re
from typing import NamedTuple


class Instruction(NamedTuple):
    opcode: str  # such as "add.rn.f32"
    operands: tuple[str, ...]
    guard: str | None  # a predicate register, after "!" if it is negated

    def __str__(self):
        return f"{self.opcode} {', '.join(self.operands)}"


class Code(NamedTuple):
    instructions: tuple[Instruction, ...]
    labels: dict[str, int]


_STATEMENT = re.compile(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_SCOPE_OR_LABEL = re.compile(r"[{}]\s*|(\$\w+):\s*")


def parse(text):
    """Scopes are dropped: a name that one declares is written before it is read."""
    body = text[text.index("{", text.index(".entry")) + 1 : text.index("$L__func_end0")]
    instructions, labels = [], {}
    for statement in re.sub(r"//[^\n]*|\.loc\s[^\n]*", "", body).split(";"):
        statement = statement.strip()
        while prefix := _SCOPE_OR_LABEL.match(statement):
            if prefix[1]:
                labels[prefix[1]] = len(instructions)
            statement = statement[prefix.end() :]
        if statement and not statement.startswith((".reg", ".shared", ".pragma")):
            guard, opcode, rest = _STATEMENT.fullmatch(statement).groups()
            operands = tuple(operand.strip() for operand in _OPERAND.findall(rest))
            instructions.append(Instruction(opcode, operands, guard))
    return Code(tuple(instructions), labels)


def members(operand):
    """The registers of a vector such as "{%r1, %r2}", or the one register."""
    return [name.strip() for name in operand.strip("{}").split(",")]


def address(operand):
    """The base and the offset of "[%rd1+16]"."""
    base, _, offset = operand.strip("[]").partition("+")
    return base.strip(), int(offset or 0)


def literal(operand):
    """A constant's bits, or None if the operand is not one."""
    if operand[:2] in ("0f", "0F"):
        return int(operand[2:], 16)
    if re.fullmatch(r"-?(\d+|0[xX][0-9a-fA-F]+)U?", operand):
        return int(operand.rstrip("U"), 0) % 2**64
    return None
