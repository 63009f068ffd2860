"""The arithmetic models against results captured on real GPUs."""

import numpy as np
import pytest

import tilery
from tilery import numerics
from tilery.catalog import named_target
from tilery.numerics.launch import door_for, job_for

# The catalog has no Volta, but Turing runs Volta's instruction by Volta's rule.
CHIPS = {"a100": "sm_80", "a2": "sm_86", "ada": "sm_89", "h100": "sm_90", "h200": "sm_90", "b200": "sm_100"}


def _nvidia_cases():
    for c in ("f32", "f16"):
        yield "v100_f16", c, "sm_75", f"mma.sync.aligned.m8n8k4.row.col.{c}.f16.f16.{c}"
    for chip, target in CHIPS.items():
        k = 16 if target in ("sm_90", "sm_100") else 8
        forms = [("f16", k, "f32"), ("f16", k, "f16"), ("bf16", k, "f32"), ("tf32", 4, "f32")]
        forms += [(a, 32, c) for a in ("e4m3", "e5m2") for c in ("f32", "f16") if target not in ("sm_80", "sm_86")]
        for a, k, c in forms:
            name = f"mma.sync.aligned.m16n8k{k}.row.col.{c}.{a}.{a}.{c}"
            if (target, k, c) == ("sm_90", 32, "f32"):
                name = f"wgmma.mma_async.sync.aligned.m64n8k32.f32.{a}.{a}"
            yield f"{chip}_{a}", c, target, name


WHOLE = [
    *_nvidia_cases(),
    ("mi300x_f16_k8", "f32", "gfx942", "v_mfma_f32_32x32x8_f16"),
    ("mi300x_f16_k16", "f32", "gfx942", "v_mfma_f32_16x16x16_f16"),
    ("mi300x_bf16_k8", "f32", "gfx942", "v_mfma_f32_32x32x8_bf16"),
]
STEPS = ["gfx1100", "gfx1201"]


def _vectors(reference, file, sums):
    with np.load(reference / "numerics" / f"{file}.npz") as data:
        return data["a"], data["b"], data[f"c_{sums}"], data[f"d_{sums}"]


def _in_every_element(record, target, a, b, c):
    rows = len(a)
    d = numerics.multiply_add(
        record,
        named_target(target),
        np.broadcast_to(a[:, None, :], (rows, record.m, record.k)),
        np.broadcast_to(b[:, :, None], (rows, record.k, record.n)),
        np.broadcast_to(c[:, None, None], (rows, record.m, record.n)),
    )
    assert (d == d[:, :1, :1]).all()
    return d[:, 0, 0]


@pytest.mark.parametrize(("file", "sums", "target", "name"), WHOLE)
def test_an_instruction_gives_the_captured_bits(reference, file, sums, target, name):
    a, b, c, d = _vectors(reference, file, sums)
    np.testing.assert_array_equal(_in_every_element(tilery.instruction(name, target), target, a, b, c), d)


@pytest.mark.parametrize("target", STEPS)
def test_one_step_of_wmma_gives_the_bits_of_the_captured_dot_product(reference, target):
    a, b, c, d = _vectors(reference, f"{target}_f16", "f32")
    job = job_for(tilery.instruction("v_wmma_f32_16x16x16_f16", target), named_target(target))
    job = job._replace(k=2, columns=1, step=job.step._replace(model=job.step.model._replace(block=2)))
    found = np.empty_like(d)
    door_for(job, len(a), 1, 1)(*map(np.ascontiguousarray, (a, b, c)), found, 0, 0, 0)
    np.testing.assert_array_equal(found, d)


def test_no_captured_result_is_left_out(reference):
    covered = {(file, sums) for file, sums, *_ in WHOLE} | {(f"{each}_f16", "f32") for each in STEPS}
    files = (reference / "numerics").glob("*.npz")
    assert covered == {(path.stem, key[2:]) for path in files for key in np.load(path).files if key[:2] == "d_"}
    assert sum(len(_vectors(reference, *each)[0]) for each in covered) == 42_130


def test_the_vectors_tell_one_generation_from_the_next(reference):
    a, b, c, d = _vectors(reference, "h100_f16", "f32")
    record = tilery.instruction("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", "sm_80")
    assert (_in_every_element(record, "sm_80", a, b, c) != d).mean() > 0.1
