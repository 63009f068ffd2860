"""A verified function as LLVM text.

A CPU kernel is `void NAME(const int64_t *arguments, void *scratch, int64_t first, int64_t stop)`.
It runs programs first..stop-1, and takes each of its parameters from one 8-byte slot.
"""

from collections.abc import Callable, Sequence

from tilery.codegen import amd, arithmetic, conversion, lanes, lookup, matrix, memory, nvidia, platforms
from tilery.codegen.ordering import clear_registers, just_in_time, pinned, separate_pointers
from tilery.codegen.writer import Operand, Writer, int32, llvm_type, require_one_space
from tilery.formats import i64, pointer
from tilery.ir import Access, Block, Function, Op, Type, Value, constant, verify
from tilery.ir.nvidia_rules import cluster_size

_PROGRAM = Value(Type(i64))
_SCRATCH = Value(Type(pointer))


def to_llvm(function: Function) -> str:
    verify(function)
    target = function.target
    platform = platforms.PLATFORMS[target.architecture]
    out = Writer(target)
    out.uses_agprs, out.stop_flag, out.cluster = amd.uses_agprs(function), function.stop_flag, cluster_size(function)
    if function.is_kernel and target.is_cpu:
        params = _emit_cpu_kernel(out, function)
    else:
        params = [Operand(out.type_of(each.type), out.fresh()) for each in function.body.params]
        out.operands.update(zip(function.body.params, params, strict=True))
        params += nvidia.map_parameters(out, function)
        if function.scratch_bytes:
            out.module["scratch"] = platforms.scratch_memory(function)
        shared = Operand("ptr addrspace(3)", f"@{platforms.SCRATCH}" if function.scratch_bytes else "null")
        infers = target.architecture == "nvidia" and function.scratch_bytes
        out.operands[_SCRATCH] = out.cast("addrspacecast", shared, "ptr") if infers else shared
        _emit_block(out, function.body)
    result = out[function.body.yields[0]] if function.body.yields else Operand("void", "")
    header = f"define {platform.convention}{result.type} @{function.name}({', '.join(map(str, params))}) #0 {{"
    lines = [
        f'target triple = "{platform.triple}"',
        *out.types.values(),
        header,
        "entry:",
        *out.entry.values(),
        *out.lines,
        f"  ret {result}".rstrip(),
        "}",
    ]
    lines += [
        *out.module.values(),
        f"attributes #0 = {{ {platforms.attributes(function, out.ptx_version, out.uses_agprs)} }}",
    ]
    return "\n".join([*lines, *platforms.module_flags(target), ""])


def _emit_cpu_kernel(out: Writer, function: Function) -> list[Operand]:
    arguments, first, stop = Value(Type(pointer)), Value(Type(i64)), Value(Type(i64))
    names = {arguments: "%arguments", _SCRATCH: "%scratch", first: "%first", stop: "%stop"}
    out.operands.update({value: Operand(llvm_type(value.type), name) for value, name in names.items()})
    ops = []
    for index, param in enumerate(function.body.params):
        slot = Value(Type(pointer))
        ops.append(Op("offset", (arguments, constant(Type(i64), 8 * index)), results=(slot,)))
        ops.append(Op("load", (slot,), Access(param.type), (param,)))
    _for(out, Op("for", (first, stop, constant(Type(i64), 1)), body=Block([_PROGRAM], ops + function.body.ops)))
    return [out[value] for value in names]


def _emit_block(out: Writer, block: Block, is_loop: bool = False) -> None:
    loose = amd.might_sink(block, is_loop) if out.target.architecture == "amd" else set()
    for op in just_in_time(block.ops) if out.target.is_cpu else block.ops:
        if result := EMITTERS[op.name](out, op):
            in_vectors = op.name == "mma" and out.target.is_cpu and op.detail.unit != "tiles"
            out.operands[op.results[0]] = pinned(out, op, result) if in_vectors else result
            if op in loose:
                amd.hold(out, result)


def _loop(out: Writer, op: Op, enter: Operand | None, firsts: Sequence[Value]) -> None:
    """The body of a `for` or `repeat`, with its test at the bottom."""
    assert op.body
    before, top, after = out.label, out.fresh("loop"), out.fresh("after")
    counted = op.name == "for"
    nexts = [None, *op.body.yields] if counted else op.body.yields[1:]
    changing = []
    for param, first, following in zip(op.body.params, firsts, nexts, strict=True):
        # A value that the body only reads needs no phi.
        out.operands[param] = out[first] if following is param else Operand(out[first].type, out.fresh())
        if following is not param:
            changing.append((param, first, following))
    out.do(f"br {enter}, label %{top}, label %{after}" if enter else f"br label %{top}")
    out.start(top)
    phis_at = len(out.lines)
    _emit_block(out, op.body, is_loop=True)
    if out.stop_flag:
        _return_if_set(out, out[out.stop_flag])
    if counted:
        index = out.binary("add nsw", out[op.body.params[0]], out[op.operands[2]])
        again = out.compare("icmp slt", index, out[op.operands[1]], 1)
    else:
        again = out[op.body.yields[0]]
    out.do(f"br {again}, label %{top}, label %{after}")
    out.lines[phis_at:phis_at] = [
        f"  {out[param].name} = phi {out[param].type} [{out[first].name}, %{before}], "
        f"[{(out[following] if following else index).name}, %{out.label}]"
        for param, first, following in changing
    ]
    _join(out, op, before if enter else None, after)


