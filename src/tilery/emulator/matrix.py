"""The interpreter's case for matrix instructions. Neighbours that do not depend on each other run as one batch."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tilery import numerics
from tilery.catalog import Instruction
from tilery.catalog.records import OPERANDS
from tilery.emulator import marks, wgmma
from tilery.emulator.findings import Finding
from tilery.emulator.fragments import holding
from tilery.emulator.values import Lanes, dtype_of, first_true, unsigned
from tilery.emulator.waves import Waves
from tilery.ir import Op


class Products:
    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops, self.instruction = ops, ops[0].detail
        instruction: Instruction = self.instruction
        in_registers = (name for name, each in instruction.inputs.items() if each.passing != "descriptor")
        self.inputs = {name: holding(instruction, OPERANDS[name]) for name in in_registers}
        self.waves = 4 if instruction.unit == "warpgroup" else 1  # that run one instruction together
        self.values = dict(zip(instruction.inputs, zip(*(op.operands for op in ops), strict=True), strict=True))
        self.result, self.dtype = holding(instruction, "D"), dtype_of(ops[0].results[0].type.format)

    def __call__(self, waves: Waves) -> None:
        cohort, instruction = waves.cohort, self.instruction
        here = waves.whole_waves(self.ops[0], "a matrix instruction").reshape(-1, self.waves).any(1)
        codes, origins = {}, {}
        if "b" not in self.inputs:
            factors = zip(*(wgmma.waited_factor(op, waves) for op in self.ops), strict=True)
            codes["b"], origins["b"] = map(np.concatenate, factors)
        for name, held in self.inputs.items():
            copies = held.codes(self._stacked(waves, [waves.registers[value] for value in self.values[name]]))
            if waves.marks and not waves.marks.keys().isdisjoint(self.values[name]):
                blank = marks.none_for(waves.registers[self.values[name][0]])
                origins[name] = held.origins(
                    self._stacked(waves, [waves.marks.get(each, blank) for each in self.values[name]])
                )
            if copies.shape[1] > 1 and (differ := copies != copies[:, :1]).any():
                differ &= np.tile(here.ravel(), len(self.ops))[:, None, None]
                if name in origins:
                    differ &= origins[name][:, None] == 0
                if differ.any():
                    raise self._disagreement(waves, name, *first_true(differ))
            codes[name] = copies[:, 0].reshape(-1, *held.shape)
        d = numerics.multiply_add(instruction, cohort.launch.function.target, **codes)
        self._assign(waves, d, self._spoiled(codes, origins) if origins else None)
        issued, statistics = len(self.ops) * int(np.count_nonzero(here)), cohort.launch.statistics
        statistics.matrix_instructions += issued
        statistics.multiply_adds += issued * instruction.blocks * instruction.m * instruction.n * instruction.k

    def _assign(self, waves: Waves, d: Lanes, origins: Lanes | None) -> None:
        cohort = waves.cohort
        shape = len(self.ops), cohort.programs, cohort.threads, -1
        units = len(self.ops) * waves.members.size // self.waves
        results = self.result.registers(d.reshape(units, -1)).view(self.dtype).reshape(shape)
        if origins is None and not self.result.has_gaps:
            waves.registers.update(zip((op.results[0] for op in self.ops), results, strict=True))
            return
        spread = np.zeros_like(d) if origins is None else marks.spread(np.broadcast_to(origins, d.shape), d.itemsize)
        gaps = cohort.launch.origin(self.ops[0]) if self.result.has_gaps else 0
        marked = self.result.registers(spread.reshape(units, -1), gaps).view(unsigned(self.dtype.itemsize))
        for op, lanes, each in zip(self.ops, results, marked.reshape(shape), strict=True):
            waves.assign(op.results[0], lanes, each)

    def _spoiled(self, codes: dict[str, Lanes], origins: dict[str, Lanes]) -> Lanes:
        """Garbage in a row of A spoils that row of D, and in a column of B that column."""
        instruction = self.instruction
        origins = {name: each.reshape(codes[name].shape) for name, each in origins.items()}
        parts = {
            name: each.max(1 if name[-1] == "b" else 2, keepdims=True) for name, each in origins.items() if name != "c"
        }
        if instruction.c.format.is_integer and not instruction.sparse and instruction.product != "xor":
            # Unless it meets only zeros. A float would not be safe even so, since garbage may be a NaN.
            live = {name: (codes[name] != 0) | (origins.get(name, 0) != 0) for name in "ab"}
            for name in parts:
                left, right = ((origins[name] != 0 if each == name else live[each]).astype(np.float32) for each in "ab")
                parts[name] = parts[name] * (left @ right > 0)
        spoiled = [each[..., None] if instruction.along_k else each for each in parts.values()]
        return reduce(np.maximum, [*spoiled, origins["c"]] if "c" in origins else spoiled)

    def _disagreement(self, waves: Waves, name: str, unit: int, copy: int, element: int) -> Finding:
        held, cohort = self.inputs[name], waves.cohort
        which, program, wave = map(int, np.unravel_index(unit * self.waves, (len(self.ops), *waves.members.shape)))
        lane, first = (int(held.starts[each, element]) // held.lane_bits for each in (copy, 0))
        row, column = np.unravel_index(element, held.shape)[:2]
        other = f"lane {first} does" if lane != first else "elsewhere in its register"
        what = f"gives {self.instruction.name} another {OPERANDS[name]}[{row}][{column}] than {other}; they must agree"
        return cohort.finding("disagreement", self.ops[which], (program, wave * cohort.wave + lane), what)

    def _stacked(self, waves: Waves, values: Sequence[Lanes]) -> Lanes:
        """The bytes of the registers, with a row for each operation and wave."""
        cohort, first = waves.cohort, values[0]
        stack = np.empty((len(values), cohort.programs, cohort.threads, first.shape[2]), first.dtype)
        for at, lanes in enumerate(values):
            stack[at] = lanes if lanes.dtype == first.dtype else lanes.view(first.dtype)  # tf32 may come as f32
        return stack.view(np.uint8).reshape(len(values) * waves.members.size // self.waves, -1)
