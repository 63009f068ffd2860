"""`tilery.load`, on files that the gguf and safetensors packages write."""

import json
import os
import pickle
import struct
import subprocess
import sys
from random import Random

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_product, random, seeds
from safetensors.torch import save_file

import tilery
from tilery import TileryError

Kind = gguf.GGMLQuantizationType
E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def noise(*shape, low=0, high=256):
    return np.random.default_rng(shape).integers(low, high, shape, np.uint8)


def write_gguf(path, data, kind=None):
    writer = gguf.GGUFWriter(path, "test")
    writer.add_array("words", ["a", "b"])
    writer.add_tensor("blk.0.ffn_up.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_safetensors(path, **arrays):
    def tensor(array):
        array = np.array(array, order="C")
        raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
        return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)

    save_file({name: tensor(array) for name, array in arrays.items()}, path)
    return path


def assert_holds(operand, values):
    """`values` is (..., N, K), as checkpoints store it."""
    np.testing.assert_array_equal(operand.dequantize(), values.mT)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(operand)).dequantize(), values.mT)
    a = random((2, values.shape[-1]))
    assert_product(tilery.matmul(a, operand, out_dtype="f32"), a, values.mT)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_K", "Q6_K", "MXFP4"])
@pytest.mark.parametrize("lead", [(70,), (3, 20)])
def test_gguf_against_its_own_decoder(tmp_path, kind, lead):
    kind = Kind[kind]
    if kind.name in ("F32", "F16", "BF16"):
        data = gguf.quantize(random((*lead, 768)), kind)
    else:
        elements, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = noise(*lead, 768 // elements, size)
        if kind is Kind.MXFP4:
            blocks[..., 0] = 120 + blocks[..., 0] % 16
        for high_byte in {"Q8_0": [1], "Q4_0": [1], "Q4_K": [1, 3], "Q6_K": [209]}.get(kind.name, []):
            blocks[..., high_byte] &= 0xBF  # keeps each f16 finite
        data = blocks.reshape(*lead, -1)
    operand = tilery.load(write_gguf(tmp_path / "m.gguf", data, kind), "blk.0.ffn_up.weight")
    assert_holds(operand, gguf.dequantize(data, kind))


def test_nibble_order(tmp_path):
    data = np.zeros((1, 16), np.uint8)
    data[0, 0] = 0x21
    one = write_safetensors(tmp_path / "m.safetensors", **{"w.blocks": data[None], "w.scales": np.uint8([[127]])})
    other = write_gguf(tmp_path / "m.gguf", np.insert(data, 0, 127, 1), Kind.MXFP4)
    for operand, second in ((tilery.load(one, "w"), 1), (tilery.load(other, "blk.0.ffn_up"), 16)):
        assert operand.dequantize()[[0, second], 0].tolist() == [0.5, 1]


def elements_of(data):
    return E2M1[np.stack([data & 15, data >> 4], -1)].reshape(*data.shape[:-1], -1)


@pytest.mark.parametrize("joint", "._")
def test_gpt_oss_experts_in_two_shards(tmp_path, joint):
    blocks, scales = noise(2, 30, 3, 16), noise(2, 30, 3, low=120, high=130)
    first = write_safetensors(
        tmp_path / "1.safetensors", **{f"w{joint}blocks": blocks, f"w{joint}bias": random((2, 30))}
    )
    write_safetensors(tmp_path / "2.safetensors", **{f"w{joint}scales": scales})
    values = elements_of(blocks) * np.exp2(scales - 127.0, dtype=np.float32)[..., None]
    assert_holds(tilery.load(tmp_path, "w"), values.reshape(2, 30, 96))
    with pytest.raises(TileryError, match="another shard"):
        tilery.load(first, "w")
    with pytest.raises(TileryError, match="load its stem, 'w'"):
        tilery.load(tmp_path, f"w{joint}blocks")


@pytest.mark.parametrize(
    ("data_name", "outer_name", "apply"),
    [("weight", "weight_scale_2", np.multiply), ("weight_packed", "weight_global_scale", np.divide)],
)
def test_both_nvfp4_conventions(tmp_path, data_name, outer_name, apply):
    def load(data, scales, outer):
        parts = {f"x.{data_name}": data, "x.weight_scale": scales, f"x.{outer_name}": outer, "x.input_scale": outer}
        return tilery.load(write_safetensors(tmp_path / "m.safetensors", **parts), "x.weight")

    data, scales = noise(20, 24), noise(20, 3, high=127).view(ml_dtypes.float8_e4m3fn)
    values = elements_of(data) * np.repeat(scales.astype(np.float32), 16, -1)
    assert_holds(load(data, scales, np.float32(0.3)), apply(values, np.float32(0.3)))
    twos = load(np.full((1, 8), 0x44, np.uint8), np.ones((1, 1), scales.dtype), np.float32([4]))
    assert (twos.dequantize() == (8 if apply is np.multiply else 0.5)).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8"])
def test_dense_safetensors(tmp_path, dtype):
    w = (random((30, 50)) * 9).astype(dtype)
    path = write_safetensors(tmp_path / "model.bin", **{"layer.weight": w, "layer.bias": random((30,))})
    assert_holds(tilery.load(str(path), "layer"), w.astype(np.float32))


@pytest.mark.parametrize(
    ("suffix", "shape", "spans"),
    [
        ("_scale", (), (200, 300)),
        ("_scale", (200, 1), (1, 300)),
        ("_scale", (200,), (1, 300)),
        ("_scale_inv", (2, 3), (128, 128)),
    ],
)
def test_scaled_fp8(tmp_path, suffix, shape, spans):
    w, scale = random((200, 300), ml_dtypes.float8_e4m3fn), np.abs(random(shape))
    spread = np.kron(np.reshape(scale, (*shape, 1, 1)[:2]), np.ones(spans, np.float32))[:200, :300]
    path = write_safetensors(tmp_path / "m.safetensors", **{"w": w, f"w{suffix}": scale})
    assert_holds(tilery.load(path, "w"), w.astype(np.float32) * spread)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"v.weight": np.ones((2, 2), "f")}, "no tensor 'w.weight'. Did you mean 'v.weight'"),
        ({"w.weight": np.ones(4, "f")}, "two axes"),
        ({"w.weight": np.ones((2**40, 0, 4), "float8_e4m3fn")}, "a weight has elements"),
        ({"w.weight": np.ones((2, 2), "i4")}, "has type I32"),
        ({"w.weight": np.ones((2, 2), "i1"), "w.weight_scale": np.ones(2, "f")}, "has type I8"),
        ({"w.weight": noise(2, 2), "w.weight.absmax": np.ones(2, "f")}, "does not read"),
        ({"w.weight.blocks": noise(2, 2, 16), "w.weight.scales": noise(2, 3)}, r"needs \(2, 2\)"),
        ({"w.weight": np.ones((4, 4), "float8_e4m3fn"), "w.weight_scale": np.ones(3, "f")}, "gives no scale"),
        (
            {
                "w.weight_packed": noise(1, 8),
                "w.weight_scale": np.ones((1, 1), "float8_e4m3fn"),
                "w.weight_global_scale": np.zeros(1, "f"),
            },
            "is 0",
        ),
    ],
)
def test_safetensors_that_cannot_be_read(tmp_path, arrays, message):
    with pytest.raises(TileryError, match=message):
        tilery.load(write_safetensors(tmp_path / "m.safetensors", **arrays), "w.weight")


