"""The bytecode assembler: compiles symbolic dimensions to register instructions, and lays out the program.

Each value is computed once, in the outermost block that defines all of its symbols. A register may be located inside
a kernel's packed arguments, so that one instruction both computes an argument and passes it.
"""

import contextlib
import operator
import struct
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from nnrt._core import Opcode
from nnrt.backend.argument_packing import find_unresolved_indexes
from nnrt.graph import Dim, dims

ARENA = "arena"
_get_depth = operator.attrgetter("depth")


class Register(Struct, eq=False, gc=False):
    """A virtual register or a label. `Assembler.assemble` assigns its `index` in the program."""

    initial: int = 0
    base: str | int | None = None
    """The relocation base of `initial`: ARENA, or the index of a constant."""
    points_to: Register | None = None
    depth: int = 0
    """The nesting depth of the block that assigns it."""
    is_constant: bool = False
    """Whether no instruction assigns it."""
    is_argument: bool = False
    """Whether it is located in a kernel's arguments, rather than before the first instruction."""
    index: int = -1


class InlineRegister(Struct, frozen=True, gc=False):
    """The storage of `register` in the instruction stream. With `is_label`, only a position, which takes no space."""

    register: Register
    is_label: bool = False


type Token = int | Register | InlineRegister
"""One int64 of the program. A bare Register is encoded as its index."""


class _Block:
    def __init__(self) -> None:
        self.tokens: list[Token] = []
        self.cse_table: dict[object, Register] = {}
        self.dim_registers: dict[tuple[Dim, Register | None], Register] = {}
        """The results of `emit_dim` in this block, by its arguments."""


