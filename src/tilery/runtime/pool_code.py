"""The thread pool's native side, written in the tile language.

Seat 0 is the caller's, and each worker has another. A seat holds a range of programs. Whoever has run
their own range takes from the others', so a worker that wakes late, or never, delays nothing.
"""

from enum import IntEnum

from tilery import lang as tl
from tilery.catalog import Target
from tilery.ir import Function

MOST_THREADS = 1024
SPIN_NANOSECONDS = 300_000  # long enough to bridge the Python between two calls


class Pool(IntEnum):
    """Offsets in the pool's memory. The seats follow."""

    BUSY = 0
    JOB = 64
    ARGUMENTS = 72
    SYSCALL = 128  # addresses of C functions
    SCHED_YIELD = 136
    CLOCK_GETTIME = 144
    SCHED_GETCPU = 152
    PTHREAD_GETAFFINITY_NP = 160
    PTHREAD_SETAFFINITY_NP = 168
    GOMP_PARALLEL = 176  # zero unless PyTorch's OpenMP team is there to borrow
    OMP_GET_MAX_THREADS = 184
    OMP_GET_THREAD_NUM = 192
    MEMBER = 200
    PTHREAD_SELF = 208
    PTHREAD_GETCPUCLOCKID = 216
    TEAM_CLOCK = 224  # the CPU-time clock of one of that team's threads, once it has run here
    SEATS = 256


class Seat(IntEnum):
    STATE = 0
    POOL = 8
    INDEX = 16
    SCRATCH = 24
    TIME = 32  # a timespec
    THREAD = 48
    STEERED = 56  # 1 while the worker's affinity is narrower than the one saved
    NEXT = 64
    STOP = 72
    AFFINITY = 128
    SIZE = 256


class Job(IntEnum):
    KERNEL = 0
    FIRST = 8
    STOP = 16
    THREADS = 24
    CHUNK = 32


IDLE, ASLEEP, POSTED, RUNNING = range(4)
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129  # both private to the process
_CLOCK_MONOTONIC = 1
_PAUSES = 1024  # some tens of microseconds. A yield on a busy core costs milliseconds, so not between quick calls.
_CPU_SET_BYTES = 128


def _pointer(address: tl.Tile) -> tl.Tile:
    return tl.peek(address, tl.pointer)


def _seat(pool: tl.Tile, index: tl.Index) -> tl.Tile:
    return pool + Pool.SEATS + index * int(Seat.SIZE)


def _state(seat: tl.Tile, action: str, *values: int) -> tl.Tile:
    return tl.atomic(action, seat + Seat.STATE, *values, format=tl.i32)


def _futex(pool: tl.Tile, seat: tl.Tile, operation: int, value: int) -> None:
    number = {"x86": 202, "arm": 98}[tl.target().architecture]
    tl.call(_pointer(pool + Pool.SYSCALL), number, seat + Seat.STATE, operation, value, 0)


def _spin(pool: tl.Tile, seat: tl.Tile, state: int) -> None:
    """Wait a moment for the seat to leave `state`, then let any other thread have the core."""
    rounds = tl.Variable(0)
    for _ in tl.while_(lambda: (rounds.value < _PAUSES) & (_state(seat, "load") == state)):
        tl.pause()
        rounds.value += 1
    with tl.when(rounds.value == _PAUSES):
        tl.call(_pointer(pool + Pool.SCHED_YIELD))


def _work(pool: tl.Tile, index: tl.Tile) -> None:
    job, arguments = _pointer(pool + Pool.JOB), _pointer(pool + Pool.ARGUMENTS)
    threads, chunk = tl.peek(job + Job.THREADS), tl.peek(job + Job.CHUNK)
    for turn in tl.range(tl.where(index < threads, threads, 0)):
        seat = _seat(pool, (index + turn) % threads)
        stop, first = tl.peek(seat + Seat.STOP), tl.Variable(0)

        def claim() -> tl.Tile:
            first.value = tl.atomic("add", seat + Seat.NEXT, chunk)
            return first.value < stop

        for _ in tl.while_(claim):
            scratch = _pointer(_seat(pool, index) + Seat.SCRATCH)
            tl.call(_pointer(job + Job.KERNEL), arguments, scratch, first.value, tl.minimum(first.value + chunk, stop))


def _read_clock(pool: tl.Tile, seat: tl.Tile, clock: tl.Index) -> tl.Tile:
    """Nanoseconds, or -1 if there is no such clock."""
    failed = tl.call(_pointer(pool + Pool.CLOCK_GETTIME), clock, seat + Seat.TIME) != 0
    return tl.where(failed, -1, tl.peek(seat + Seat.TIME) * 1_000_000_000 + tl.peek(seat + Seat.TIME + 8))


def _team_spins(pool: tl.Tile) -> tl.Tile:
    """Whether PyTorch's threads are on their cores now, or may be.

    If so, ours would have to fight them. If not, ours are the better choice, because a team's
    call ends only when every member has had a turn on a core, which on a busy machine takes milliseconds.
    """
    clock = tl.peek(pool + Pool.TEAM_CLOCK, tl.i32)
    first, second = (_read_clock(pool, _seat(pool, 0), clock) for _ in range(2))
    return (clock == 0) | (first < 0) | (second != first)


