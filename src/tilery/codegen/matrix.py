"""LLVM for a catalog instruction, from its record, and for AMX's tile registers."""

import re

from tilery.catalog import Instruction
from tilery.catalog.operands import TileFormat
from tilery.catalog.records import OPERANDS
from tilery.codegen.writer import Operand, Writer, int32, literal, llvm_type, vector_type
from tilery.formats import u32
from tilery.ir import Op, Type, Value

_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}


def mma(out: Writer, op: Op) -> Operand:
    instruction: Instruction = op.detail
    call, total = instruction.intrinsic, op.results[0].type
    values = dict(zip(instruction.inputs, op.operands, strict=True))
    arguments = [(name, _argument(out, instruction, values, name, piece)) for name, piece in call.arguments]
    count = _count(total, call.result)
    returned = call.result if count == 1 else "{" + ", ".join([call.result] * count) + "}"
    out.ptx_version = max(out.ptx_version, call.ptx_version)
    if call.ptx:
        parts = _inline_ptx(out, instruction, dict(arguments), returned, count)
    else:
        parts = out.call(returned, call.name + call.overload, *(each for _, pieces in arguments for each in pieces))
    result = out.cast("bitcast", _joined(out, parts, call.result, count), llvm_type(total))
    takes_sum = any(name == "c" for name, _ in call.arguments)
    return result if takes_sum else out.binary("add", out[values["c"]], result)


def _argument(out: Writer, instruction: Instruction, values: dict[str, Value], name: str, piece: str) -> list[Operand]:
    if name in values:
        value = values[name]
        operand = _with_signs(out, instruction, name, out[value]) if instruction.settings else out[value]
        if name.startswith("scale") and out.target.architecture == "amd" and not _is_loaded(value):
            # LLVM takes scales that it knows to be 0 as a request for no scaling, though 0 means 2^-127.
            operand = out.let("i32", f'call i32 asm "", "=v,0"({operand}) nounwind willreturn memory(none)')
        return _cut(out, operand, value.type, piece)
    if name == "index.set":
        shifted = out.binary("lshr", out[values["index"]], int32(instruction.shift("index")))
        return [out.cast("trunc", shifted, piece)]
    return [Operand(piece, name if name.isdigit() else str(_constant(instruction, name)))]


def _constant(instruction: Instruction, name: str) -> int:
    stem, _, part = name.replace("[", ".").rstrip("]").partition(".")
    if part == "byte":
        return instruction.shift(OPERANDS[stem]) // 8
    if part == "sign":
        return -1 if any(effect.sign for effect in instruction.effects(OPERANDS[stem])) else 1
    return instruction.setting(stem) >> int(part) & 1 if part else instruction.setting(stem)


def _is_loaded(value: Value) -> bool:
    while value.source and value.source.name in ("shuffle", "bitcast") and len(value.source.operands) == 1:
        value = value.source.operands[0]
    return value.source is not None and value.source.name == "load"


def _with_signs(out: Writer, instruction: Instruction, name: str, operand: Operand) -> Operand:
    """WMMA's float intrinsics have no arguments for neg_lo and neg_hi, so the sign bits are changed beforehand."""
    signs = {effect.sign for effect in instruction.effects(OPERANDS[name])} - {""}
    if not signs or "neg_hi" not in (each.name for each in instruction.modifiers):
        return operand
    fragment = instruction.inputs[name]
    words, every = Type(u32, fragment.registers), 0x80008000 if fragment.format.bits == 16 else 0x80000000
    flips = sum({"negate": every, "negate low": 0x8000, "negate high": 0x80000000}.get(sign, 0) for sign in signs)
    bits = out.cast("bitcast", operand, llvm_type(words))
    if "absolute" in signs:
        bits = out.binary("and", bits, literal(words, every ^ 0xFFFFFFFF))
    return out.binary("xor", bits, literal(words, flips))


def _inline_ptx(
    out: Writer, instruction: Instruction, arguments: dict[str, list[Operand]], returned: str, count: int
) -> Operand:
    call = instruction.intrinsic
    constraints = [f"={_constraint(call.result)}"] * count
    texts = {"d": "{" + ", ".join(f"${at}" for at in range(count)) + "}"}
    inputs: list[Operand] = []
    for name, pieces in arguments.items():
        if name not in instruction.inputs:
            texts[name] = pieces[0].name
            continue
        listed = ", ".join(f"${len(constraints) + at}" for at in range(len(pieces)))
        is_vector = name in "abc" and instruction.inputs[name].passing != "descriptor"
        texts[name] = f"{{{listed}}}" if is_vector else listed
        in_place = name == "c" and "{c}" not in call.ptx
        constraints += map(str, range(count)) if in_place else [_constraint(each.type) for each in pieces]
        inputs += pieces
    text = re.sub(r"\{([\w.]+)\}", lambda found: texts[found[1]], call.ptx).replace("\n\t", r"\0A\09")
    constraints += ["~{memory}"] * (instruction.b.passing == "descriptor")
    listed = ", ".join(map(str, inputs))
    return out.let(returned, f'call {returned} asm sideeffect "{text}", "{",".join(constraints)}"({listed}) convergent')


def _constraint(type: str) -> str:
    return {"float": "f", "double": "d", "i64": "l"}.get(type, "r")


def _bits(type: str) -> int:
    *width, scalar = re.findall(r"\w+", type.replace(" x ", " "))
    return (_BITS.get(scalar) or int(scalar[1:])) * int(width[0] if width else 1)


def _count(type: Type, piece: str) -> int:
    return 1 if type.format.kind == "opaque" else type.format.bits * type.width // _bits(piece)


def _cut(out: Writer, value: Operand, type: Type, piece: str) -> list[Operand]:
    count = _count(type, piece)
    if count == 1:
        return [out.cast("bitcast", value, piece)]
    word = f"i{_bits(piece)}"
    words = out.cast("bitcast", value, vector_type(word, count))
    return [out.cast("bitcast", out.shuffle(word, [(words, count)], [index]), piece) for index in range(count)]


def _joined(out: Writer, parts: Operand, piece: str, count: int) -> Operand:
    if count == 1:
        return parts
    word = f"i{_bits(piece)}"
    joined = Operand(vector_type(word, count), "poison")
    for index in range(count):
        part = out.cast("bitcast", out.let(piece, f"extractvalue {parts}, {index}"), word)
        joined = out.let(joined.type, f"insertelement {joined}, {part}, i32 {index}")
    return joined


def _extent(tile: Value) -> list[Operand]:
    assert isinstance(tile.type.format, TileFormat)
    return [Operand("i16", str(each)) for each in tile.type.format.extent]


def tile_zero(out: Writer, op: Op) -> Operand:
    return out.call("x86_amx", "llvm.x86.tilezero.internal", *_extent(op.results[0]))


def tile_load(out: Writer, op: Op) -> Operand:
    name = f"llvm.x86.tileloadd{'t1' * op.detail.streaming}64.internal"
    return out.call("x86_amx", name, *_extent(op.results[0]), *(out[each] for each in op.operands))


def tile_store(out: Writer, op: Op) -> None:
    tile, *rows = (out[each] for each in op.operands)
    out.call("void", "llvm.x86.tilestored64.internal", *_extent(op.operands[0]), *rows, tile)
