"""Holds the emulator to a real NVIDIA GPU, bit for bit: what it runs with no finding is launched on the same bytes."""

from dataclasses import replace

import numpy as np
from hard_inputs import hard_operands
from test_emulator_instructions import LANE_BYTES, issue_from_registers, registers_holding

from tilery import TileryError, catalog, emulator
from tilery.catalog.models import model
from tilery.catalog.records import OPERANDS
from tilery.emulator.buffers import DEFINED
from tilery.ir import verify

_emulate = emulator.run


class Witness:
    """Runs a kernel in the emulator and on the GPU, and remembers where they differ."""

    def __init__(self, device):
        self.device, self.launches, self.differences = device, 0, []

    def compare(self, function, arguments, programs, label):
        """`arguments` are numbers and Buffers, in order. The emulator goes first, so no faulty kernel is launched."""
        buffers = {at: each for at, each in enumerate(arguments) if isinstance(each, emulator.Buffer)}
        before = {at: each.data.copy() for at, each in buffers.items()}
        statistics = _emulate(function, arguments, programs)
        shifts = {at: (each.phase - each.first) % 256 for at, each in buffers.items()}  # keep each array's alignment
        copies = {at: self.device.upload(np.pad(before[at], (shifts[at], 1))) for at in buffers}
        pointers = {at: copies[at].data_ptr() + shifts[at] + each.first for at, each in buffers.items()}
        kernel = self.device.load(self.device.code(function), function.name)
        values = [pointers.get(at, each or 0) for at, each in enumerate(arguments)]
        kernel.launcher(programs, function.threads)(self.device.stream_handle(), *values)
        self.launches += 1
        for at, each in buffers.items():
            got = np.asarray(copies[at].cpu())[shifts[at] : -1]
            if count := np.count_nonzero((got != each.data) & (each.state == DEFINED)):
                self.differences.append(f"{label}: {count} of {each.size} bytes of {function.param_names[at]} differ")
        return statistics

    def run(self, function, arguments, programs=1, **options):
        """In place of `emulator.run`. A kernel for an older chip is run as this chip's, where that is possible."""
        if function.target.architecture == "nvidia" and (ours := self._retargeted(function)):
            given = [arguments[name] for name in function.param_names] if isinstance(arguments, dict) else arguments
            if all(isinstance(each, emulator.Buffer | int) for each in given):
                self.compare(ours, [*map(_copied, given)], programs, function.name)
        return _emulate(function, arguments, programs, **options)

    def _retargeted(self, function):
        try:
            verify(ours := replace(function, target=self.device.target))
        except TileryError:
            return None
        return ours


def _copied(argument):
    if not isinstance(argument, emulator.Buffer):
        return argument
    copy = emulator.Buffer.__new__(emulator.Buffer)
    vars(copy).update(vars(argument), data=argument.data.copy(), state=argument.state.copy(), write_back=lambda: None)
    return copy


def instructions(chip):
    """One record for each layout and arithmetic that the emulator claims to know."""
    distinct = {}
    for record in catalog.instructions(chip):
        if record.unit == "wave" and model(record, chip).bit_verified:
            distinct.setdefault((tuple(record.operands.values()), record.product, record.rounding), record)
    return list(distinct.values())


def check_instruction(witness, record):
    function, rng = issue_from_registers(record, witness.device.target), np.random.default_rng(0)
    codes = hard_operands(record, each=record.blocks)
    for first in range(0, 4 * record.blocks, record.blocks):  # the kinds of operand that are finite
        parts = {name: each[first : first + record.blocks] for name, each in codes.items()}
        held = [emulator.Buffer(registers_holding(record, OPERANDS[name], parts[name], rng), "input") for name in parts]
        d = emulator.Buffer(np.zeros((32, LANE_BYTES), np.uint8), "workspace")
        witness.compare(function, [*held, d], 1, record.name)
