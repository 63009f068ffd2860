"""python tests/nvidia_hardware.py: hold the emulator to the NVIDIA GPU of this machine, bit for bit.

Each matrix instruction runs on hard operands. Then NVIDIA's tests run, and every kernel that they
emulate with no finding is also launched on the GPU, on the same bytes. Run it under compute-sanitizer
to have that check the same launches.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hard_inputs import hard_operands
from test_emulator_instructions import LANE_BYTES, issue_from_registers, registers_holding

from tilery import TileryError, catalog, emulator
from tilery.catalog.models import model
from tilery.catalog.records import OPERANDS
from tilery.emulator.buffers import DEFINED
from tilery.ir import verify
from tilery.runtime.device import device_of

TESTS = "test_nvidia_operations.py", "test_nvidia_hopper.py", "test_nvidia.py"
# The bits of a NaN that plain arithmetic makes are the host's in the emulator, and not the chip's.
LEFT_OUT = "not (ptxas or every_code or end_codes or neighbours or faulty or protocol)"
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
        kernel.launch(programs, function.threads, self.device.stream().cuda_stream, values)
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
                self.compare(ours, [*map(_copied, given)], programs, self.test)
        return _emulate(function, arguments, programs, **options)

    def _retargeted(self, function):
        try:
            verify(ours := replace(function, target=self.device.target))
        except TileryError:
            return None
        return ours

    def pytest_runtest_setup(self, item):
        self.test = item.name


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


def main():
    if not torch.cuda.is_available() or torch.version.hip:
        sys.exit("This needs an NVIDIA GPU, and PyTorch's CUDA build.")
    start, witness = time.perf_counter(), Witness(device_of(torch.empty(0, device="cuda")))
    print(witness.device.description)
    for record in (records := instructions(witness.device.target)):
        check_instruction(witness, record)
    print(f"{len(records)} instructions, {len(witness.differences)} differences")
    emulator.run = witness.run
    failed = pytest.main(["-q", "-k", LEFT_OUT, *(str(Path(__file__).with_name(each)) for each in TESTS)], [witness])
    print(*witness.differences, sep="\n")
    print(f"{witness.launches} launches, {len(witness.differences)} differences, {time.perf_counter() - start:.0f} s")
    sys.exit(bool(failed or witness.differences))


if __name__ == "__main__":
    main()
