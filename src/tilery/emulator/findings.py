"""What the emulator raises when a kernel does something wrong."""

from typing import Literal, NamedTuple

from tilery.errors import TileryError, quoted
from tilery.ir import Function
from tilery.ir.nodes import Line

Kind = Literal["out of bounds", "misaligned", "uninitialised", "race", "divergence", "deadlock", "disagreement"]


class Thread(NamedTuple):
    workgroup: int
    wave: int
    lane: int

    def __str__(self) -> str:
        return f"workgroup {self.workgroup}, wave {self.wave}, lane {self.lane}"


class Engine(Thread):
    """What works in the background: a wave's wgmmas, or with a wave of -1, a workgroup's tensor loads."""

    def __str__(self) -> str:
        return f"workgroup {self.workgroup}, " + ("TMA" if self.wave < 0 else f"wave {self.wave}'s wgmma")


class Finding(TileryError):
    """A fault in a kernel. The run stops at the first."""

    kind: Kind
    line: Line | None
    thread: Thread | None
    address: str | None  # an argument's name or "scratch", and bytes from its first element, as in "a+128"


def finding(
    function: Function, kind: Kind, line: Line | None, thread: Thread | None, what: str, address: str | None = None
) -> Finding:
    heading = f"{kind} in {function.name} on {function.target.name}"
    error = Finding(f"{heading}: {thread} {what}{quoted(line)}" if thread else f"{heading}: {what}{quoted(line)}")
    error.kind, error.line, error.thread, error.address = kind, line, thread, address
    return error


def with_cause(error: Finding, cause: str) -> Finding:
    """The finding, followed by what the other party did."""
    error.args = (f"{error}\n{cause}",)
    return error
