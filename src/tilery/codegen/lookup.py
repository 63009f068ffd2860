"""LLVM for looking up a small constant table, by one shuffle instruction where the CPU has one that fits."""

from hashlib import sha256

from tilery.catalog import Target
from tilery.codegen import amd
from tilery.codegen.writer import Operand, Writer, literal, scalar_type
from tilery.ir import Op, Type


def lookup(out: Writer, op: Op) -> Operand:
    table, type, indices = op.detail, op.operands[0].type, out[op.operands[0]]
    bits, size = type.format.bits * type.width, len(table)

    def repeated(start: int = 0) -> Operand:
        return literal(type, tuple(table[(start + at) % size] for at in range(type.width)))

    def masked() -> Operand:
        return out.binary("and", indices, literal(type, size - 1))

    if table == tuple(range(size)):
        return masked()
    if out.target.architecture == "amd" and type.format.bits == 8 and size <= 16 and amd.in_whole_words(op):
        return amd.byte_lookup(out, op)
    if _permutes(out.target, type) and size <= 2 * type.width:
        suffix = f"{'qi' if type.format.bits == 8 else 'hi'}.{bits}"
        if size <= type.width:
            return out.call(indices.type, f"llvm.x86.avx512.permvar.{suffix}", repeated(), indices)
        return out.call(indices.type, f"llvm.x86.avx512.vpermi2var.{suffix}", repeated(), indices, repeated(type.width))
    if type.format.bits == 8 and size <= 16 and (name := _byte_shuffle(out.target, bits)):
        return out.call(indices.type, name, repeated(), masked())
    scalar, whole, inside = scalar_type(type.format), literal(Type(type.format, size), table), masked()
    result = Operand(indices.type, "poison")
    for at in range(type.width):
        entry = _entry(out, scalar, whole, size, out.shuffle(scalar, [(inside, type.width)], [at]))
        result = entry if type.width == 1 else out.let(result.type, f"insertelement {result}, {entry}, i32 {at}")
    return result


def _entry(out: Writer, scalar: str, table: Operand, size: int, index: Operand) -> Operand:
    is_amd = out.target.architecture == "amd"
    if not (out.target.architecture == "arm" or (is_amd and size > 16)):
        return out.let(scalar, f"extractelement {table}, {index}")
    # From memory. On Arm, LLVM would gather the extractions into one TBL, and aborts if their widths differ.
    # On AMD it would compare each index with every entry, which can take minutes to compile.
    space = " addrspace(4)" * is_amd
    name = f"@table.{sha256(str(table).encode()).hexdigest()[:16]}"
    out.module[name] = f"{name} = private unnamed_addr{space} constant {table}"
    place = out.let(f"ptr{space}", f"getelementptr {scalar}, ptr{space} {name}, {out.cast('zext', index, 'i64')}")
    return out.let(scalar, f"load {scalar}, {place}")


def _permutes(target: Target, type: Type) -> bool:
    feature = "avx512vbmi" if type.format.bits == 8 else "avx512bw"
    return feature in target.features and type.format.bits * type.width in (128, 256, 512)


def _byte_shuffle(target: Target, bits: int) -> str | None:
    if bits > 8 * target.vector_bytes:
        return None
    names = {
        ("x86", 128): "llvm.x86.ssse3.pshuf.b.128",
        ("x86", 256): "llvm.x86.avx2.pshuf.b",
        ("x86", 512): "llvm.x86.avx512.pshuf.b.512",
        ("arm", 128): "llvm.aarch64.neon.tbl1.v16i8",
    }
    return names.get((target.architecture, bits))
