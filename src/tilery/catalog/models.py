"""Which model gives each instruction's result bit for bit, and how far that model can be trusted.

`numerics` holds the models themselves. K is cut into blocks, and each block's result is the next one's C.
"""

from typing import Literal, NamedTuple

from tilery.catalog.records import Instruction
from tilery.catalog.targets import Target
from tilery.formats import f16, f32, f64

Kind = Literal[
    "fused", "integer", "aligned", "two_pass", "cdna1", "cdna2", "cdna3", "rdna3", "rdna4", "arm", "x86", "amx"
]

CAPTURED = "matches results captured on this family of chips"
STEP_CAPTURED = "a published model, whose single step matches captured results"
PUBLISHED = "a published model, inferred by others from measurements"
SPECIFIED = "the vendor's manual"
STATED = "not bit-verified: no public model exists, so a related instruction's is used"


class Model(NamedTuple):
    kind: Kind
    block: int  # products in one step
    evidence: str
    bits: int = 0  # fraction bits that survive alignment to the largest exponent
    group: int = 0  # products that are added up before they meet the rest
    result_bits: int = 0  # fraction bits of the result, where that is fewer than its format's
    lowest: int = 0  # the lowest exponent that terms are aligned to
    saturates: Literal["", "sum", "products"] = ""

    @property
    def bit_verified(self) -> bool:
        return self.evidence != STATED

    def __str__(self) -> str:
        return f"the {self.kind.replace('_', '-')} model, in blocks of {self.block}; {self.evidence}"


def model(record: Instruction, target: Target) -> Model:
    """One record can differ between chips: an f16 mma.sync keeps 24 bits on sm_80 and 25 on sm_90."""
    depth = products(record)
    if record.a.format.is_integer:
        found = _integer(record, depth)
    elif record.a.format in (f32, f64):
        found = Model("fused", 1, SPECIFIED if target.is_cpu else PUBLISHED)
    else:
        found = {"nvidia": _nvidia, "amd": _amd}.get(target.architecture, _cpu)(record, target)
    # Nobody has published how a sparse engine, or CDNA4, groups and aligns its products.
    if record.a.format.is_float and (record.sparse or "cdna4" in target.features):
        found = found._replace(evidence=STATED)
    return found._replace(block=min(found.block, depth))


def products(record: Instruction) -> int:
    """How many products each element of D adds up."""
    return record.a.layout.shape[1] // partial_sums(record)


def partial_sums(record: Instruction) -> int:
    return record.c.layout.shape[-1] if record.along_k else 1


def _integer(record: Instruction, depth: int) -> Model:
    if record.c.format.bits == 16:
        return Model("integer", depth, SPECIFIED, saturates="products")
    if not record.setting("clamp"):
        return Model("integer", depth, SPECIFIED)
    # RDNA saturates on the way, so a sum that comes back into range does not recover.
    block = {"rdna3": 16 // record.a.format.bits, "rdna4": depth // 2}.get(record.needs[0])
    return Model("integer", block or depth, PUBLISHED if block else SPECIFIED, saturates="sum")


def _cpu(record: Instruction, target: Target) -> Model:
    if target.architecture == "arm":
        return Model("arm", 2, SPECIFIED)
    return Model("amx", 32, SPECIFIED) if record.unit == "tiles" else Model("x86", 2, SPECIFIED)


def _amd(record: Instruction, target: Target) -> Model:
    family, bits = target.features[0], record.a.format.bits
    if family in ("cdna1", "cdna2"):
        return Model("cdna1" if family == "cdna1" else "cdna2", record.a.width, PUBLISHED)
    if family.startswith("rdna"):
        evidence = STEP_CAPTURED if (record.a.format, record.c.format) == (f16, f32) else PUBLISHED
        if family == "rdna3":
            return Model("rdna3", 2, evidence, bits=24)
        return Model("rdna4", 64 // bits, evidence, bits=24, group=32 // bits)
    if bits <= 8:
        return Model("cdna3", 16, PUBLISHED, bits=24, group=8)
    return Model("cdna3", 128 // bits, CAPTURED if bits == 16 else PUBLISHED, bits=24, group=128 // bits)


def _nvidia(record: Instruction, target: Target) -> Model:
    version = max(int(each[3:].rstrip("a")) for each in target.features)
    size, is_warp = record.a.format.bytes, record.unit == "wave"

    def aligned(block: int, bits: int, evidence: str) -> Model:
        # A zero term counts as having an exponent that falls by one with each generation's extra bit.
        return Model("aligned", block, evidence, bits, lowest=(4 if record.result.format is f16 else -108) - bits)

    if record.blocks > 1:
        return aligned(4, 23, PUBLISHED if version == 75 else STATED)  # Volta's rule
    if record.scale_a and record.a.pitch == 4:
        return Model("aligned", 64, PUBLISHED, 35, group=16, lowest=-139)
    if size == 1 and version == 89:
        return aligned(16, 24, CAPTURED)._replace(bits=13, result_bits=13)
    if size == 1 and not is_warp:
        return aligned(32, 25, CAPTURED if record.c.format is f32 else PUBLISHED)._replace(bits=13, result_bits=13)
    if size == 1 and version < 120:
        is_captured = record.k == 32 and record.needs == ("sm_89",)
        return aligned(32, 25, CAPTURED if is_captured else STATED)._replace(kind="two_pass")
    evidence = CAPTURED if is_warp and 80 <= version < 120 else PUBLISHED
    return aligned(16 // size, 24, evidence) if version < 90 else aligned(32 // size, 25, evidence)
