"""Inline PTX for NVIDIA's own operations, and what they add to a kernel's signature."""

from collections.abc import Callable

from tilery.codegen.writer import Operand, Writer, llvm_type, scalar_type
from tilery.ir import Function, Op, Type
from tilery.ir.nvidia_rules import SUMS, TENSOR_OPERAND, Wgmma, tensor_maps

_CONSTRAINTS = {"i32": "r", "i64": "l", "float": "f"}
_ZERO = Operand("i64", "0")


def map_parameters(out: Writer, function: Function) -> list[Operand]:
    """Tensor maps are passed by value, and stay in constant memory, where the copy engine reads them."""
    names = {(function.body.params[at], map): out.fresh() for at, map in tensor_maps(function)}
    out.tensor_maps.update(names)
    return [Operand('ptr byval([128 x i8]) align 64 "nvvm.grid_constant"', name) for name in names.values()]


def _ptx(out: Writer, version: int, text: str, *inputs: Operand, result: str = "void", outputs: str = "") -> Operand:
    """An instruction that stays in order with memory accesses and with the others."""
    out.ptx_version = max(out.ptx_version, version)
    tied = outputs.count("+")
    constraints = [f"={each}" for each in outputs.replace("+", "")] + [*map(str, range(tied))]
    constraints += [*(_CONSTRAINTS[each.type] for each in inputs[tied:]), "~{memory}"]
    call = f'call {result} asm sideeffect "{text}", "{",".join(constraints)}"({", ".join(map(str, inputs))}) convergent'
    if result != "void":
        return out.let(result, call)
    out.do(call)
    return Operand(result, "")


def _address(out: Writer, pointer: Operand, space: int, type: str) -> Operand:
    return out.cast("ptrtoint", out.cast("addrspacecast", pointer, f"ptr addrspace({space})"), type)


def _shared(out: Writer, op: Op, at: int = 0) -> Operand:
    return _address(out, out[op.operands[at]], 3, "i32")


def _listed(first: int, count: int) -> str:
    return "{" + ", ".join(f"${at}" for at in range(first, first + count)) + "}"


def _vector(out: Writer, type: Type, parts: Operand) -> Operand:
    vector = Operand(llvm_type(type), "poison")
    for at, part in enumerate(_fields(out, parts, scalar_type(type.format), range(type.width))):
        vector = out.let(vector.type, f"insertelement {vector}, {part}, i32 {at}")
    return vector


def _fields(out: Writer, parts: Operand, scalar: str, indices: range) -> list[Operand]:
    return [out.let(scalar, f"extractvalue {parts}, {at}") for at in indices]


def _struct(out: Writer, scalar: str, count: int) -> str:
    name = f"%{scalar}.x{count}"
    out.types[name] = f"{name} = type {{{', '.join([scalar] * count)}}}"
    return name


def _load_matrices(out: Writer, op: Op) -> Operand:
    count, transposed = op.detail
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {_listed(0, count)}, [${count}];"
    result = "i32" if count == 1 else _struct(out, "i32", count)
    words = _ptx(out, 65, text, _shared(out, op), result=result, outputs="r" * count)
    return words if count == 1 else _vector(out, op.results[0].type, words)


def _fma_pairs(out: Writer, op: Op) -> Operand:
    inputs = ", ".join(str(out[each]) for each in op.operands)
    return out.let("i32", f'call i32 asm "fma.rn.{op.detail}x2 $0, $1, $2, $3;", "=r,r,r,r"({inputs})')


def _copy_async(out: Writer, op: Op) -> None:
    inputs = [_shared(out, op), _address(out, out[op.operands[1]], 1, "i64")]
    for count in op.operands[2:]:
        least = out.call("i64", "llvm.smin.i64", out[count], Operand("i64", str(op.detail)))
        inputs.append(out.cast("trunc", out.call("i64", "llvm.smax.i64", least, _ZERO), "i32"))
    cache = "cg" if op.detail == 16 else "ca"  # only whole 16 bytes can go past the first cache
    _ptx(out, 70, f"cp.async.{cache}.shared.global [$0], [$1], {op.detail}{', $2' * (len(inputs) > 2)};", *inputs)


def _mbarrier_init(out: Writer, op: Op) -> None:
    _ptx(out, 80, f"mbarrier.init.shared::cta.b64 [$0], {op.detail};", _shared(out, op))


def _mbarrier_arrive(out: Writer, op: Op) -> None:
    qualifier, count = (".expect_tx", f", {op.detail}") if op.detail else ("", "")
    _ptx(out, 80, f"mbarrier.arrive{qualifier}.shared::cta.b64 _, [$0]{count};", _shared(out, op))


def _block(*lines: str) -> str:
    return r"\0A\09".join(("{", *lines, "}"))


def _mbarrier_wait(out: Writer, op: Op) -> None:
    lines = ".reg .pred over;", "AGAIN:", "mbarrier.try_wait.parity.shared::cta.b64 over, [$0], $1;"
    _ptx(out, 80, _block(*lines, "@!over bra AGAIN;"), _shared(out, op), out.cast("zext", out[op.operands[1]], "i32"))


def _mbarrier_arrive_at(out: Writer, op: Op) -> None:
    lines = ".reg .b32 there;", "mapa.shared::cluster.u32 there, $0, $1;"
    text = _block(*lines, "mbarrier.arrive.shared::cluster.b64 _, [there];")
    _ptx(out, 80, text, _shared(out, op), out.cast("trunc", out[op.operands[1]], "i32"))