def _return_if_set(out: Writer, flag: Operand) -> None:
    is_set = out.compare("icmp ne", out.let("i64", f"load volatile i64, {flag}"), Operand("i64", "0"), 1)
    stopped, going = out.fresh("stopped"), out.fresh("going")
    out.do(f'br {is_set}, label %{stopped}, label %{going}, !prof !{{!"branch_weights", i32 1, i32 1000000}}')
    out.start(stopped)
    out.do("ret void")
    out.start(going)


def _join(out: Writer, op: Op, skipped_from: str | None, after: str) -> None:
    """Start the block after a body, where the results are what it yielded, or what came in if it was skipped."""
    assert op.body
    end = out.label
    out.start(after)
    for result, first, last in zip(op.results[::-1], op.operands[::-1], op.body.yields[::-1], strict=False):
        merged = out[last]
        require_one_space(merged, out[first])
        if skipped_from and merged != out[first]:
            phi = f"phi {merged.type} [{out[first].name}, %{skipped_from}], [{merged.name}, %{end}]"
            merged = out.let(merged.type, phi)
        out.operands[result] = merged


def _for(out: Writer, op: Op) -> None:
    start, stop, _, *carried = op.operands
    stand_ins = {}
    if out.target.is_cpu:
        clear_registers(out, op)
        stand_ins = separate_pointers(out, op)
    originals = {value: out[value] for value in stand_ins}
    out.operands.update(stand_ins)
    _loop(out, op, out.compare("icmp slt", out[start], out[stop], 1), [start, *carried])
    out.operands.update(originals)


def _repeat(out: Writer, op: Op) -> None:
    _loop(out, op, None, op.operands)


def _when(out: Writer, op: Op) -> None:
    assert op.body
    before, then, after = out.label, out.fresh("then"), out.fresh("after")
    out.do(f"br {out[op.operands[0]]}, label %{then}, label %{after}")
    out.start(then)
    outside = amd.pin_sums(out, op.body) if out.uses_agprs else {}
    _emit_block(out, op.body)
    out.operands.update(outside)
    out.do(f"br label %{after}")
    _join(out, op, before, after)


def _position(out: Writer, op: Op) -> Operand:
    if out.target.is_cpu:
        return out[_PROGRAM if op.name == "program" else constant(Type(i64), 0)]
    return lanes.position(out, op)


def _scratch(out: Writer, op: Op) -> Operand:
    base, start = out[_SCRATCH], op.detail[0]
    return out.let(base.type, f"getelementptr i8, {base}, i64 {start}") if start else base


def _pause(out: Writer, _: Op) -> None:
    if out.target.architecture == "x86":
        out.call("void", "llvm.x86.sse2.pause")
    else:
        out.call("void", "llvm.aarch64.isb", int32(15))  # yield is a no-op on most cores


EMITTERS: dict[str, Callable[[Writer, Op], Operand | None]] = {
    **dict.fromkeys(("add", "sub", "mul", "and", "or", "xor", "shl", "shr"), arithmetic.basic),
    **dict.fromkeys(("div", "mod"), arithmetic.divide),
    **dict.fromkeys(("min", "max"), arithmetic.extreme),
    **dict.fromkeys(("fma", "abs", "sqrt"), arithmetic.intrinsic),
    **dict.fromkeys(("program", "lane", "wave"), _position),
    "neg": arithmetic.negate,
    "compare": arithmetic.compare,
    "select": arithmetic.select,
    "convert": conversion.convert,
    "bitcast": arithmetic.bitcast,
    "shuffle": arithmetic.shuffle,
    "lookup": lookup.lookup,
    "mma": matrix.mma,
    "tile_zero": matrix.tile_zero,
    "tile_load": matrix.tile_load,
    "tile_store": matrix.tile_store,
    "offset": memory.offset,
    "load": memory.load,
    "load_near": memory.load_near,
    "store": memory.store,
    "prefetch": memory.prefetch,
    "atomic": memory.atomic,
    "call": memory.call,
    "scratch": _scratch,
    "barrier": lanes.barrier,
    "exchange": lanes.exchange,
    "keep_order": lanes.keep_order,
    "pause": _pause,
    "for": _for,
    "repeat": _repeat,
    "when": _when,
    "programs": lanes.program_count,
    **nvidia.EMITTERS,
}
