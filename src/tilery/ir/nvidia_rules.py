"""NVIDIA's own operations: ldmatrix, asynchronous copies, mbarriers, clusters, and wgmma without its wait."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from tilery.catalog import Instruction
from tilery.errors import TileryError
from tilery.formats import Format, bf16, boolean, f16, f32, i32, i64, pointer, u32, u64
from tilery.ir.nodes import Function, Op, Type

Types = Sequence[Type]
_POINTER, _INDEX, _DESCRIPTOR = Type(pointer), Type(i64), Type(u64)

WARPGROUP = 128  # threads
MOST_MBARRIER_COUNT = (1 << 20) - 1
# The type of an accumulator that wgmma may still be writing, for each format. Only wgmma's operations take these.
HELD = {each: Format(f"held<{each}>", "opaque", 1) for each in (f32, i32)}
SUMS = {held: each for each, held in HELD.items()}
TRADES = "release_registers", "claim_registers"
TENSOR_OPERAND = {"tensor_load": 2, "tensor_multicast": 2, "tensor_store": 1}  # its coordinates follow it


class TensorMap(NamedTuple):
    """A tensor in global memory as the copy engine (TMA) sees it. Axes are listed fastest first."""

    format: Format  # tf32 reads f32 and rounds it
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, for every axis but the first, which is contiguous
    box: tuple[int, ...]  # what one copy moves
    swizzle: int = 0  # 0, or the bytes of a row whose 16-byte pieces change places: 32, 64 or 128
    start: int = 0  # bytes from the parameter to the tensor

    @property
    def box_bytes(self) -> int:
        return prod(self.box) * self.format.bytes

    def obstacle(self) -> str:
        """What the driver would refuse, if anything."""
        rank, row = len(self.shape), self.box[0] * self.format.bytes if self.box else 0
        rules = {
            "from 1 to 5 axes, a box of as many, and one stride fewer": 1 <= rank <= 5
            and rank == len(self.box) == len(self.strides) + 1,
            "elements of 1, 2, 4 or 8 bytes": self.format.bits in (8, 16, 32, 64),
            "axes of 1 to 2^31 elements": all(0 < each <= 1 << 31 for each in self.shape),
            "strides that are positive multiples of 16 bytes, below 2^40": all(
                0 < each < 1 << 40 and each % 16 == 0 for each in self.strides
            ),
            "a start that is a multiple of 16 bytes, from 0 up": self.start >= 0 and self.start % 16 == 0,
            "rows that do not overlap": all(each >= self.shape[0] * self.format.bytes for each in self.strides[:1]),
            "a box of 1 to 256 elements each way": all(0 < each <= 256 for each in self.box),
            "a box whose rows are a multiple of 16 bytes": row % 16 == 0,
            "no swizzle, or one of 32, 64 or 128 bytes that is as wide as the box": self.swizzle == 0
            or (self.swizzle == row and row in (32, 64, 128)),
        }
        return next((rule for rule, holds in rules.items() if not holds), "")


class Wgmma(NamedTuple):
    """One wgmma with both factors in shared memory. A transposed factor is contiguous along M or N, not K."""

    instruction: Instruction
    transposed_a: bool = False
    transposed_b: bool = False
    accumulates: bool = True


def _need(holds: bool, what: str) -> None:
    if not holds:
        raise TileryError(f"needs {what}")


def _kinds(detail: Any) -> list[type]:
    return [*map(type, detail)] if isinstance(detail, tuple) else []


def _effect(*operands: Type, detail: range | None = None, what: str = "") -> Callable[[Types, Any], None]:
    def rule(types: Types, given: Any) -> None:
        _need(tuple(types) == operands, f"operands {list(operands)}")
        if detail:
            steps = f" in steps of {detail.step}" * (detail.step > 1)
            _need(type(given) is int and given in detail, f"{what} from {detail[0]} to {detail[-1]}{steps}")

    return rule


def _scratch_address(types: Types, _: None) -> Type:
    _need(list(types) == [_POINTER], "a pointer into scratch")
    return _DESCRIPTOR


def _load_matrices(types: Types, detail: tuple[int, bool]) -> Type:
    _need(list(types) == [_POINTER] and _kinds(detail) == [int, bool], "a pointer, a count, and whether to transpose")
    _need(detail[0] in (1, 2, 4), "1, 2 or 4 matrices")
    return Type(u32, detail[0])


def _fma_pairs(types: Types, format: Format) -> Type:
    _need(list(types) == [Type(u32)] * 3 and format in (f16, bf16), "three u32, each two f16 or two bf16")
    return types[0]


def _copy_async(types: Types, size: int) -> None:
    _need(list(types) in ([_POINTER] * 2, [_POINTER, _POINTER, _INDEX]), "two pointers and an optional i64 count")
    _need(type(size) is int and size in (4, 8, 16), "a size of 4, 8 or 16 bytes")


def _moves_box(pointers: int) -> Callable[[Types, Any], None]:
    def rule(types: Types, map: TensorMap) -> None:
        kinds = [Format, tuple, tuple, tuple, int, int]
        _need(isinstance(map, TensorMap) and _kinds(map) == kinds, "a TensorMap of tuples")
        _need(set(_kinds(map.shape + map.strides + map.box)) <= {int}, "a TensorMap of ints, known while tracing")
        _need(not map.obstacle(), map.obstacle())
        wanted = [_POINTER] * pointers + [_INDEX] * len(map.shape)
        _need(list(types) == wanted, f"{pointers} pointers, and an i64 for each axis")

    return rule


def _wgmma_hold(types: Types, _: None) -> Type:
    _need(len(types) == 1 and types[0].format in HELD and types[0].width % 4 == 0, "whole fours of f32 or i32")
    return Type(HELD[types[0].format], types[0].width)


def _wgmma(types: Types, detail: Wgmma) -> Type:
    _need(isinstance(detail, Wgmma) and _kinds(detail[1:]) == [bool] * 3, "True or False for each of its options")
    instruction = detail.instruction
    _need(isinstance(instruction, Instruction) and instruction.unit == "warpgroup", "a wgmma from tilery.instruction")
    plain = not (instruction.sparse or instruction.settings) and instruction.c.format in HELD
    _need(plain, "a dense instruction with no modifiers that sums in f32 or i32 (issue takes the others)")
    _need(instruction.a.format.bits == 16 or not any(detail[1:3]), "K contiguous in factors that are not 16-bit")
    held = Type(HELD[instruction.c.format], instruction.c.width)
    _need(list(types) == [_DESCRIPTOR, _DESCRIPTOR, held], f"two u64 descriptors and a {held}")
    return held


def _wgmma_read(types: Types, piece: int) -> Type:
    _need(len(types) == 1 and types[0].format in SUMS, "an accumulator from wgmma_hold")
    _need(type(piece) is int and 0 <= piece < types[0].width // 4, "columns that the accumulator has")
    return Type(SUMS[types[0].format], 4)


# Each operation's rule, under the feature that it needs.
_BY_FEATURE: dict[str, dict[str, Callable[[Types, Any], Type | None]]] = {
    "sm_75": {
        "scratch_address": _scratch_address,  # bytes from the start of shared memory, as descriptors count them
        "limit_registers": _effect(detail=range(24, 257, 8), what="a number of registers"),
        "stop": _effect(),  # ends the lanes that reach it
        # Lanes 8i to 8i+7 point at the 16-byte rows of matrix i. Each lane gets two 16-bit elements of each matrix.
        "load_matrices": _load_matrices,
    },
    "sm_80": {
        "fma_pairs": _fma_pairs,  # in each half of a word, rounded once, with subnormals
        # To scratch from global memory. With a count, only that many bytes are read, and the rest become zero.
        "copy_async": _copy_async,
        "copy_commit": _effect(),  # closes this lane's group of copies
        "copy_wait": _effect(detail=range(64), what="a number of groups"),  # until no more than that many are left
    },
    "sm_90": {
        # A phase ends once it has had all its arrivals, and all the bytes that they announced.
        "mbarrier_init": _effect(_POINTER, detail=range(1, MOST_MBARRIER_COUNT + 1), what="a number of arrivals"),
        "mbarrier_arrive": _effect(_POINTER, detail=range(MOST_MBARRIER_COUNT + 1), what="a number of bytes"),
        "mbarrier_wait": _effect(_POINTER, Type(boolean)),  # for the end of the odd phase, or of the even one
        # To scratch, counted by an mbarrier, from the box of a parameter's tensor that starts at these coordinates.
        "tensor_load": _moves_box(3),
        "tensor_multicast": _moves_box(3),  # the same, to each workgroup of the cluster
        "tensor_store": _moves_box(2),  # from scratch, to a box of a parameter's tensor
        "store_commit": _effect(),
        "store_wait": _effect(detail=range(8), what="a number of groups"),  # until the others have left scratch
        "proxy_fence": _effect(),  # lets wgmma and tensor_store see plain stores to scratch
        "cluster_barrier": _effect(detail=range(2, 9), what="a number of workgroups"),
        "mbarrier_arrive_at": _effect(_POINTER, _INDEX),  # in the cluster's workgroup of that rank
        "await_previous": _effect(),  # the kernel before it in the stream, which this one may have overtaken
        "admit_next": _effect(),
    },
    "sm_90a": {
        "wgmma_hold": _wgmma_hold,
        "wgmma": _wgmma,
        "wgmma_read": _wgmma_read,  # four elements: eight columns
        "wgmma_fence": _effect(),  # between a hold or read and the next wgmma
        "wgmma_commit": _effect(),
        "wgmma_wait": _effect(detail=range(8), what="a number of groups"),
        "release_registers": _effect(detail=range(24, 257, 8), what="a number of registers"),
        "claim_registers": _effect(detail=range(24, 257, 8), what="a number of registers"),
    },
}
RULES = {name: rule for rules in _BY_FEATURE.values() for name, rule in rules.items()}
_FEATURES = {name: feature for feature, rules in _BY_FEATURE.items() for name in rules}


def verify_nvidia(function: Function, op: Op) -> None:
    target, feature = function.target, _FEATURES[op.name]
    if feature not in target.features:
        chips = "sm_90" if feature == "sm_90a" else f"NVIDIA's {feature} and later"
        raise TileryError(f"{op.name} exists only on {chips}, not on {target.name}")
    if feature == "sm_90a" and function.threads % WARPGROUP:
        raise TileryError(f"{op.name} takes whole warpgroups, so trace the kernel with a multiple of 4 waves")
    if op.name in TENSOR_OPERAND and op.operands[TENSOR_OPERAND[op.name]] not in function.body.params:
        raise TileryError(f"{op.name} takes a kernel's parameter as it was passed; move the coordinates instead")
    if op.name in ("tensor_multicast", "mbarrier_arrive_at") and cluster_size(function) == 1:
        raise TileryError(f"{op.name} needs a cluster, and a kernel has one only if it has a cluster_barrier")
    if op.name == "cluster_barrier" and op.detail != (size := cluster_size(function)):
        raise TileryError(f"a kernel's clusters have one size, but its barriers say {size} and {op.detail}")
    if op.name in TRADES:
        first = first_registers(function)
        if op.detail > first if op.name == "release_registers" else op.detail < first:
            raise TileryError(f"{op.name} cannot reach {op.detail}: each of these threads starts with {first}")


def first_registers(function: Function) -> int:
    """What each thread starts with, in a kernel that limits or trades its registers."""
    limits = (op.detail for op in function.body.walk() if op.name == "limit_registers")
    return (
        min(function.target.register_file_bytes // 4 // function.threads, function.target.registers, *limits) // 8 * 8
    )


def cluster_size(function: Function) -> int:
    return next((op.detail for op in function.body.walk() if op.name == "cluster_barrier"), 1)


def tensor_maps(function: Function) -> list[tuple[int, TensorMap]]:
    """The maps that a launch passes after the kernel's own parameters, each with the parameter that it describes."""
    moves = (op for op in function.body.walk() if op.name in TENSOR_OPERAND)
    found = ((function.body.params.index(op.operands[TENSOR_OPERAND[op.name]]), op.detail) for op in moves)
    return list(dict.fromkeys(found))
