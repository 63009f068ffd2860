"""Each peer's fastest call for a product, with its weights prepared beforehand.

A builder takes the kind, the operands as Tilery gets them, and a thread count. It gives a call
with no arguments, or None if the peer has nothing for that kind.
"""

import numpy as np


def openblas(kind, a, w, threads):
    from threadpoolctl import threadpool_limits

    if kind not in ("f32", "f64"):
        return None
    threadpool_limits(threads, "blas")
    return lambda: a @ w


def pytorch(kind, a, w, threads):
    import torch

    torch.set_num_threads(threads)
    if kind == "int8":
        left, right = torch.from_numpy(a), torch.from_numpy(w)
        return lambda: torch._int_mm(left, right)
    if kind not in ("f32", "bf16", "f16"):
        return None
    dtype = getattr(torch, a.dtype.name)
    left, right = (torch.from_numpy(np.ascontiguousarray(each, np.float32)).to(dtype) for each in (a, w.T))
    return lambda: torch.nn.functional.linear(left, right)


def onnxruntime(kind, a, w, threads):
    import onnxruntime
    from onnx import helper, numpy_helper

    (k, n), left, result = w.shape, a.astype(np.float32), np.dtype("f4")
    if kind == "f32":
        node, constants = helper.make_node("MatMul", ["a", "w"], ["c"]), {"w": w}
    elif kind == "int8":
        # Its fast integer path takes unsigned activations. Without VNNI that path saturates, which we let pass.
        left, result = a.view("u1"), np.dtype("i4")
        node, constants = helper.make_node("MatMulInteger", ["a", "w"], ["c"]), {"w": w}
    elif kind in ("int4", "int4a8"):
        sizes = {"K": k, "N": n, "bits": 4, "block_size": 32, "accuracy_level": 4 if kind == "int4a8" else 0}
        node = helper.make_node("MatMulNBits", ["a", "w", "s"], ["c"], domain="com.microsoft", **sizes)
        constants = {"w": _noise(n, k // 32, 16), "s": _scales(n * k // 32)}
    else:
        return None
    ports = [
        [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)]
        for name, dtype, shape in (("a", left.dtype, a.shape), ("c", result, None))
    ]
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    versions = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "product", *ports, weights), ir_version=9, opset_imports=versions
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session, feed = onnxruntime.InferenceSession(model.SerializeToString(), settings), {"a": left}
    return lambda: session.run(None, feed)


def _noise(*shape, low=0, high=256):
    """Codes for a quantized peer, whose speed does not depend on them."""
    return np.random.default_rng(0).integers(low, high, shape, np.uint8)


def _scales(*shape):
    return np.random.default_rng(0).uniform(0.5, 1, shape).astype(np.float32)


def _openvino_weights(kind, w):
    """N x K, as the graph that OpenVINO recognises and keeps compressed."""
    import openvino as ov
    from openvino import opset13 as ops

    def widened(element, shape, raw):
        tensor = ov.Tensor(element, ov.Shape(shape))
        tensor.data.reshape(-1).view(np.uint8)[:] = raw
        return ops.convert(ov.op.Constant(tensor), ov.Type.f32)

    k, n = w.shape
    if kind in ("f32", "bf16"):
        return ops.constant(np.ascontiguousarray(w.T, np.float32))
    if kind == "f16":
        return ops.convert(ops.constant(np.ascontiguousarray(w.T)), ov.Type.f32)
    if kind == "fp8":
        return ops.multiply(
            widened(ov.Type.f8e4m3, [n, k], _noise(n * k, low=8, high=127)), ops.constant(_scales(n, 1))
        )
    if kind == "mxfp4":
        element, scales = (
            ov.Type.f4e2m1,
            widened(ov.Type.f8e8m0, [n, k // 32, 1], _noise(n * k // 32, low=122, high=128)),
        )
    else:
        element, scales = ov.Type.i4, ops.constant(_scales(n, k // 32, 1))
    blocks = ops.multiply(widened(element, [n, k // 32, 32], _noise(n * k // 2)), scales)
    return ops.reshape(blocks, ops.constant(np.array([n, k])), False)


def openvino(kind, a, w, threads):
    import openvino as ov
    from openvino import opset13 as ops

    if kind not in ("f32", "bf16", "f16", "fp8", "mxfp4", "int4", "int4a8"):
        return None
    left = ops.parameter(list(a.shape), ov.Type.f32)
    product = ops.matmul(left, _openvino_weights(kind, w), False, True)
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32" if kind in ("f32", "f16", "int4a8") else "bf16",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 32 if kind == "int4a8" else 0,
        "ENABLE_CPU_PINNING": False,
    }
    request = ov.Core().compile_model(ov.Model([product], [left]), "CPU", settings).create_infer_request()
    request.set_input_tensor(ov.Tensor(a.astype(np.float32)))
    return lambda: request.infer(share_outputs=True)


PEERS = (openblas, pytorch, onnxruntime, openvino)
