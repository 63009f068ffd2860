"""LLVM for the operations that compute on registers."""

from tilery.codegen import amd
from tilery.codegen.writer import Operand, Writer, literal, llvm_type, mangled, scalar_type, vector_type
from tilery.formats import pointer
from tilery.ir import Op


def basic(out: Writer, op: Op) -> Operand:
    format = op.results[0].type.format
    opcode = f"f{op.name}" if format.is_float else op.name
    if op.name == "shr":
        opcode = "ashr" if format.kind == "signed" else "lshr"
    return out.binary(opcode, out[op.operands[0]], out[op.operands[1]])


def divide(out: Writer, op: Op) -> Operand:
    type, divisor = op.results[0].type, op.operands[1].literal
    left, right = out[op.operands[0]], out[op.operands[1]]
    if type.format.is_float:
        return out.binary("fdiv", left, right)
    zero, one = literal(type, 0), literal(type, 1)
    if isinstance(divisor, int) and divisor > 0:
        return _floor_divide(out, op, left, right)
    # The CPU would trap on a divisor of 0, and on -1 with the most negative dividend.
    by_zero = out.compare("icmp eq", right, zero, type.width)
    if type.format.kind == "signed":
        negates = out.compare("icmp eq", right, literal(type, -1), type.width)
        left, right = out.select(negates, out.binary("sub", zero, left), left), out.select(negates, one, right)
    return _floor_divide(out, op, out.select(by_zero, zero, left), out.select(by_zero, one, right))


def _floor_divide(out: Writer, op: Op, left: Operand, right: Operand) -> Operand:
    type, divisor = op.results[0].type, op.operands[1].literal
    if type.format.kind == "unsigned":
        return out.binary("udiv" if op.name == "div" else "urem", left, right)
    if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
        if op.name == "div":
            return out.binary("ashr", left, literal(type, divisor.bit_length() - 1))
        return out.binary("and", left, literal(type, divisor - 1))
    # LLVM rounds toward zero, which is one too high when the remainder's sign is not the divisor's.
    zero, rest = literal(type, 0), out.binary("srem", left, right)
    differs = out.compare("icmp slt", out.binary("xor", rest, right), zero, type.width)
    high = out.binary("and", differs, out.compare("icmp ne", rest, zero, type.width))
    if op.name == "mod":
        return out.binary("add", rest, out.select(high, right, zero))
    return out.binary("add", out.binary("sdiv", left, right), out.cast("sext", high, left.type))


def _test(out: Writer, op: Op, predicate: str) -> Operand:
    format, width = op.operands[0].type
    if format.is_float:
        test = "fcmp une" if predicate == "ne" else f"fcmp o{predicate}"
    else:
        test = f"icmp {'' if predicate in ('eq', 'ne') else 's' if format.kind == 'signed' else 'u'}{predicate}"
    return out.compare(test, out[op.operands[0]], out[op.operands[1]], width)


def compare(out: Writer, op: Op) -> Operand:
    return _test(out, op, op.detail)


def extreme(out: Writer, op: Op) -> Operand:
    return out.select(_test(out, op, "lt" if op.name == "min" else "gt"), out[op.operands[0]], out[op.operands[1]])


def select(out: Writer, op: Op) -> Operand:
    return out.select(*(out[each] for each in op.operands))


def negate(out: Writer, op: Op) -> Operand:
    value = out[op.operands[0]]
    return out.let(value.type, f"fneg {value}")


def intrinsic(out: Writer, op: Op) -> Operand:
    type = op.results[0].type
    name = "fabs" if op.name == "abs" else op.name
    return out.call(llvm_type(type), f"llvm.{name}.{mangled(type)}", *(out[each] for each in op.operands))


def bitcast(out: Writer, op: Op) -> Operand:
    return out.cast("bitcast", out[op.operands[0]], llvm_type(op.results[0].type))


def shuffle(out: Writer, op: Op) -> Operand:
    if out.target.architecture == "amd" and amd.in_whole_words(op):
        return amd.byte_shuffle(out, op)
    type, indices = op.results[0].type, op.detail
    if type.format is pointer:  # always a scalar, which keeps its address space
        return out[op.operands[indices[0]]]
    widths = [each.type.width for each in op.operands]
    # Narrow elements that move in aligned groups are moved as one wider element, which LLVM lowers far better.
    group = 1
    while 8 <= type.format.bits * group < 32 and _moves_in_groups(indices, widths, 2 * group):
        group *= 2
    scalar = scalar_type(type.format) if group == 1 else f"i{type.format.bits * group}"
    sources = [
        (out.cast("bitcast", out[each], vector_type(scalar, width // group)), width // group)
        for each, width in zip(op.operands, widths, strict=True)
    ]
    picked = out.shuffle(scalar, sources, [index // group for index in indices[::group]])
    return out.cast("bitcast", picked, llvm_type(type))


def _moves_in_groups(indices: tuple[int, ...], widths: list[int], group: int) -> bool:
    if any(count % group for count in (len(indices), *widths)):
        return False
    return all(index == indices[at - at % group] // group * group + at % group for at, index in enumerate(indices))
