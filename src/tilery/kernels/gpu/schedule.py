"""What a user may say about how a GPU matmul is cut up."""

from dataclasses import dataclass, fields

from tilery.errors import TileryError

_MOST = {"stages": 8, "split_k": 64, "cluster": 2}


@dataclass(frozen=True)
class GpuSchedule:
    """Whatever is left out is chosen for the target and the problem. Waves and tiles are powers of two."""

    instruction: str | None = None
    waves_m: int | None = None  # of one workgroup
    waves_n: int | None = None
    waves_k: int | None = None
    tiles_m: int | None = None  # of one wave in one stage, each the size of the instruction
    tiles_n: int | None = None
    tiles_k: int | None = None
    stages: int | None = None  # buffers in shared memory; one more slice of K is on its way, in registers
    split_k: int | None = None  # workgroups along K, if it has that many slices; a second launch adds their sums
    cluster: int | None = None  # workgroups that share the loads of one operand, with wgmma

    def __post_init__(self) -> None:
        if not isinstance(self.instruction, str | None):
            raise TileryError(f"a schedule's instruction is a mnemonic, not {self.instruction!r}")
        for name, value in self.counts.items():
            if type(value) is not int or value < 1:
                raise TileryError(f"a schedule's {name} must be a positive integer, not {value!r}")
            if value > (most := _MOST.get(name, 1024)):
                raise TileryError(f"a schedule's {name} is at most {most}, not {value}")
            if name not in _MOST and value.bit_count() != 1:
                below = 1 << value.bit_length() - 1
                raise TileryError(f"a schedule's {name} must be a power of two: {below} or {2 * below}, not {value}")

    @property
    def counts(self) -> dict[str, int]:
        """The numbers that were given."""
        given = {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        return {name: value for name, value in given.items() if value is not None}
