"""Operands from PyTorch, and from any other library through DLPack."""

import numpy as np
import pytest
import torch
from helpers import assert_product, random

import tilery
from tilery import TileryError


class Foreign:
    """An array of some other library."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class OldForeign:
    def __init__(self, array):
        self.__dlpack__ = lambda: array.__dlpack__()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int8])
def test_tensors_in_tensors_out(dtype):
    a, weight, bias = (torch.randint(-3, 4, shape).to(dtype) for shape in ((2, 5, 21), (30, 20), (30,)))
    expected = a[..., 1:].double() @ weight.double().T + bias.double()
    for b in (weight.T, tilery.pack(weight.T)):
        result = tilery.matmul(a[..., 1:], b, bias=bias)
        assert result.dtype == (dtype if dtype.is_floating_point else torch.int32)
        assert torch.equal(result.double(), expected)


def test_out_tensor_overlapping_and_known_to_autograd():
    a = torch.ones(40, 40)
    assert tilery.matmul(a, a, out=a) is a
    assert (a == 40).all()
    saved, x = torch.ones(40, 40), torch.ones(40, 40, requires_grad=True)
    loss = (x * saved).sum()
    tilery.matmul(a, a, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_are_never_dropped_silently():
    weight = torch.nn.Linear(8, 8).weight
    with pytest.raises(TileryError, match="requires gradients"):
        tilery.matmul(torch.ones(2, 8), weight)
    with torch.no_grad():
        torch.testing.assert_close(tilery.matmul(torch.eye(8), weight), weight)
    with torch.inference_mode():
        torch.testing.assert_close(tilery.matmul(torch.eye(8), tilery.pack(weight), out=torch.empty(8, 8)), weight)


def test_a_lazily_negated_tensor():
    a = torch.complex(torch.ones(3, 3), torch.ones(3, 3)).conj().imag
    assert (tilery.matmul(a, torch.ones(3, 3)) == -3).all()


def _shrunk(size):
    tensor = torch.ones(4, 4)
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(4, 4, device="meta"), "is on meta"),
        (lambda: torch.ones(4, 4).to_sparse(), "not a plain dense tensor"),
        (lambda: torch.ones(4, 4).to_mkldnn(), "not a plain dense tensor"),
        (lambda: torch.ones(4, 4, dtype=torch.complex64), "complex64"),
        (lambda: _shrunk(0), "freed or resized"),
        (lambda: _shrunk(60), "freed or resized"),
    ],
)
def test_tensors_without_plain_memory_are_refused(make, message):
    with pytest.raises(TileryError, match=message):
        tilery.matmul(make(), torch.ones(4, 4))


def test_vmap_is_refused():
    with pytest.raises(TileryError, match="not a plain dense tensor"):
        torch.vmap(lambda a: tilery.matmul(a, a))(torch.ones(2, 4, 4))


@pytest.mark.parametrize("wrapper", [Foreign, OldForeign])
def test_dlpack(wrapper):
    a, b = random((7, 31))[:, 1:], torch.randn(20, 30).bfloat16().T
    result = tilery.matmul(wrapper(a), wrapper(b))
    assert isinstance(result, np.ndarray)
    assert_product(result, a, b.float().numpy())


def test_lists_and_array_subclasses():
    assert tilery.matmul([[1.0, 2.0]], np.ones((2, 1)).view(np.recarray), bias=0.5).tolist() == [[3.5]]
