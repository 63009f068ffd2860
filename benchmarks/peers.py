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
    dtype = getattr(torch, a.dtype.name)
    left, right = (torch.from_numpy(np.ascontiguousarray(each, np.float32)).to(dtype) for each in (a, w.T))
    return lambda: torch.nn.functional.linear(left, right)


def onnxruntime(kind, a, w, threads):
    import onnxruntime
    from onnx import helper, numpy_helper

    if kind not in ("f32", "int8"):
        return None
    # Its fast integer path takes unsigned activations. Without VNNI that path saturates, which we let pass.
    operator, left, result = (
        ("MatMul", a, a.dtype) if kind == "f32" else ("MatMulInteger", a.view("u1"), np.dtype("i4"))
    )
    ports = [
        [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)]
        for name, dtype, shape in (("a", left.dtype, a.shape), ("c", result, None))
    ]
    node = helper.make_node(operator, ["a", "w"], ["c"])
    graph = helper.make_graph([node], "product", *ports, [numpy_helper.from_array(w, "w")])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session, feed = onnxruntime.InferenceSession(model.SerializeToString(), settings), {"a": left}
    return lambda: session.run(None, feed)


def openvino(kind, a, w, threads):
    import openvino as ov
    from openvino import opset13 as ops

    if kind not in ("f32", "bf16", "f16"):
        return None
    weights = ops.constant(np.ascontiguousarray(w.T, np.float16 if kind == "f16" else np.float32))
    left = ops.parameter(list(a.shape), ov.Type.f32)
    product = ops.matmul(left, ops.convert(weights, ov.Type.f32) if kind == "f16" else weights, False, True)
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "bf16" if kind == "bf16" else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "ENABLE_CPU_PINNING": False,
    }
    request = ov.Core().compile_model(ov.Model([product], [left]), "CPU", settings).create_infer_request()
    request.set_input_tensor(ov.Tensor(a.astype(np.float32)))
    return lambda: request.infer(share_outputs=True)


PEERS = (openblas, pytorch, onnxruntime, openvino)
