"""What only a real NVIDIA GPU can show. `make check-nvidia` runs these."""

import copy

import numpy as np
import pytest
from helpers import FORMATS, example
from witness import check_instruction, instructions

import tilery

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif("not config.getoption('--on-gpu')", reason="needs an NVIDIA GPU, and --on-gpu")
ACTIVATIONS = {None: lambda x: x, "relu": torch.relu, "gelu": torch.nn.functional.gelu}
SHARES = 8


def noise(*shape, dtype=torch.bfloat16):
    if dtype.is_floating_point:
        return torch.randn(shape, device="cuda").to(dtype)
    return torch.randint(-128, 128, shape, device="cuda").to(dtype)


def assert_right(got, a, b, bias=None, activation=None):
    a, b, bias = a.double(), b.double(), 0 if bias is None else bias.double()
    expected, allowed = ACTIVATIONS[activation](a @ b + bias), 0
    if got.is_floating_point():
        allowed = 2.0**-19 * (a.abs() @ b.abs() + abs(bias)) + torch.finfo(got.dtype).eps * expected.abs() + 1e-7
    wrong = ~((got.double() - expected).abs() <= allowed)
    assert got.shape == expected.shape
    assert not wrong.any(), f"{wrong.sum()} of {wrong.numel()} are wrong, first at {wrong.nonzero()[0]}"


@pytest.mark.parametrize("share", range(SHARES))
def test_each_instruction_gives_the_emulators_bits(witness, share):
    for record in instructions(witness.device.target)[share::SHARES]:
        check_instruction(witness, record)
    assert witness.launches


@pytest.mark.parametrize("seed", range(96))
def test_random_dense_products(seed):
    rng = np.random.default_rng(seed)
    dtype = (torch.bfloat16, torch.float16, torch.bfloat16, torch.int8, torch.float32, torch.float64)[seed % 6]
    multiple = int(rng.choice([1, 16, 16, 128]))
    m, n, k = (-(-int(2 ** rng.uniform(0, 12.5)) // multiple) * multiple for _ in range(3))
    batch = (3,) * (seed % 5 == 0)
    a = noise(*batch, k, m, dtype=dtype).mT if rng.random() < 0.25 else noise(*batch, m, k, dtype=dtype)
    b = noise(n, k, dtype=dtype).T if rng.random() < 0.5 else noise(k, n, dtype=dtype)
    bias = noise(n, dtype=dtype) if dtype.is_floating_point and rng.random() < 0.5 else None
    activation = None if bias is None else (None, "relu", "gelu")[rng.integers(3)]
    assert_right(tilery.matmul(a, b, bias=bias, activation=activation), a, b, bias, activation)


@pytest.mark.parametrize(("at", "format"), list(enumerate(FORMATS)))
def test_quantized_weights(at, format):
    weights = tilery.quantize(torch.randn(1024 + 256 * at, (1000, 2048, 4104)[at % 3]), format)
    values, dtype = torch.as_tensor(weights.dequantize()).cuda(), (torch.bfloat16, torch.float16)[at % 2]
    for rows in (1, 7, 16, 29, 300):
        a = noise(rows, len(values), dtype=dtype)
        assert_right(tilery.matmul(a, weights), a, values)


@pytest.mark.parametrize("rows", [3, 2500])
def test_graphs_and_side_streams_repeat_the_same_bits(rows):
    a, b, weights = noise(rows, 2048), noise(2048, 3000), tilery.quantize(torch.randn(3000, 2048), "mxfp4")

    def both():
        return tilery.matmul(tilery.matmul(a, b), weights)

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = both()
    for _ in range(20):
        a.normal_()
        graph.replay()
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            aside = both()
        torch.cuda.synchronize()
        assert torch.equal(aside, replayed)
    assert_right(replayed, tilery.matmul(a, b), torch.as_tensor(weights.dequantize()).cuda())


def test_another_librarys_arrays():
    cupy = pytest.importorskip("cupy")
    a, b = noise(200, 304, dtype=torch.float16), noise(304, 96, dtype=torch.float16)
    assert_right(tilery.matmul(cupy.from_dlpack(a), cupy.from_dlpack(b)), a, b)


@pytest.mark.parametrize("format", [None, "int4"])
def test_an_accelerated_model_runs_compiles_and_is_captured(format):
    layers = torch.nn.Linear(512, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256)
    plain, x = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16), noise(2, 5, 512)
    model = tilery.torch.accelerate(copy.deepcopy(plain), format, quiet=True)
    plain.float().load_state_dict(model.state_dict())
    with torch.no_grad():
        got = model(x)
        torch.testing.assert_close(got.float(), plain(x.float()), atol=0.01, rtol=0.02)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = model(x)
        graph.replay()
        assert torch.equal(replayed, got)
        assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), got)


def test_the_examples_kernels():
    mlp, attention = example("gated_mlp"), example("attention")
    for module, kernel, shapes in (
        (mlp, mlp.gated_mlp, [(70, 200), (150, 200), (150, 200)]),
        (attention, attention.attention, [(1, 2, 200, 64)] * 3),
    ):
        tensors = [noise(*each, dtype=torch.float16) / 4 for each in shapes]
        expected = module.reference(*(each.cpu().numpy() for each in tensors))
        np.testing.assert_allclose(kernel(*tensors).cpu(), expected, atol=5e-3, rtol=5e-3)