def test_gguf_names_and_types(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", noise(4, 22), Kind.Q5_0)
    with pytest.raises(TileryError, match="type Q5_0"):
        tilery.load(path, "blk.0.ffn_up.weight")
    with pytest.raises(TileryError, match=r"Did you mean 'blk\.0\.ffn_up\.weight'"):
        tilery.load(path, "blk.0.ffn_upp.weight")


def raw_gguf(dims=(32, 2), data=36, field=b"", fields=0):
    tensor = struct.pack(f"<Q1sI{len(dims)}QIQ", 1, b"w", len(dims), *dims, Kind.Q4_0, 0)
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, fields) + field + tensor
    return header + bytes(-len(header) % 32 + data)


@pytest.mark.parametrize(
    "content",
    [
        raw_gguf(field=struct.pack("<Q17sII", 17, b"general.alignment", 4, 0), fields=1),
        raw_gguf(field=struct.pack("<Q1sIIQ", 1, b"x", 9, 0, 2**60), fields=1),
        raw_gguf(field=struct.pack("<Q1sI", 1, b"x", 9) + struct.pack("<IQ", 9, 1) * 2000, fields=1),
        raw_gguf(fields=2**60),
        raw_gguf(dims=(2**32, 2**32)),
        raw_gguf(data=35),
        raw_gguf(dims=(33, 2), data=64),
        b"GGUF",
        b"",
    ],
    ids=[
        "alignment 0",
        "endless array",
        "nested",
        "endless fields",
        "huge",
        "short",
        "row of 33",
        "only magic",
        "empty",
    ],
)
def test_damaged_gguf(tmp_path, content):
    (tmp_path / "m.gguf").write_bytes(raw_gguf())
    assert tilery.load(tmp_path / "m.gguf", "w").shape == (32, 2)
    (tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(TileryError, match="not a sound GGUF file"):
        tilery.load(tmp_path / "bad.gguf", "w")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: whole[:-1], "sound safetensors"),
        (lambda whole: struct.pack("<Q", 2**60) + whole[8:], "sound safetensors"),
        (lambda whole: whole.replace(b"[2,2]", b"[9,9]"), "sound safetensors"),
        (lambda whole: b"", "sound safetensors"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_safetensors(tmp_path, damage, message):
    path = write_safetensors(tmp_path / "m.safetensors", w=np.ones((2, 2), "f"))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(TileryError, match=message):
        tilery.load(path, "w")


def test_a_folder_with_two_copies_of_a_tensor(tmp_path):
    write_safetensors(tmp_path / "model.safetensors", w=np.ones((2, 2), "f"), v=np.ones((2, 3), "f"))
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5\26\7")
    assert tilery.load(tmp_path, "w").shape == (2, 2)
    write_safetensors(tmp_path / "model.fp16.safetensors", w=np.ones((2, 2), "e"))
    assert tilery.load(tmp_path, "v").shape == (3, 2)
    with pytest.raises(TileryError, match=r"in both .*model.fp16.safetensors and .*model.safetensors"):
        tilery.load(tmp_path, "w")


def test_mutated_headers_load_or_are_refused(tmp_path):
    chance, rounds, loaded = Random(0), len(seeds(400)), 0
    whole = write_gguf(tmp_path / "m.gguf", noise(2, 2, 36) & 63, Kind.Q4_0).read_bytes()
    numbers = [0, 1, 2, 3, 4, 8, 9, 16, 32, 33, 39, 255, 2**31, 2**32, 2**40, 2**63, 2**64 - 1]
    types = {"U8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1, "BF16": 2, "F32": 4, "I64": 8}
    shapes = [[], [1], [2], [0], [2, 1], [2, 2], [2, 16], [2, 1, 16], [2, 2, 1], [2**40, 0, 16], [1] * 70]
    suffixes = ["", "", "_packed", ".blocks", ".scales", "_scale", "_scale", "_scale_2", "_global_scale", "_scale_inv"]
    for at in range(rounds):
        if at % 2:
            data, place, size = bytearray(whole), chance.randrange(len(whole) - 160), chance.choice([1, 4, 8])
            data[place : place + size] = chance.choice(numbers).to_bytes(8, "little")[:size]
        else:
            header, end = {}, 0
            for suffix in dict.fromkeys(chance.sample(suffixes, 4)):
                dtype, shape = chance.choice([*types, "U8", "F8_E4M3"]), chance.choice(shapes)
                span = [end, end := end + types[dtype] * int(np.prod(shape))]
                entry = {"dtype": dtype, "shape": shape, "data_offsets": span}
                header[f"blk.0.ffn_up{suffix}"] = entry if chance.randrange(30) else list(entry.values())
            text = json.dumps(header).encode()
            data = struct.pack("<Q", len(text)) + text + b"\x38" * end
        (path := tmp_path / f"{at}.bin").write_bytes(data)
        try:
            assert tilery.load(path, "blk.0.ffn_up").nbytes < 1 << 20
            loaded += 1
        except TileryError as error:
            assert len(str(error)) < 1000
        path.unlink()
    assert 0.05 < loaded / rounds < 0.8


CAPPED = """
import resource, sys, gguf, safetensors, tilery
tilery.load(sys.argv[1], "w")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
for path in sys.argv[2:]:
    try:
        print(tilery.load(path, "w").shape)
    except tilery.TileryError as error:
        print(error)
"""


def test_large_files_under_a_memory_cap(tmp_path):
    text = b'{"w":{"dtype":"F32","shape":[32768,32768],"data_offsets":[0,4294967296]}}'
    cases = [
        (raw_gguf(), "(32, 2)"),
        (raw_gguf(field=struct.pack("<Q", 2**31), fields=1), "bytes of a name"),
        (raw_gguf(field=struct.pack("<Q1sIIQ", 1, b"x", 9, 8, 2**28), fields=1), "strings or arrays"),
        (raw_gguf(field=struct.pack("<Q1sIIQ", 1, b"x", 9, 0, 2**31), fields=1), "no tensor 'w'"),
        (raw_gguf(dims=(2**16, 2**16)), "allocate"),
        (struct.pack("<Q", len(text)) + text, "memory"),
    ]
    for at, (start, _) in enumerate(cases):
        (tmp_path / f"{at}").write_bytes(start)
        os.truncate(tmp_path / f"{at}", 8 + len(text) + 2**32)  # the rest is a hole, which takes no disk
    command = [sys.executable, "-c", CAPPED, "0", *map(str, range(len(cases)))]
    said = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    for line, (_, wanted) in zip(said, cases, strict=True):
        assert wanted in line


def test_no_file(tmp_path):
    with pytest.raises(TileryError, match="No such file"):
        tilery.load(tmp_path / "absent.gguf", "w")
    with pytest.raises(TileryError, match=r"no \.safetensors file"):
        tilery.load(tmp_path, "w")