class Assembler:
    def __init__(self, slot_count: int) -> None:
        self._blocks = [_Block()]
        self._registers = [Register() for _ in range(3 * slot_count)]
        self._constants: dict[tuple[int, str | int | None], Register] = {}
        self.symbols: dict[dims.Symbol, Register] = {}

    @property
    def depth(self) -> int:
        return len(self._blocks) - 1

    def get_slot_register(self, slot: int) -> Register:
        return self._registers[3 * slot]

    def create_register(self, initial: int = 0, base: str | int | None = None, *, depth: int = 0) -> Register:
        self._registers.append(Register(initial, base, depth=depth))
        return self._registers[-1]

    def define_symbol(self, symbol: dims.Symbol, depth: int | None = None) -> Register:
        if symbol in self.symbols:
            for block in self._blocks:
                block.dim_registers.clear()
        self.symbols[symbol] = self.create_register(depth=self.depth if depth is None else depth)
        return self.symbols[symbol]

    def emit(self, *tokens: Token) -> None:
        self._blocks[-1].tokens += tokens

    def bind_label(self, label: Register) -> None:
        self.emit(InlineRegister(label, is_label=True))

    @contextlib.contextmanager
    def open_block(self) -> Iterator[list[Token]]:
        """Collect a nested block's tokens, which the caller emits after the instructions hoisted out of it."""
        self._blocks.append(_Block())
        yield self._blocks[-1].tokens
        self._blocks.pop()

    def get_constant(self, value: int, base: str | int | None = None) -> Register:
        if (register := self._constants.get((value, base))) is None:
            initial = dims.wrap_to_bits(value, 64)
            register = self._constants[value, base] = self.create_register(initial, base)  # type: ignore[arg-type]
            register.is_constant = True
        return register

    def emit_hoisted(self, opcode: Opcode, *inputs: Register) -> Register:
        """Emit a pure instruction in the outermost block that defines `inputs`, or reuse an equal one."""
        depth = max(map(_get_depth, inputs))
        block, key = self._blocks[depth], (opcode, *inputs)
        if key not in block.cse_table:
            block.cse_table[key] = self.create_register(depth=depth)
            block.tokens += (opcode, block.cse_table[key], *inputs)
        return block.cse_table[key]

    def emit_local(self, opcode: Opcode, *inputs: Register) -> Register:
        """Emit an instruction without hoisting or CSE, for `inputs` that change, such as a dynamic buffer's address."""
        register = self.create_register(depth=self.depth)
        self.emit(opcode, register, *inputs)
        return register

    def emit_dim(self, dim: Dim, base: Register | None = None) -> Register:
        """Return a register that holds `dim`, plus `base` if it is not None."""
        if type(dim) is int and base is None:
            return self.get_constant(dim)
        if type(dim) is int and base is not None and base.base is not None:
            return self.get_constant(base.initial + dim, base.base)
        dim_registers = self._blocks[-1].dim_registers
        if (register := dim_registers.get((dim, base))) is None:
            register = dim_registers[dim, base] = self._emit_polynomial(dim, base)
        return register

    def _emit_polynomial(self, dim: Dim, base: Register | None) -> Register:
        terms = dims.get_terms(dim)
        products = [(self._emit_product(monomial), coefficient) for monomial, coefficient in terms if monomial]
        constant = sum(coefficient for monomial, coefficient in terms if not monomial)
        if base is not None and base.base is not None:
            total: Register | None = self.get_constant(base.initial + constant, base.base)
        else:
            total = self.get_constant(constant) if constant else None
            total = base if total is None else total if base is None else self.emit_hoisted(Opcode.ADD, base, total)
        for register, coefficient in sorted(products, key=lambda product: product[0].depth):
            if coefficient != 1:
                total = self.emit_hoisted(
                    Opcode.MULTIPLY_ADD, register, self.get_constant(coefficient), total or self.get_constant(0)
                )
            else:
                total = register if total is None else self.emit_hoisted(Opcode.ADD, register, total)
        return total or self.get_constant(0)

    def _emit_product(self, monomial: dims.Monomial) -> Register:
        first, *rest = sorted(map(self._emit_atom, monomial), key=lambda register: register.depth)
        for factor in rest:
            first = self.emit_hoisted(Opcode.MULTIPLY_ADD, first, factor, self.get_constant(0))
        return first

    def _emit_atom(self, atom: dims.Atom) -> Register:
        if isinstance(atom, dims.Symbol):
            return self.symbols[atom]
        assert isinstance(atom, dims.Application)
        for application in dims.sort_applications(
            atom, lambda application: application in self._get_defining_block(application).cse_table
        ):
            self._get_defining_block(application).cse_table[application] = self._emit_application(application)
        return self._get_defining_block(atom).cse_table[atom]

    def _emit_application(self, atom: dims.Application) -> Register:
        if atom.function == "wrap" and atom.arguments[1] == 64:
            return self.emit_dim(atom.arguments[0])  # Registers wrap at 64 bits without an instruction.
        return self.emit_hoisted(Opcode[atom.function.upper()], *map(self.emit_dim, atom.arguments))

    def _get_defining_block(self, atom: dims.Atom) -> _Block:
        if not self.depth:
            return self._blocks[0]
        return self._blocks[max(map(_get_depth, map(self.symbols.__getitem__, atom.symbols)))]

    def encode_argument(self, value: Register | float) -> Token:
        """Return the token that passes `value` in a kernel's packed arguments."""
        if not isinstance(value, Register):
            return struct.unpack("q", struct.pack("d", value))[0]
        if value.is_constant:
            return value.initial if value.base is None else InlineRegister(Register(value.initial, value.base))
        if value.is_argument:
            copy = self.create_register(depth=value.depth)
            self._blocks[value.depth].tokens += (Opcode.MOVE, copy, value)
            value = copy
        value.is_argument = True
        return InlineRegister(value)

    def emit_parallel_move(self, pairs: list[tuple[Register, Register]]) -> None:
        """Emit a parallel assignment of (target, source) `pairs`: every source is read before any target is written."""
        pairs = [(target, source) for target, source in pairs if target is not source]
        targets = {target for target, _ in pairs}
        saved = [
            (target, self.emit_local(Opcode.MOVE, source) if source in targets else source) for target, source in pairs
        ]
        for target, source in saved:
            self.emit(Opcode.MOVE, target, source)

    def assemble(self) -> tuple[list[int], int, list[Register]]:
        """Return the encoded program, the index of its first instruction, and every register."""
        (block,) = self._blocks
        registers = [register for register in self._registers if not register.is_argument]
        for index, register in enumerate(registers):
            register.index = index
        entry = len(registers)
        encoded = [0] * entry
        references: list[tuple[int, Register]] = []
        tokens: list[Any] = block.tokens
        start = 0
        for token_index in find_unresolved_indexes(tokens):
            encoded += tokens[start:token_index]
            token, start = tokens[token_index], token_index + 1
            if type(token) is Register:
                references.append((len(encoded), token))
                encoded.append(0)
            else:
                token.register.index = len(encoded)
                if not token.is_label:
                    registers.append(token.register)
                    encoded.append(0)
        encoded += tokens[start:]
        for index, register in references:
            encoded[index] = register.index
        for register in registers:
            encoded[register.index] = 8 * register.points_to.index if register.points_to else register.initial
        return encoded, entry, registers
