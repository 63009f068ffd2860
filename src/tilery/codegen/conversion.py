"""LLVM for conversions. Each rounds once, and none becomes a library call."""

from tilery.codegen.writer import Operand, Writer, literal, llvm_type, mangled, vector_type
from tilery.formats import Format, bf16, f16, f32, f64, i64, u16, u32, u64
from tilery.ir import Op, Type, Value


def convert(out: Writer, op: Op) -> Operand:
    source = op.operands[0]
    format, width = source.type
    if format is bf16:
        return _convert(out, _widen_bf16(out, source), f32, op.detail, width)
    if format is f16:
        half = out.cast("bitcast", out[source], vector_type("half", width))
        return _convert(out, out.cast("fpext", half, vector_type("float", width)), f32, op.detail, width)
    return _convert(out, out[source], format, op.detail, width)


def _convert(out: Writer, value: Operand, format: Format, to: Format, width: int) -> Operand:
    type = llvm_type(Type(to, width))
    if to is f16 or to is bf16:
        if format.bits <= 16 or format is f32:
            single = _convert(out, value, format, f32, width)
        else:
            exact = _within_f64(out, value, Type(format, width)) if format in (i64, u64) else value
            single = _round_to_odd(out, _convert(out, exact, format, f64, width), width)
        if to is bf16:
            return _narrow_to_bf16(out, single, width)
        return out.cast("bitcast", out.cast("fptrunc", single, vector_type("half", width)), type)
    if format.is_float and to.is_float:
        return out.cast("fpext" if to.bits > format.bits else "fptrunc", value, type)
    if format.is_float:
        name = f"llvm.fpto{to.kind[0]}i.sat.{mangled(Type(to, width))}.{mangled(Type(format, width))}"
        return out.call(type, name, value)
    signed = format.kind == "signed"
    if to.is_float:
        return out.cast("sitofp" if signed else "uitofp", value, type)
    return out.cast("trunc" if to.bits < format.bits else "sext" if signed else "zext", value, type)


def _widen_bf16(out: Writer, value: Value) -> Operand:
    width = value.type.width
    words, picked = Type(u32, width), value.source
    # Taking every other element of a vector of pairs costs one shift or one mask, and no shuffle.
    if picked and picked.name == "shuffle" and [each.type.width for each in picked.operands] == [2 * width]:
        first = picked.detail[0]
        if picked.detail == tuple(range(first, 2 * width, 2)):
            pairs = out.cast("bitcast", out[picked.operands[0]], llvm_type(words))
            opcode, amount = ("and", 0xFFFF0000) if first else ("shl", 16)
            return out.cast("bitcast", out.binary(opcode, pairs, literal(words, amount)), vector_type("float", width))
    high = out.binary("shl", out.cast("zext", out[value], llvm_type(words)), literal(words, 16))
    return out.cast("bitcast", high, vector_type("float", width))


def _narrow_to_bf16(out: Writer, value: Operand, width: int) -> Operand:
    if "sm_80" in out.target.features:
        return out.cast(
            "bitcast", out.cast("fptrunc", value, vector_type("bfloat", width)), llvm_type(Type(u16, width))
        )
    # In integers, because x86's own instruction flushes subnormals.
    words = Type(u32, width)
    bits = out.cast("bitcast", value, llvm_type(words))
    odd = out.binary("and", out.binary("lshr", bits, literal(words, 16)), literal(words, 1))
    rounded = out.binary("add", out.binary("add", bits, literal(words, 0x7FFF)), odd)
    kept = out.select(out.compare("fcmp uno", value, value, width), literal(words, 0x7FC00000), rounded)
    return out.cast("trunc", out.binary("lshr", kept, literal(words, 16)), llvm_type(Type(u16, width)))


def _within_f64(out: Writer, value: Operand, type: Type) -> Operand:
    """A 64-bit integer that f64 might round loses its low 11 bits instead, and the next is set if any was."""
    low = literal(type, 0x7FF)
    odd = out.binary("or", value, out.binary("add", out.binary("and", value, low), low))
    moved = out.binary("add", value, literal(type, (type.format is i64) << 52))
    is_large = out.compare("icmp uge", moved, literal(type, 1 << 53), type.width)
    return out.select(is_large, out.binary("and", odd, literal(type, ~0x7FF)), value)


def _round_to_odd(out: Writer, value: Operand, width: int) -> Operand:
    """f64 to f32, cut toward zero with the last bit set if inexact, so that a second rounding is still right."""
    words, fabs = llvm_type(Type(u32, width)), f"llvm.fabs.{mangled(Type(f64, width))}"
    nearest = out.cast("fptrunc", value, vector_type("float", width))
    back = out.cast("fpext", nearest, value.type)
    grew = out.compare("fcmp ogt", out.call(value.type, fabs, back), out.call(value.type, fabs, value), width)
    inexact = out.compare("fcmp one", back, value, width)
    cut = out.binary("add", out.cast("bitcast", nearest, words), out.cast("sext", grew, words))
    return out.cast("bitcast", out.binary("or", cut, out.cast("zext", inexact, words)), nearest.type)