def _box(out: Writer, op: Op) -> tuple[str, str, list[Operand]]:
    """How the instruction's name starts; and the box as its text gives it, with the inputs for that."""
    at = TENSOR_OPERAND[op.name]
    map = out.cast("ptrtoint", Operand("ptr", out.tensor_maps[op.operands[at], op.detail]), "i64")
    corner = [out.cast("trunc", out[each], "i32") for each in op.operands[at + 1 :]]
    inputs = [*(_shared(out, op, each) for each in range(at)), map, *corner]
    return f"cp.async.bulk.tensor.{len(corner)}d", f"[${at}, {_listed(at + 1, len(corner))}]", inputs


def _tensor_load(out: Writer, op: Op) -> None:
    name, box, inputs = _box(out, op)
    qualifier, mask = "", ""
    if op.name == "tensor_multicast":
        qualifier, mask = ".multicast::cluster", f", {(1 << out.cluster) - 1}"
    # A workgroup's own addresses are valid in its cluster's window, which is all that PTX before 8.6 takes here.
    name += f".shared::cluster.global.mbarrier::complete_tx::bytes{qualifier}"
    _ptx(out, 80, f"{name} [$0], {box}, [$1]{mask};", *inputs)


def _tensor_store(out: Writer, op: Op) -> None:
    name, box, inputs = _box(out, op)
    _ptx(out, 80, f"{name}.global.shared::cta.bulk_group {box}, [$0];", *inputs)


def _in_place(out: Writer, text: str, sums: list[Operand], *others: Operand) -> Operand:
    """An instruction that updates `sums`. With no text, it only keeps their other uses on their own side of it."""
    scalar = sums[0].type
    outputs = f"+{_CONSTRAINTS[scalar]}" * len(sums)
    return _ptx(out, 80, text, *sums, *others, result=_struct(out, scalar, len(sums)), outputs=outputs)


def _wgmma_hold(out: Writer, op: Op) -> Operand:
    vector, (format, width) = out[op.operands[0]], op.operands[0].type
    return _in_place(out, "", [out.shuffle(scalar_type(format), [(vector, width)], [at]) for at in range(width)])


def _wgmma(out: Writer, op: Op) -> Operand:
    detail: Wgmma = op.detail
    instruction, (a, b, held) = detail.instruction, op.operands
    factor, width = instruction.a.format, held.type.width
    flags = [detail.accumulates, *[1, 1] * factor.is_float, *detail[1:3] * (factor.bits == 16)]
    listed = ", ".join([_listed(0, width), f"${2 * width}", f"${2 * width + 1}", *(str(int(each)) for each in flags)])
    out.ptx_version = max(out.ptx_version, instruction.intrinsic.ptx_version)
    sums = _fields(out, out[held], scalar_type(instruction.c.format), range(width))
    return _in_place(out, f"{instruction.name} {listed};", sums, out[a], out[b])


def _wgmma_read(out: Writer, op: Op) -> Operand:
    held, first = op.operands[0], 4 * op.detail
    sums = _fields(out, out[held], scalar_type(SUMS[held.type.format]), range(first, first + 4))
    return _vector(out, op.results[0].type, _in_place(out, "", sums))


def _plain(version: int, text: str) -> Callable[[Writer, Op], None]:
    def emit(out: Writer, op: Op) -> None:
        _ptx(out, version, text.format(op.detail))

    return emit


EMITTERS: dict[str, Callable[[Writer, Op], Operand | None]] = {
    "scratch_address": lambda out, op: out.cast("zext", _shared(out, op), "i64"),
    "limit_registers": lambda *_: None,  # it becomes an attribute of the kernel
    "stop": _plain(65, "exit;"),
    "load_matrices": _load_matrices,
    "fma_pairs": _fma_pairs,
    "copy_async": _copy_async,
    "copy_commit": _plain(70, "cp.async.commit_group;"),
    "copy_wait": _plain(70, "cp.async.wait_group {};"),
    "mbarrier_init": _mbarrier_init,
    "mbarrier_arrive": _mbarrier_arrive,
    "mbarrier_wait": _mbarrier_wait,
    "mbarrier_arrive_at": _mbarrier_arrive_at,
    "tensor_load": _tensor_load,
    "tensor_multicast": _tensor_load,
    "tensor_store": _tensor_store,
    "store_commit": _plain(80, "cp.async.bulk.commit_group;"),
    "store_wait": _plain(80, "cp.async.bulk.wait_group.read {};"),
    "cluster_barrier": _plain(80, "barrier.cluster.arrive; barrier.cluster.wait;"),
    "await_previous": _plain(80, "griddepcontrol.wait;"),
    "admit_next": _plain(80, "griddepcontrol.launch_dependents;"),
    "proxy_fence": _plain(80, "fence.proxy.async.shared::cta;"),
    "wgmma_hold": _wgmma_hold,
    "wgmma": _wgmma,
    "wgmma_read": _wgmma_read,
    "wgmma_fence": _plain(80, "wgmma.fence.sync.aligned;"),
    "wgmma_commit": _plain(80, "wgmma.commit_group.sync.aligned;"),
    "wgmma_wait": _plain(80, "wgmma.wait_group.sync.aligned {};"),
    "release_registers": _plain(80, "setmaxnreg.dec.sync.aligned.u32 {};"),
    "claim_registers": _plain(80, "setmaxnreg.inc.sync.aligned.u32 {};"),
}
