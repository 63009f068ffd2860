"""Running another CPU's kernels through the public API.

    with simulated("neoverse-v2"):
        tilery.matmul(a, tilery.pack(b))

Each launch is one run of a simulator: qemu-user for Arm, and Bochs for x86, where qemu lacks AVX-512 and faults on
the elements that an AVX2 load masks off.

Nothing here knows what a kernel's parameters mean. Each pointer gets a window of the guest's address space, which
starts with a copy of this process's memory near it. A fault where this process has memory widens the copy, and the
run starts again; any other fault fails the test, so guard pages work. At the end, the bytes that changed are copied
back.

TILERY_BOCHS names the Bochs to use instead of the one on PATH. BF16, AVX-VNNI and AMX need version 3.
Versions 2.7 and 3.0 misread a one-byte displacement in an EVEX vpinsrb or vpinsrw, and 2.7 gets kshiftrw wrong, so
rule those out before blaming a kernel.
"""

import ctypes
import io
import mmap
import os
import platform
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from tilery import codegen
from tilery.catalog import named_target
from tilery.catalog.targets import CPU_SCRATCH
from tilery.formats import pointer
from tilery.runtime import host, jit, threads

MACHINES = {"x86": "x86_64", "arm": "aarch64"}
# The oldest model that has each target's features, so that a newer instruction faults.
QEMU_MODELS = {
    "cortex-a72": "cortex-a72",
    "neoverse-n1": "neoverse-n1",
    "neoverse-v2": "max,sve=off",
}
BOCHS_MODELS = {
    "haswell": "corei7_haswell_4770",
    "znver3": "corei7_haswell_4770",
    "alderlake": "arrow_lake",
    "skylake-avx512": "corei7_skylake_x",
    "icelake-server": "corei7_icelake_u",
    "znver5": "sapphire_rapids",
    "sapphirerapids": "sapphire_rapids",
}

# The guest's address space.
CODE, ARGUMENTS, SCRATCH, STACK, WINDOWS = 0x5000_0000, 0x5800_0000, 0x6000_0000, 0x6800_0000, 1 << 44
STACK_BYTES = 1 << 18
WINDOW = 1 << 38  # a pointer lies in the middle of its own
CHUNK = 1 << 18  # how much memory is copied at a time
PATIENCE = 600  # seconds


class Fault(AssertionError):
    """The simulated CPU refused an instruction, or an access to `address`."""

    def __init__(self, message, address=None):
        super().__init__(message)
        self.address = address


class Segment(NamedTuple):
    address: int
    data: bytes


@contextmanager
def simulated(name):
    """Plan for the named CPU and run its code: natively if this CPU can. Skips the test if nothing here can."""
    target = named_target(name)
    if reason := why_not(name):
        pytest.skip(reason)
    with host.standing_in_for(target):
        if host.can_run(target):
            yield target
        else:
            with _replaced(jit.compiled, _compiled), _replaced(threads.launcher, _launcher):
                yield target


@cache
def why_not(name):
    """What is missing for the named CPU's code to run here, if anything."""
    target = named_target(name)
    if host.can_run(target):
        return None
    machine = MACHINES[target.architecture]
    if not (_binutil(machine, "as") and _binutil(machine, "ld")):
        return f"{name} needs binutils for {machine}"
    return _simulator(target).why_not()


@contextmanager
def _replaced(old, new):
    """Modules import functions by name, so each has its own reference, as does one first imported meanwhile."""

    def swap(old, new):
        for name, module in list(sys.modules.items()):
            if name.startswith("tilery."):
                vars(module).update({key: new for key, value in vars(module).items() if value is old})

    swap(old, new)
    try:
        yield
    finally:
        swap(new, old)


_native_compiled, _native_launcher = jit.compiled, threads.launcher
_kernels = {}


