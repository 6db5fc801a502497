"""Builds programs for `map` and `map_reduce`.

    program = Program()
    program.store(torch.float16, program.load(torch.float32).exp() * program.scalar(torch.float32))
    device("cpu").call("map", program=program, inputs=[x], reals=[0.5], outputs=[y])

Each load, store, scalar and counter takes the next slot of its list. Every other opcode is a method of a value.
"""

import collections
import ctypes as c
import functools
import re

import torch
from opdock_ctypes import DTYPES, ROOT, DType, P, fetch, i32, i64, lib, structure

HEADERS = "".join((ROOT / "include" / name).read_text() for name in ("opdock.h", "opdock_adapter.h"))


def constants(prefix):
    """The headers' constants that start with `prefix`, by the rest of their names in lower case."""
    return {name.lower(): int(value) for name, value in re.findall(rf"#define {prefix}(\w+) (\d+)\n", HEADERS)}


OPCODES = constants("OPDOCK_OPCODE_")
REDUCTIONS = constants("OPDOCK_REDUCE_")
INDEX_FLAGS = constants("OPDOCK_INDEX_")
Instruction = structure(opcode=i32, dtype=DType, operands=i32 * 3, slot=i32, integer=i64, real=c.c_double)


def widened(dtype):
    if dtype in (torch.float16, torch.bfloat16):
        return torch.float32
    return torch.int32 if dtype in (torch.int8, torch.uint8, torch.int16) else dtype


class Program:
    def __init__(self):
        self.instructions = []
        self.slots = collections.Counter()

    @functools.cached_property
    def handle(self):
        count = len(self.instructions)
        return fetch(lib.opdock_program_create, P(), (Instruction * count)(*self.instructions), i64(count))

    def emit(self, opcode, dtype, *operands, bank=None, **fields):
        if bank:
            fields["slot"] = self.slots[bank]
            self.slots[bank] += 1
        positions = (i32 * 3)(*(operand.position for operand in operands))
        self.instructions.append(Instruction(OPCODES[opcode], DType(*DTYPES[dtype], 1), positions, **fields))
        return Value(self, len(self.instructions) - 1, widened(dtype))

    def load(self, dtype):
        return self.emit("load", dtype, bank="inputs")

    def store(self, dtype, value):
        self.emit("store", dtype, value, bank="outputs")

    def scalar(self, dtype):
        return self.emit("scalar", dtype, bank="reals" if dtype.is_floating_point else "integers")

    def counter(self):
        return self.emit("counter", torch.int64, bank="counters")

    def constant(self, dtype, number):
        return self.emit("constant", dtype, **{"real" if dtype.is_floating_point else "integer": number})


class Value:
    def __init__(self, program, position, dtype):
        self.program, self.position, self.dtype = program, position, dtype

    def apply(self, opcode, *others):
        """The instruction with this as its first operand. A Python number becomes a constant."""
        # The last value has the type of the result, even in a select.
        dtype = [it for it in (self, *others) if isinstance(it, Value)][-1].dtype
        others = [it if isinstance(it, Value) else self.program.constant(dtype, it) for it in others]
        dtype = torch.bool if opcode in ("less", "less_equal", "equal") else dtype
        return self.program.emit(opcode, dtype, self, *others)

    def cast(self, dtype):
        return self.program.emit("cast", dtype, self)

    def bitcast(self, dtype):
        return self.program.emit("bitcast", dtype, self)

    def __getattr__(self, opcode):
        if opcode not in OPCODES:
            raise AttributeError(opcode)
        return functools.partial(self.apply, opcode)

    __add__ = functools.partialmethod(apply, "add")
    __sub__ = functools.partialmethod(apply, "subtract")
    __mul__ = functools.partialmethod(apply, "multiply")
    __truediv__ = functools.partialmethod(apply, "divide")


def trace(function, inputs, outputs):
    """The program that stores `function` of its loads, which gives a value or a tuple. Takes tensors, for dtypes."""
    program = Program()
    results = function(*(program.load(tensor.dtype) for tensor in inputs))
    for output, result in zip(outputs, results if isinstance(results, tuple) else [results], strict=True):
        program.store(output.dtype, result)
    return program
