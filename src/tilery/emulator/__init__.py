"""Runs the very IR that is compiled for a chip, with that chip's arithmetic, and checks what it does.

Many workgroups run at once, as a cohort: an IR value is an array of (program, lane, element), and
a branch is a mask. Waves go their own way only when some must wait for others. Races are found by
clocks, so the order in which the emulator happens to run things hides none.
"""

from tilery.emulator.buffers import Buffer
from tilery.emulator.findings import Finding
from tilery.emulator.scheduler import run
from tilery.emulator.statistics import Statistics, Traffic, counting

__all__ = ["Buffer", "Finding", "Statistics", "Traffic", "counting", "run"]
