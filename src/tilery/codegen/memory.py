"""LLVM for the operations that touch memory or call out."""

from collections.abc import Sequence

from tilery.codegen import amd
from tilery.codegen.writer import Operand, Writer, int32, literal, llvm_type, mangled, require_one_space, scalar_type
from tilery.formats import i8, i16, i32, i64
from tilery.ir import Op, Type, Value

# For CPUs that cannot mask narrow elements, where LLVM would branch once for each. It keeps every register,
# so that a caller's accumulators stay in place.
_COPY_BYTES = """define internal preserve_allcc void @tilery.copy(ptr %to, ptr %from, i64 %n) noinline #0 {
entry:
  %long = icmp sge i64 %n, 8
  br i1 %long, label %words, label %short
words:
  %w = phi i64 [0, %entry], [%w.next, %words]
  %last = sub i64 %n, 8
  %at = call i64 @llvm.smin.i64(i64 %w, i64 %last)
  %word.from = getelementptr i8, ptr %from, i64 %at
  %word.to = getelementptr i8, ptr %to, i64 %at
  %word = load i64, ptr %word.from, align 1
  store i64 %word, ptr %word.to, align 1
  %w.next = add i64 %w, 8
  %more.words = icmp slt i64 %w.next, %n
  br i1 %more.words, label %words, label %done
short:
  %any = icmp sgt i64 %n, 0
  br i1 %any, label %bytes, label %done
bytes:
  %b = phi i64 [0, %short], [%b.next, %bytes]
  %byte.from = getelementptr i8, ptr %from, i64 %b
  %byte.to = getelementptr i8, ptr %to, i64 %b
  %byte = load i8, ptr %byte.from
  store i8 %byte, ptr %byte.to
  %b.next = add i64 %b, 1
  %more.bytes = icmp slt i64 %b.next, %n
  br i1 %more.bytes, label %bytes, label %done
done:
  ret void
}"""


def offset(out: Writer, op: Op) -> Operand:
    return out.let(out[op.operands[0]].type, f"getelementptr i8, {out[op.operands[0]]}, {out[op.operands[1]]}")


def load(out: Writer, op: Op) -> Operand:
    type, alignment = op.results[0].type, op.detail.alignment(out.target)
    address, *count = (out[each] for each in op.operands)
    plain, known = out.type_of(type), _known_count(out, op.operands[1:], type.width)
    if known and (known.bit_count() == 1 or not _has_masks(out, type)):
        part = out.type_of(Type(type.format, known))
        sources = [
            (out.let(part, f"load {part}, {address}, align 1"), known),
            (Operand(part, "zeroinitializer"), known),
        ]
        return out.shuffle(out.type_of(Type(type.format)), sources, [min(at, known) for at in range(type.width)])
    if count and _has_masks(out, type):
        vector = f"<{type.width} x {scalar_type(type.format)}>"
        if out.target.architecture == "nvidia":  # if it is aligned as a whole and its mask is constant, LLVM aborts
            alignment = type.format.bytes
        arguments = _aligned(address, alignment), _mask(out, count[0], type), Operand(vector, "zeroinitializer")
        return out.cast("bitcast", out.call(vector, f"llvm.masked.load.{_overload(type, address)}", *arguments), plain)
    if count and out.target.architecture == "x86" and type.width * type.format.bytes % 8 == 0:
        return _load_by_words(out, address, count[0], type)
    if count:
        source, address = address, _buffer(out, type)
        out.do(f"store {plain} zeroinitializer, {address}")
        _copy(out, address, source, count[0], type)
    # Arm has no vectors this short, and would widen each element on the way in.
    bits = type.format.bits * type.width
    loaded = f"i{bits}" if out.target.is_cpu and type.width > 1 and bits in (16, 32) else plain
    return out.cast("bitcast", out.let(loaded, f"load {loaded}, {address}, align {1 if count else alignment}"), plain)


