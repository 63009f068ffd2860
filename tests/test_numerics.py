"""Every record's model on inputs whose sums are exact, and the rules that only special inputs show."""

import numpy as np
import pytest

import tilery
from tilery import catalog, numerics
from tilery.catalog.models import model
from tilery.catalog.operands import b1, ue4m3
from tilery.formats import e4m3, f32, tf32
from tilery.numerics.launch import job_for
from tilery.runtime.arrays import numpy_dtype

TARGETS = [*catalog.TARGETS.values(), *map(catalog.named_target, ("gfx1100:wave64", "gfx1200:wave64"))]


def _dtype(format):
    return np.dtype(bool) if format is b1 else numpy_dtype({tf32: f32, ue4m3: e4m3}.get(format, format))


def _kinds():
    """One record for each way in which models, shapes and operands combine, with the formats taken in turn."""
    groups = {}
    for target in TARGETS:
        for record in catalog.instructions(target):
            job = job_for(record, target)
            step = job.step._replace(a=record.a.format.bytes, b=None)
            groups.setdefault(job._replace(step=step, k=0, columns=0), []).append((record, target))
    return [members[at * 7 % len(members)] for at, members in enumerate(groups.values())]


def _small_operands(record, rng, batch=2):
    """Values that no model rounds: the sums are small integers or halves."""

    def draw(name, choices):
        shape = (batch, *numerics.operand_shape(record, name))
        if record.inputs[name].format.kind == "unsigned":
            choices = [each for each in choices if 0 <= each <= record.inputs[name].format.max]
        return rng.choice(choices, shape).astype(np.float64)

    values = {name: draw(name, [-1, 0, 1, 2]) for name in "abc"}
    values |= {name: draw(name, [0.5, 1, 2]) for name in ("scale_a", "scale_b") if record.scale_a}
    if record.sparse:
        span = record.index.span
        choices = min(span, 4)
        kept = rng.random((batch, record.m, record.k // span, choices)).argsort(-1) < choices // 2
        whole = rng.choice([1.0, 2.0], (batch, record.m, record.k))
        values["a"] = whole * kept.repeat(span // choices, -1).reshape(whole.shape)
    return values


def _exact(record, a, b, c, scale_a=None, scale_b=None):
    if record.scale_a:
        a, b = a * scale_a.repeat(record.scale_a.span, 2), b * scale_b.repeat(record.scale_b.span, 1)
    terms = a[:, :, None, :], b.transpose(0, 2, 1)[:, None]
    products = np.not_equal(*terms) if record.product == "xor" else np.multiply(*terms)
    return c + products.reshape(*c.shape, -1).sum(-1)


@pytest.mark.parametrize(("record", "target"), _kinds(), ids=lambda each: each.name)
def test_small_numbers_give_the_exact_product(record, target):
    values = _small_operands(record, np.random.default_rng(1))
    d = tilery.mma(record, target=target.name, **values)
    assert d.dtype == _dtype(record.result.format)
    # RDNA3 is a unit out at each step, which bf16 sums then round down.
    slack = 0 if model(record, target).kind != "rdna3" else 1e-4 if d.itemsize == 4 else 1
    np.testing.assert_allclose(d.astype(np.float64), _exact(record, **values), rtol=0, atol=slack)
