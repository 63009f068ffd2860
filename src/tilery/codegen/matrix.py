"""LLVM for a catalog instruction, from its record."""

import re

from tilery.catalog import Instruction
from tilery.codegen.writer import Operand, Writer, llvm_type, vector_type
from tilery.ir import Op, Type

_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}


def mma(out: Writer, op: Op) -> Operand:
    instruction: Instruction = op.detail
    call, total = instruction.intrinsic, op.results[0].type
    fragments = dict(zip("abc", op.operands, strict=True))
    arguments: list[Operand] = []
    for name, piece in call.arguments:
        fragment = fragments.get(name)
        arguments += _cut(out, out[fragment], fragment.type, piece) if fragment else [Operand(piece, name)]
    count = total.format.bits * total.width // _bits(call.result)
    if count == 1:
        result = out.cast("bitcast", out.call(call.result, call.name, *arguments), llvm_type(total))
    else:
        parts = out.call("{" + ", ".join([call.result] * count) + "}", call.name, *arguments)
        word = f"i{_bits(call.result)}"
        joined = Operand(vector_type(word, count), "poison")
        for index in range(count):
            part = out.cast("bitcast", out.let(call.result, f"extractvalue {parts}, {index}"), word)
            joined = out.let(joined.type, f"insertelement {joined}, {part}, i32 {index}")
        result = out.cast("bitcast", joined, llvm_type(total))
    takes_sum = any(name == "c" for name, _ in call.arguments)
    return result if takes_sum else out.binary("add", out[fragments["c"]], result)


def _bits(type: str) -> int:
    *width, scalar = re.findall(r"\w+", type.replace(" x ", " "))
    return (_BITS.get(scalar) or int(scalar[1:])) * int(width[0] if width else 1)


def _cut(out: Writer, value: Operand, type: Type, piece: str) -> list[Operand]:
    count = type.format.bits * type.width // _bits(piece)
    if count == 1:
        return [out.cast("bitcast", value, piece)]
    word = f"i{_bits(piece)}"
    words = out.cast("bitcast", value, vector_type(word, count))
    return [out.cast("bitcast", out.shuffle(word, [(words, count)], [index]), piece) for index in range(count)]
