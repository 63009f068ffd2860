"""Checks a whole function. LLVM ends the process on what it cannot compile, so nothing reaches it unverified."""

from collections.abc import Iterable

from tilery.errors import TileryError
from tilery.formats import pointer
from tilery.ir import nvidia_rules
from tilery.ir.limits import MOST_WIDTH, verify_amd_registers
from tilery.ir.matrix_rules import TILE_OPERATIONS, verify_mma, verify_tiles
from tilery.ir.nodes import Block, Function, Op, Type, Value
from tilery.ir.rules import CONTROL, CPU_ONLY, FLAG, INDEX, result_type, verify_shift
from tilery.ir.tile_registers import verify_tile_registers


def verify(function: Function) -> None:
    target = function.target
    if not (function.name.isascii() and function.name.isidentifier()):
        raise TileryError(f"{function.name!r} cannot name a function; use letters, digits and underscores")
    if not 0 <= function.scratch_bytes <= target.scratch_bytes:
        raise TileryError(
            f"{function.name} needs {function.scratch_bytes} bytes of scratch memory, "
            f"but {target.name} has {target.scratch_bytes}"
        )
    if not (function.is_kernel or target.is_cpu):
        raise TileryError(f"{target.name} runs only kernels")
    if len(function.body.yields) > (not function.is_kernel):
        raise TileryError("a kernel returns nothing, and any other function at most one scalar")
    if not (type(function.waves) is int and 0 < function.threads <= target.workgroup_threads):
        most = target.workgroup_threads // target.wave
        raise TileryError(f"a program on {target.name} has from 1 to {most} waves, not {function.waves!r}")
    if len(function.param_names) != len(function.body.params):
        raise TileryError(f"{function.name} needs one name for each of its parameters")
    for each in _types((*function.body.params, *function.body.yields)):
        if each.format.kind == "opaque" or each.width != 1:
            raise TileryError(f"a tile register or a vector cannot be a parameter or a result, as {each} is here")
    _verify_block(function, function.body, {})
    if target.architecture == "amd":
        verify_amd_registers(function)
    if "amx-tile" in target.features:
        verify_tile_registers(function)


def _types(values: Iterable[Value]) -> list[Type]:
    return [value.type for value in values]


def _verify_block(function: Function, block: Block, visible: dict[Value, bool]) -> None:
    """`visible` has every value that has been defined so far, and whether it can still be used."""
    _define(block.params, None, visible)
    for op in block.ops:
        _verify_uses(op.name, op.operands, visible)
        if op.body is None:
            _verify_plain(function, op)
        else:
            _verify_control(op, op.body)
            _verify_block(function, op.body, visible)
        _define(op.results, op, visible)
    _verify_uses("yield", block.yields, visible)
    visible.update(dict.fromkeys((*block.params, *(each for op in block.ops for each in op.results)), False))


def _define(values: Iterable[Value], source: Op | None, visible: dict[Value, bool]) -> None:
    for value in values:
        if value in visible or value.literal is not None or value.source is not source:
            raise TileryError(f"a {value.type} value must be defined once, by the operation that it names")
        _verify_type(value.type)
        visible[value] = True


def _verify_uses(user: str, values: Iterable[Value], visible: dict[Value, bool]) -> None:
    for value in values:
        if value.literal is None:
            if not visible.get(value):
                raise TileryError(f"{user} uses a {value.type} value outside the loop, branch or kernel that made it")
        elif value.type.format.kind == "opaque":
            raise TileryError(f"{user} uses a constant of type {value.type}; make it with tile_zero or tile_load")
        else:
            _verify_type(value.type)


def _verify_type(type: Type) -> None:
    format, width = type
    if not 1 <= width <= MOST_WIDTH:
        raise TileryError(f"a vector has from 1 to {MOST_WIDTH} elements, not {width}; use more registers")
    if format is pointer and width > 1:
        raise TileryError("a pointer is a scalar, never a tile of several; keep offsets in a tile instead")
    if format.bits % 8 and format.kind not in ("bool", "opaque"):
        raise TileryError(f"registers hold whole bytes; keep {format}'s codes in u8")


def _verify_plain(function: Function, op: Op) -> None:
    target = function.target
    if op.name == "mma":
        verify_mma(function, _types(op.operands), op.detail)
    result = result_type(op.name, _types(op.operands), op.detail)
    if _types(op.results) != ([result] if result else []):
        raise TileryError(f"{op.name} gives {result}, not {_types(op.results)}")
    verify_shift(op.name, op.operands)
    if op.name == "scratch" and sum(op.detail) > function.scratch_bytes:
        raise TileryError(f"{function.name} uses {sum(op.detail)} bytes of scratch, but has {function.scratch_bytes}")
    if op.name in CPU_ONLY and not target.is_cpu:
        raise TileryError(f"{op.name} exists only on CPUs, not on {target.name}")
    if op.name in ("program", "lane", "wave", "scratch", "barrier", "exchange") and not function.is_kernel:
        raise TileryError(f"{op.name} exists only in kernels")
    if op.name in TILE_OPERATIONS:
        verify_tiles(target, op.name)
    if op.name in nvidia_rules.RULES:
        nvidia_rules.verify_nvidia(function, op)
    if op.name == "programs" and target.architecture != "nvidia":
        raise TileryError(f"program_count exists only on NVIDIA GPUs; on {target.name}, pass that as a parameter")


def _verify_control(op: Op, body: Block) -> None:
    if op.name not in CONTROL:
        raise TileryError(f"{op.name} cannot have a body")
    carried = _types(op.results)
    params = {"for": [INDEX, *carried], "repeat": carried, "when": []}[op.name]
    for part, values, wanted in (
        ("operands", op.operands, [*CONTROL[op.name], *carried]),
        ("parameters", body.params, params),
        ("yields", body.yields, [FLAG, *carried] if op.name == "repeat" else carried),
    ):
        if _types(values) != wanted:
            raise TileryError(f"the {part} of a {op.name} must be {wanted}, not {_types(values)}")
    if op.name == "for" and op.operands[2].literal is not None and op.operands[2].literal <= 0:
        raise TileryError(f"a loop's step must be positive, not {op.operands[2].literal}")