def _compiled(name, trace, *arguments):
    key = trace, arguments
    if key not in _kernels:
        function = trace(*arguments)
        _kernels[key] = _native_compiled(name, trace, *arguments) if host.can_run(function.target) else Kernel(function)
    return _kernels[key]


def _launcher(kernel, programs, threads, work, pointers, numbers):
    if not isinstance(kernel, Kernel):
        return _native_launcher(kernel, programs, threads, work, pointers, numbers)

    def launch(*operands):
        addresses = [each.ctypes.data if type(each) is np.ndarray else each for each in operands]
        kernel.run([*(addresses[at] for at in pointers), *numbers], programs)

    return launch


class Kernel:
    """A traced kernel, linked for its target's simulator."""

    def __init__(self, function):
        target = function.target
        self.name, self.simulator = f"{function.name} on {target.name}", _simulator(target)
        self.pointers = [at for at, param in enumerate(function.body.params) if param.type.format is pointer]
        code = _object(codegen.to_llvm(function), target)
        linked = _build(MACHINES[target.architecture], "ld", code, "-N", f"-Ttext={CODE:#x}", "-e", function.name)
        program = ELFFile(io.BytesIO(linked))
        self.entry = program["e_entry"]
        self.code = [Segment(each["p_vaddr"], each.data()) for each in program.iter_segments("PT_LOAD")]

    def run(self, arguments, programs):
        slots = [int(each) % 2**64 for each in arguments]
        shifts = {}  # for each window, what to add to its addresses to get this process's
        for at in self.pointers:
            if slots[at]:
                moved = WINDOWS + at * WINDOW + WINDOW // 2 + slots[at] % CHUNK
                shifts[moved // WINDOW], slots[at] = slots[at] - moved, moved
        fixed = [
            *self.code,
            Segment(ARGUMENTS, _words(*slots)),
            # NaN in every float format, so that a result shows if it depends on what an earlier kernel left.
            Segment(SCRATCH, b"\xff" * CPU_SCRATCH),
            Segment(STACK, b"\xff" * STACK_BYTES),
        ]
        chunks = {slots[at] // CHUNK + step for at in self.pointers if slots[at] for step in (0, 1)}
        reach = 8
        while True:
            copies = _copies(chunks, shifts)
            try:
                results = self.simulator.run(copies, fixed, (self.entry, ARGUMENTS, SCRATCH, 0, programs))
                break
            except Fault as fault:
                address = fault.address or 0
                if address // WINDOW not in shifts or address // CHUNK in chunks:
                    raise Fault(f"{self.name}: {fault}{self._explain(address, slots)}") from None
                chunks.update(range(address // CHUNK - reach // 4, address // CHUNK + reach))
                reach = min(2 * reach, 128)
        for (address, before), after in zip(copies, results, strict=True):
            if before != after:
                _copy_back(address + shifts[address // WINDOW], before, after)

    def _explain(self, address, slots):
        near = (at for at in self.pointers if slots[at] and slots[at] // WINDOW == address // WINDOW)
        return "".join(f", {address - slots[at]} bytes from parameter {at}" for at in near)


def _object(llvm, target):
    if "dpbf16ps" not in llvm:
        return codegen.to_object(llvm, target)
    # Bochs 3.0 multiplies this instruction's one-byte displacement by 4 and not by 64, so give it the long encoding.
    assembly = re.sub(r"\bvdpbf16ps\s.*\(", r"{disp32} \g<0>", codegen.to_assembly(llvm, target))
    return _build("x86_64", "as", assembly.encode())


def _copies(chunks, shifts):
    """Whatever this process may read of those chunks of the windows."""
    maps = re.findall(r"^(\w+)-(\w+) r", Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE)
    readable = [(int(low, 16), int(high, 16)) for low, high in maps]
    copies = []
    # Through the file, a page that has gone since it was listed is an error and not a crash.
    with Path("/proc/self/mem").open("rb", buffering=0) as memory:
        for chunk in sorted(chunks):
            shift = shifts.get(chunk * CHUNK // WINDOW, 0)
            start = chunk * CHUNK + shift
            for low, high in readable:
                if low < start + CHUNK and start < high:
                    low, high = max(low, start), min(high, start + CHUNK)
                    try:
                        copies.append(Segment(low - shift, os.pread(memory.fileno(), high - low, low)))
                    except OSError:
                        continue
    return copies


def _copy_back(address, before, after):
    """Only the bytes that changed: the rest of these pages may belong to the interpreter, which has moved on."""
    before, after = np.frombuffer(before, np.uint8), np.frombuffer(after, np.uint8)
    changed = np.flatnonzero(before != after)
    np.frombuffer((ctypes.c_uint8 * len(after)).from_address(address), np.uint8)[changed] = after[changed]


def _simulator(target):
    kind, models = (Qemu, QEMU_MODELS) if target.architecture == "arm" else (Bochs, BOCHS_MODELS)
    return kind(models.get(target.name, target.name))


class Qemu(NamedTuple):
    """A Linux program that maps the segments from a file, and calls the kernel."""

    model: str

    def why_not(self):
        if not shutil.which("qemu-aarch64"):
            return "qemu-aarch64 is not installed"
        if self.model.split(",")[0] not in _said("qemu-aarch64", "-cpu", "help").split():
            return f"this qemu-aarch64 has no model {self.model}"
        return None

    def run(self, copies, fixed, call):
        segments = copies + fixed
        offsets = _offsets(segments, 8 * (6 + 3 * len(segments)))
        table = (
            word for each, at in zip(segments, offsets, strict=False) for word in (each.address, len(each.data), at)
        )
        with tempfile.TemporaryDirectory() as folder, Path(folder, "image").open("w+b") as image:
            _write(image, _words(*call, *table, 0), segments, offsets)
            program = Path(folder, "program")
            program.write_bytes(_start_code("aarch64", "simulators_qemu.s"))
            program.chmod(0o700)
            # The trace is where qemu tells a fault's address.
            done = _execute(["qemu-aarch64", "-strace", "-cpu", self.model, program], folder, stdin=image)
            if fault := re.search(r"--- (SIG\w+) .*si_addr=(\w+)", done.stdout):
                address = 0 if fault[2] == "NULL" else int(fault[2], 16)
                raise Fault(f"{fault[1]} at {address:#x}", address)
            if done.returncode:
                raise RuntimeError(f"qemu failed:\n{done.stdout[-2000:]}")
            return _read(image, copies, offsets)


class Bochs(NamedTuple):
    """A bare machine. One file is both its memory at the start, and the disk that it writes changed pages to."""

    model: str

    BASE = 16 << 20  # where the file is loaded; this and the header's layout are repeated in simulators_bochs.s
    PAGE = 4096
    FINISHED = 256  # in place of an exception's number

    @property
    def program(self):
        return os.environ.get("TILERY_BOCHS") or "bochs"

    def why_not(self):
        if not shutil.which(self.program):
            return f"{self.program} is not installed"
        if self.model not in _said(self.program, "--help", "cpu").split():
            return f"this Bochs has no model {self.model}; TILERY_BOCHS can name a newer one"
        return None

    def run(self, copies, fixed, call):
        segments = copies + fixed
        offsets = _offsets(segments, self.PAGE)
        tables_at = self.BASE + offsets[-1]
        tables = self._page_tables(segments, offsets, tables_at)
        end = tables_at + len(tables)
        header = _words(*call, STACK + STACK_BYTES, self.BASE + offsets[len(copies)], tables_at, end, 2**64 - 1, 0)
        cylinder = 16 * 63 * 512
        cylinders = -(-(end - self.BASE) // cylinder)
        with tempfile.TemporaryDirectory() as folder, Path(folder, "image").open("w+b") as image:
            image.truncate(cylinders * cylinder)
            _write(image, header, [*segments, Segment(0, tables)], offsets)
            rom = _start_code("x86_64", "simulators_bochs.s", "-Ttext=0xf0000", "--oformat=binary")
            Path(folder, "rom").write_bytes(rom)
            Path(folder, "vga").write_bytes(b"\x55\xaa\x01".ljust(512, b"\0"))
            Path(folder, "continue").write_text("continue\nquit\n")
            Path(folder, "bochsrc").write_text(
                f"""
                cpu: model={self.model}, reset_on_triple_fault=0
                megs: {(end >> 24) + 2 << 4}
                romimage: file=rom
                vgaromimage: file=vga
                optramimage1: file=image, address={self.BASE:#x}
                ata0-master: type=disk, path=image, mode=flat, cylinders={cylinders}, heads=16, spt=63
                display_library: term
                sound: driver=dummy
                speaker: enabled=0
                panic: action=fatal
                """
            )
            # A build with the debugger waits at its prompt.
            script = ["-rc", "continue"] if "-rc " in _said(self.program, "--help") else []
            done = _execute([self.program, "-q", "-f", "bochsrc", *script], folder)
            outcome, address = struct.unpack("2Q", os.pread(image.fileno(), 16, len(header) - 16))
            if outcome == 14:
                raise Fault(f"page fault at {address:#x}", address)
            if outcome < 32:
                raise Fault("invalid opcode" if outcome == 6 else f"exception {outcome}")
            if outcome != self.FINISHED:
                raise RuntimeError(f"Bochs failed:\n{done.stdout[-2000:]}")
            return _read(image, copies, offsets)

    def _page_tables(self, segments, offsets, tables_at):
        tables = [[0] * 512]

        def enter(address, entry, last_shift):
            table = tables[0]
            for shift in range(39, last_shift, -9):
                index = address >> shift & 511
                if not table[index]:
                    table[index] = tables_at + len(tables) * self.PAGE | 3  # present and writable
                    tables.append([0] * 512)
                table = tables[(table[index] - tables_at) // self.PAGE]
            table[address >> last_shift & 511] = entry | 3

        for address in range(0, 1 << 30, 1 << 21):  # the boot code's view of physical memory, in large pages
            enter(address, address | 0x80, 21)
        for (address, data), offset in zip(segments, offsets, strict=False):
            for at in range(0, len(data), self.PAGE):
                enter(address + at, self.BASE + offset + at, 12)
        return b"".join(_words(*table) for table in tables)


def _words(*values):
    return struct.pack(f"{len(values)}Q", *values)


def _offsets(segments, header_bytes):
    """Where each segment starts in the file, and then where the last one ends."""
    offsets = [0]
    for size in (header_bytes, *(len(each.data) for each in segments)):
        offsets.append(offsets[-1] + size + -size % mmap.PAGESIZE)
    return offsets[1:]


def _write(image, header, segments, offsets):
    image.write(header)
    for each, at in zip(segments, offsets, strict=False):
        image.seek(at)
        image.write(each.data)
    image.flush()


def _read(image, segments, offsets):
    return [os.pread(image.fileno(), len(each.data), at) for each, at in zip(segments, offsets, strict=False)]


def _binutil(machine, name):
    return shutil.which(f"{machine}-linux-gnu-{name}") or (
        shutil.which(name) if platform.machine() == machine else None
    )


def _build(machine, tool, source, *options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in").write_bytes(source)
        done = _execute([_binutil(machine, tool), *options, "in", "-o", "out"], folder)
        assert done.returncode == 0, done.stdout  # an undefined symbol, for one
        return Path(folder, "out").read_bytes()


@cache
def _start_code(machine, source, *options):
    return _build(machine, "ld", _build(machine, "as", Path(__file__).with_name(source).read_bytes()), *options)


@cache
def _said(*command):
    return _execute(command, None).stdout


def _execute(command, folder, stdin=subprocess.DEVNULL):
    return subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"TERM": "vt100"},
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=PATIENCE,
        check=False,
    )
