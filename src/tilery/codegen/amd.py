"""LLVM for what AMD GPUs do their own way: buffer loads, byte permutes, and holding instructions in place."""

from collections.abc import Sequence

from tilery.catalog.targets import MOST_VGPR_SUMS
from tilery.codegen.writer import Operand, Writer, int32, llvm_type, vector_type
from tilery.ir import Block, Function, Op, Value

# The last word of a buffer descriptor for plain bytes: a 32-bit format, and on RDNA the raw kind of range check.
_RAW_BUFFER = {"cdna": 0x00020000, "rdna": 0x31004000}


def buffer_load(out: Writer, op: Op) -> Operand:
    """The hardware adds both offsets, so a loop of these needs no vector arithmetic for its addresses."""
    type, (pointer, shared, own) = op.results[0].type, (out[each] for each in op.operands)
    size = Operand("i64", str((1 << 32) - 1))
    flags = int32(_RAW_BUFFER[out.target.features[0][:4]])
    buffer = out.call(
        "ptr addrspace(8)", "llvm.amdgcn.make.buffer.rsrc.p8.p1", pointer, Operand("i16", "0"), size, flags
    )
    bits = type.format.bits * type.width
    name, loaded = (f"i{bits}",) * 2 if bits <= 32 else (f"v{bits // 32}i32", vector_type("i32", bits // 32))
    data = out.call(loaded, f"llvm.amdgcn.raw.ptr.buffer.load.{name}", buffer, own, shared, int32(0))
    return out.cast("bitcast", data, llvm_type(type))


def _words(out: Writer, value: Value) -> list[Operand]:
    count = value.type.format.bits * value.type.width // 32
    whole = out.cast("bitcast", out[value], vector_type("i32", count))
    return [out.shuffle("i32", [(whole, count)], [at]) for at in range(count)]


def _from_words(out: Writer, words: Sequence[Operand], op: Op) -> Operand:
    joined = words[0] if len(words) == 1 else Operand(vector_type("i32", len(words)), "poison")
    for at, word in enumerate(words if len(words) > 1 else ()):
        joined = out.let(joined.type, f"insertelement {joined}, {word}, i32 {at}")
    return out.cast("bitcast", joined, llvm_type(op.results[0].type))


def _permute(out: Writer, low: Operand, high: Operand, selectors: Operand) -> Operand:
    return out.call("i32", "llvm.amdgcn.perm", high, low, selectors)


def in_whole_words(op: Op) -> bool:
    types = [each.type for each in (*op.operands, *op.results)]
    return all(format.bits in (8, 16) and format.bits * width % 32 == 0 for format, width in types)


def byte_shuffle(out: Writer, op: Op) -> Operand:
    """One v_perm_b32 for each word that draws on two. LLVM would take the vectors apart element by element."""
    size = op.results[0].type.format.bytes
    sources = [word for each in op.operands for word in _words(out, each)]
    places = [divmod(index * size + byte, 4) for index in op.detail for byte in range(size)]
    return _from_words(out, [_gathered(out, sources, places[at : at + 4]) for at in range(0, len(places), 4)], op)


def _gathered(out: Writer, sources: list[Operand], places: list[tuple[int, int]]) -> Operand:
    """The word whose bytes are at these (source, byte) places."""
    first, *others = dict.fromkeys(source for source, _ in places)
    word, held = sources[first], [byte if source == first else at for at, (source, byte) in enumerate(places)]
    for other in others or [first] * (held != [0, 1, 2, 3]):
        selectors = bytes(4 + byte if source == other else at for at, (source, byte) in zip(held, places, strict=True))
        word, held = _permute(out, word, sources[other], int32(int.from_bytes(selectors, "little"))), [0, 1, 2, 3]
    return word


def byte_lookup(out: Writer, op: Op) -> Operand:
    """A table of up to 16 bytes. A permute picks from eight, and a third picks between the two halves."""
    table = bytes(op.detail) * (16 // len(op.detail))
    quarters = [int32(int.from_bytes(table[at : at + 4], "little")) for at in range(0, 16, 4)]

    def looked_up(word: Operand) -> Operand:
        inside = out.binary("and", word, int32(0x07070707))
        low = _permute(out, quarters[0], quarters[1], inside)
        if table[:8] == table[8:]:
            return low
        upper = out.binary("and", out.binary("lshr", word, int32(1)), int32(0x04040404))
        high = _permute(out, quarters[2], quarters[3], inside)
        return _permute(out, low, high, out.binary("or", upper, int32(0x03020100)))

    if not any(table):
        return Operand(llvm_type(op.results[0].type), "zeroinitializer")
    return _from_words(out, [looked_up(word) for word in _words(out, op.operands[0])], op)


def might_sink(block: Block, is_loop: bool) -> set[Op]:
    """The matrix instructions that LLVM could move into a branch which only some lanes take.

    It moves one only if all of its uses are there. What a loop carries round, and whatever that is
    made from, stays; so does whatever feeds an instruction that is itself held in place.
    """
    used = {operand for op in block.walk() if op.body is None for operand in op.operands} if is_loop else set()
    carried = zip(block.params[::-1], block.yields[::-1], strict=False)
    held, loose = {following for param, following in carried if param in used}, set()
    for op in reversed(block.ops):
        is_held = not held.isdisjoint(op.results)
        if op.name == "mma" and op.detail.intrinsic.sinks and not is_held:
            loose.add(op)
        if op.body is None and (is_held or op in loose):
            held.update(op.operands)
    return loose


def hold(out: Writer, result: Operand) -> None:
    """A use that no branch guards."""
    out.do(f'call void asm sideeffect "", "v"({result})')


def _is_sum(value: Value) -> bool:
    """Whether a matrix instruction made it, perhaps inside a loop or branch."""
    op = value.source
    if op is None or op.body is None:
        return op is not None and op.name == "mma"
    return _is_sum(op.body.yields[op.results.index(value) - len(op.results)])


def uses_agprs(function: Function) -> bool:
    """Whether sums live in CDNA's second register file. If it may choose, LLVM copies them to and fro in loops."""
    family = function.target.features[0]
    if family == "cdna1" or not family.startswith("cdna"):
        return family == "cdna1"
    carried = ([each.type for each in op.results if _is_sum(each)] for op in function.body.walk() if op.body)
    return any(sum(format.bits * width for format, width in types) > 32 * MOST_VGPR_SUMS for types in carried)


def pin_sums(out: Writer, block: Block) -> dict[Value, Operand]:
    """Have a branch fetch the sums that it reads itself, and give what they were called before.

    Otherwise LLVM moves each branch's reads out of the loop around them, and all the sums need VGPRs at once.
    """
    made = {result for op in block.ops for result in op.results}
    read = (each for op in block.ops if op.name in ("shuffle", "store") for each in op.operands)
    before = {each: out[each] for each in read if each not in made and _is_sum(each)}
    file = "v" if "cdna1" in out.target.features else "a"  # on gfx908, LLVM aborts if assembly defines an AGPR
    for value, held in before.items():
        out.operands[value] = out.let(held.type, f'call {held.type} asm sideeffect "", "={file},0"({held})')
    return before
