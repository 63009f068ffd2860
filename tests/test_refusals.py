"""Bad input raises TileryError, says why, and leaves `out` as it was."""

import numpy as np
import pytest
from helpers import run_python

import tilery
from tilery import TileryError

A, B = np.ones((4, 6), np.float32), np.ones((6, 5), np.float32)
LARGE = {name: np.ones((300, 300), "f") for name in ("a", "b", "out")}
BYTES = {"a": A.astype(np.int8), "b": B.astype(np.int8), "out": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": B.T}, "a has 6 columns, but b has 5 rows"),
        ({"a": np.float32(1)}, "a is a scalar"),
        ({"a": np.ones((2, 4, 6), "f"), "b": np.ones((3, 6, 5), "f")}, "do not broadcast"),
        ({"a": A.astype(np.int64)}, "a has type int64"),
        ({"b": B.astype(np.complex64)}, "b has type complex64"),
        ({"a": A.astype(object)}, "a has type object"),
        ({"a": A.astype(bool)}, "a has type bool"),
        ({"a": A.astype(">f4")}, "byte order"),
        ({"a": np.ma.masked_array(A)}, "mask would be ignored"),
        ({"a": None}, "not NoneType"),
        ({"b": "text"}, "not str"),
        ({"a": [[1.0], [1.0, 2.0]]}, "a is not an array"),
        ({"a": tilery.pack}, "not function"),
        ({"bias": np.ones(4, "f")}, "bias of shape"),
        ({"bias": np.ones((2, 4, 5), "f")}, "bias of shape"),
        ({"activation": "gleu"}, "Did you mean 'gelu'"),
        ({"activation": ["relu"]}, "unknown activation"),
        ({"activation": np.tanh}, "must use tile operations"),
        ({"activation": lambda x: 1}, "must return a tile"),
        ({"activation": lambda x: x if x > 0 else 0}, "use when or where"),
        ({"precision": "fast"}, "unknown precision"),
        ({"precision": []}, "unknown precision"),
        ({"out_dtype": "f33"}, "unknown element type"),
        ({"out_dtype": []}, "unknown element type"),
        ({"out_dtype": "f16"}, "but out_dtype is float16"),
        ({"out_dtype": "i32", "out": None}, "cannot be stored as i32"),
        ({"out": np.ones((4, 5), np.float16)}, "would round"),
        ({"out": np.ones((5, 4), "f")}, "out has shape"),
        ({"out": np.broadcast_to(np.float32(1), (4, 5))}, "read-only"),
        ({"out": np.lib.stride_tricks.as_strided(np.ones(9, "f"), (4, 5), (4, 4))}, "several elements in one place"),
        ({"out": [[0.0] * 5] * 4}, "out must be"),
        ({"schedule": "fast"}, "schedule must be"),
        ({"schedule": {"row": 2}}, "Did you mean 'rows'"),
        ({"schedule": {"rows": 0}}, "positive integer"),
        ({"schedule": {"rows": 64, "columns": 64}}, "vector registers"),
        ({**LARGE, "schedule": {"columns": 45}}, "power of two"),
        ({**LARGE, "schedule": {"block_k": 10**9}}, "do not fit"),
        ({"emulate": "gfx9"}, "unknown target"),
        ({**BYTES, "activation": "gelu"}, "only relu"),
        ({**BYTES, "bias": np.ones(5, "f")}, "float out_dtype"),
        ({**BYTES, "out_dtype": "i8"}, "cannot be stored as i8"),
        ({"a": np.broadcast_to(A[0], (2**50, 6)), "out": None}, "larger than any memory"),
    ],
)
def test_matmul(change, message):
    arguments = {"a": A, "b": B, "out": np.full((4, 5), 7, np.float32), **change}
    before = np.array(arguments["out"])
    with pytest.raises(TileryError, match=message):
        tilery.matmul(**arguments)
    np.testing.assert_array_equal(arguments["out"], before)


def test_only_b_may_be_packed():
    with pytest.raises(TileryError, match="only b can be"):
        tilery.matmul(tilery.pack(A), B)


@pytest.mark.parametrize(
    ("b", "message"),
    [(B[0], "K x N matrix"), (B.astype(np.int32), "int32"), (np.broadcast_to(B[0, 0], (2**30, 2**30)), "allocated")],
)
def test_pack(b, message):
    with pytest.raises(TileryError, match=message):
        tilery.pack(b)


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", None, True, 10**6])
def test_thread_count(count):
    with pytest.raises(TileryError, match="integer from 1 to 1024"):
        tilery.set_num_threads(count)


@pytest.mark.parametrize(
    ("name", "value"), [("TILERY_NUM_THREADS", "many"), ("TILERY_TARGET", "gfx942"), ("TILERY_TARGET", "pentium")]
)
def test_environment(name, value):
    code = """
        try:
            tilery.matmul(np.ones(2), np.ones(2))
        except tilery.TileryError as error:
            print(error)
    """
    message = run_python(code, **{name: value})
    assert name in message
    assert value in message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": "gfx943"}, "Did you mean"),
        ({"target": "gfx942:wave32"}, "only RDNA"),
        ({"m": 0}, "m must be an integer"),
        ({"k": 2.5}, "k must be an integer"),
        ({"b_layout": "row"}, "unknown b_layout"),
        ({"bias": B}, "True or False"),
        ({"instruction": "vdpbf16ps"}, "these can: vfmadd231ps"),
    ],
)
def test_compile_matmul(change, message):
    with pytest.raises(TileryError, match=message):
        tilery.compile_matmul(**{"target": "haswell", "m": 8, "n": 8, "k": 8, **change})