def _launch(arguments: tl.Tile, scratch: tl.Tile, pool: tl.Tile, job: tl.Tile) -> None:
    first, stop, threads = (tl.peek(job + field) for field in (Job.FIRST, Job.STOP, Job.THREADS))
    taken = tl.atomic("swap", pool + Pool.BUSY, 1) != 0
    with tl.when(taken):  # another caller has the workers, and so the other cores
        tl.call(_pointer(job + Job.KERNEL), arguments, scratch, first, stop)
    with tl.when(~taken):
        tl.poke(pool + Pool.JOB, job)
        tl.poke(pool + Pool.ARGUMENTS, arguments)
        tl.poke(_seat(pool, 0) + Seat.SCRATCH, scratch)
        for index in tl.range(threads):
            tl.poke(_seat(pool, index) + Seat.NEXT, first + (stop - first) * index // threads)
            tl.poke(_seat(pool, index) + Seat.STOP, first + (stop - first) * (index + 1) // threads)
        borrow = tl.Variable(False)
        with tl.when(tl.peek(pool + Pool.GOMP_PARALLEL) != 0):
            borrow.value = (tl.call(_pointer(pool + Pool.OMP_GET_MAX_THREADS)).to(tl.i64) >= threads) & _team_spins(
                pool
            )
        with tl.when(borrow.value):
            # The whole team, as PyTorch asks for it: libgomp ends threads whenever a team shrinks.
            tl.call(_pointer(pool + Pool.GOMP_PARALLEL), _pointer(pool + Pool.MEMBER), pool, 0, 0)
        with tl.when(~borrow.value):
            _run_with_workers(pool, threads)
        tl.atomic("swap", pool + Pool.BUSY, 0)


def _affinity(pool: tl.Tile, function: Pool, seat: tl.Tile, cpus: tl.Tile) -> tl.Tile:
    return tl.call(_pointer(pool + function), tl.peek(seat + Seat.THREAD), _CPU_SET_BYTES, cpus)


def _steer_away(pool: tl.Tile, seat: tl.Tile) -> None:
    """Keep a worker that is about to wake off this core.

    Linux often wakes a thread beside its waker, above all in a virtual machine, and leaves both there for
    milliseconds. The worker takes back its whole affinity as soon as it runs.
    """
    cpu = tl.call(_pointer(pool + Pool.SCHED_GETCPU)).to(tl.i64)
    saved, narrowed = seat + Seat.AFFINITY, _seat(pool, 0) + Seat.AFFINITY
    with tl.when(tl.atomic("load", seat + Seat.STEERED) == 0):
        with tl.when(_affinity(pool, Pool.PTHREAD_GETAFFINITY_NP, seat, saved) == 0):
            for at in tl.range(0, _CPU_SET_BYTES, 8):
                tl.poke(narrowed + at, tl.peek(saved + at) & ~tl.where(cpu // 64 * 8 == at, 1 << cpu % 64, 0))
            failed = _affinity(pool, Pool.PTHREAD_SETAFFINITY_NP, seat, narrowed) != 0  # if no other core is allowed
            tl.atomic("swap", seat + Seat.STEERED, (~failed).to(tl.i64))


def _run_with_workers(pool: tl.Tile, threads: tl.Tile) -> None:
    for index in tl.range(1, threads):
        with tl.when(_state(_seat(pool, index), "swap", POSTED) == ASLEEP):
            _steer_away(pool, _seat(pool, index))
            _futex(pool, _seat(pool, index), _FUTEX_WAKE, 1)
    _work(pool, tl.scalar(0))
    for index in tl.range(1, threads):
        seat = _seat(pool, index)
        # Take the job back from a worker that has not started, and wait for one that has.
        for _ in tl.while_(lambda: _state(seat, "compare_swap", POSTED, IDLE) == RUNNING):
            _spin(pool, seat, RUNNING)


def _serve(seat: tl.Tile) -> None:
    pool = _pointer(seat + Seat.POOL)

    def now() -> tl.Tile:
        return _read_clock(pool, seat, _CLOCK_MONOTONIC)

    for _ in tl.while_(lambda: True):
        deadline = now() + SPIN_NANOSECONDS
        for _ in tl.while_(lambda: (now() < deadline) & (_state(seat, "load") == IDLE)):
            _spin(pool, seat, IDLE)
        _state(seat, "compare_swap", IDLE, ASLEEP)
        for _ in tl.while_(lambda: _state(seat, "load") == ASLEEP):
            _futex(pool, seat, _FUTEX_WAIT, ASLEEP)
        with tl.when(tl.atomic("load", seat + Seat.STEERED) != 0):
            _affinity(pool, Pool.PTHREAD_SETAFFINITY_NP, seat, seat + Seat.AFFINITY)
            tl.atomic("swap", seat + Seat.STEERED, 0)
        with tl.when(_state(seat, "compare_swap", POSTED, RUNNING) == POSTED):
            _work(pool, tl.peek(seat + Seat.INDEX))
            _state(seat, "swap", IDLE)


def _member(pool: tl.Tile) -> None:
    index = tl.call(_pointer(pool + Pool.OMP_GET_THREAD_NUM)).to(tl.i64)
    with tl.when(index == 1):
        thread = tl.call(_pointer(pool + Pool.PTHREAD_SELF), result=tl.i64)
        tl.call(_pointer(pool + Pool.PTHREAD_GETCPUCLOCKID), thread, pool + Pool.TEAM_CLOCK)
    _work(pool, index)


_FUNCTIONS = {
    "launch": (_launch, ("arguments", "scratch", "pool", "job")),
    "serve": (_serve, ("seat",)),  # a worker thread's whole life
    "member": (_member, ("pool",)),  # what each thread of an OpenMP team runs
}


def trace(name: str, target: Target) -> Function:
    body, params = _FUNCTIONS[name]
    return tl.trace(body, target, dict.fromkeys(params, tl.pointer), name, is_kernel=False)  # type: ignore[arg-type]