def _load_by_words(out: Writer, address: Operand, count: Operand, type: Type) -> Operand:
    """AVX2 masks only 32-bit words, so the elements of a last, partial word are loaded one by one."""
    size, words, long = type.format.bytes, Type(i32, type.width * type.format.bytes // 4), Type(i64)
    length = out.binary("mul", _clamped(out, count, type), literal(long, size))
    last = out.call("i64", "llvm.smax.i64", out.binary("sub", length, literal(long, size)), literal(long, 0))
    source = out.select(out.compare("icmp sgt", count, literal(long, 0), 1), address, _buffer(out, type))
    start, partial = out.binary("and", length, literal(long, -4)), literal(Type(i32), 0)
    for byte in range(0, 4 - size, size):
        at = out.call("i64", "llvm.smin.i64", out.binary("add", start, literal(long, byte)), last)
        place = out.let("ptr", f"getelementptr i8, {source}, {at}")
        element = out.cast("zext", out.let(f"i{8 * size}", f"load i{8 * size}, {place}, align 1"), "i32")
        partial = out.binary("or", partial, out.binary("shl", element, literal(Type(i32), 8 * byte)))
    whole = _mask(out, out.binary("lshr", length, literal(long, 2)), words)
    arguments = _aligned(address, 1), whole, out.shuffle("i32", [(partial, 1)], [0] * words.width)
    loaded = out.call(llvm_type(words), f"llvm.masked.load.{_overload(words, address)}", *arguments)
    plain = out.type_of(type)
    return out.select(_mask(out, count, type), out.cast("bitcast", loaded, plain), Operand(plain, "zeroinitializer"))


def load_near(out: Writer, op: Op) -> Operand:
    (pointer, *offsets), type = (out[each] for each in op.operands), out.type_of(op.results[0].type)
    if pointer.type == "ptr addrspace(1)":
        return amd.buffer_load(out, op)
    for each in offsets:
        pointer = out.let(pointer.type, f"getelementptr i8, {pointer}, {out.cast('zext', each, 'i64')}")
    return out.let(type, f"load {type}, {pointer}, align {op.detail.alignment(out.target)}")


def store(out: Writer, op: Op) -> None:
    type, alignment = op.operands[0].type, op.detail.alignment(out.target)
    value, address, *count = (out[each] for each in op.operands)
    require_one_space(value, Operand(out.type_of(type), ""))  # which is what a load of it gives
    if not count:
        out.do(f"store {value}, {address}, align {alignment}")
    elif known := _known_count(out, op.operands[2:], type.width):
        part = out.shuffle(out.type_of(Type(type.format)), [(value, type.width)], range(known))
        out.do(f"store {part}, {address}, align 1")
    elif _has_masks(out, type):
        value = out.cast("bitcast", value, f"<{type.width} x {scalar_type(type.format)}>")
        arguments = value, _aligned(address, alignment), _mask(out, count[0], type)
        out.call("void", f"llvm.masked.store.{_overload(type, address)}", *arguments)
    else:
        buffer = _buffer(out, type)
        out.do(f"store {value}, {buffer}")
        _copy(out, address, buffer, count[0], type)


def _known_count(out: Writer, count: Sequence[Value], width: int) -> int | None:
    """How many elements a constant mask leaves, where a few plain moves beat the mask: AVX2's stores take microcode."""
    if not (count and out.target.is_cpu) or "avx512bw" in out.target.features or count[0].literal is None:
        return None
    return known if 0 < (known := int(count[0].literal)) < width else None


def _overload(type: Type, address: Operand) -> str:
    return f"{mangled(type, True)}.p{address.type[-2] if address.type != 'ptr' else 0}"


def _aligned(address: Operand, alignment: int) -> Operand:
    return Operand(address.type, f"align {alignment} {address.name}")


def _has_masks(out: Writer, type: Type) -> bool:
    target = out.target
    if type.width <= 2 or not target.is_cpu or "avx512bw" in target.features:
        return True
    return type.format.bits >= 32 and (target.architecture == "x86" or type.width <= 4)


def _clamped(out: Writer, count: Operand, type: Type) -> Operand:
    least = out.call("i64", "llvm.smin.i64", count, literal(Type(i64), type.width))
    return out.call("i64", "llvm.smax.i64", least, literal(Type(i64), 0))


def _mask(out: Writer, count: Operand, type: Type) -> Operand:
    if type.width == 1:
        return out.cast("bitcast", out.compare("icmp sgt", count, literal(Type(i64), 0), 1), "<1 x i1>")
    index = Type({8: i8 if type.width < 128 else i16, 16: i16}.get(type.format.bits, i32), type.width)
    scalar = scalar_type(index.format)
    limit = out.shuffle(scalar, [(out.cast("trunc", _clamped(out, count, type), scalar), 1)], [0] * type.width)
    return out.compare("icmp slt", literal(index, tuple(range(type.width))), limit, type.width)


def _buffer(out: Writer, type: Type) -> Operand:
    return out.at_entry("ptr", f"%buffer.{mangled(type)}", f"alloca {llvm_type(type)}")


def _copy(out: Writer, to: Operand, source: Operand, count: Operand, type: Type) -> None:
    out.module["copy_bytes"] = _COPY_BYTES
    size = out.binary("mul", _clamped(out, count, type), literal(Type(i64), type.format.bytes))
    out.do(f"call preserve_allcc void @tilery.copy({to}, {source}, {size})")


def prefetch(out: Writer, op: Op) -> None:
    read, locality, data = map(int32, (0, 4 - op.detail, 1))
    out.call("void", "llvm.prefetch.p0", out[op.operands[0]], read, locality, data)


def atomic(out: Writer, op: Op) -> Operand:
    action, format = op.detail
    type = scalar_type(format)
    operands = ", ".join(str(out[each]) for each in op.operands)
    if action == "load":
        return out.let(type, f"load atomic {type}, {operands} seq_cst, align {format.bytes}")
    if action == "compare_swap":
        pair = out.let(f"{{{type}, i1}}", f"cmpxchg {operands} seq_cst seq_cst")
        return out.let(type, f"extractvalue {pair}, 0")
    return out.let(type, f"atomicrmw {'xchg' if action == 'swap' else action} {operands} seq_cst")


def call(out: Writer, op: Op) -> Operand:
    function, *arguments = (out[each] for each in op.operands)
    return out.let(
        scalar_type(op.detail), f"call {scalar_type(op.detail)} {function.name}({', '.join(map(str, arguments))})"
    )
