"""The sweep's single operators, over awkward shapes: few long rows, many short ones, odd sizes and thin channels."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from benchmarks.gpu.workloads import drafting

# Each is `x's shape | weights | node`. Weights without values are random.
OPERATORS = {
    "matmul-odd": "1001,1023 | float[1023,997] w | MatMul(x, w)",
    "matmul-deep": "24,262144 | float[262144,24] w | MatMul(x, w)",
    "matmul-thin": "1000000,12 | float[12,3] w | MatMul(x, w)",
    "matmul-one-column": "4096,4096 | float[4096,1] w | MatMul(x, w)",
    "matmul-many-small": "70000,9,9 | | MatMul(x, x)",
    "conv-one-channel": "8,1,512,512 | float[16,1,5,5] w | Conv<pads=[2,2,2,2]>(x, w)",
    "conv-one-filter": "8,64,256,256 | float[1,64,3,3] w | Conv<pads=[1,1,1,1]>(x, w)",
    "conv-thin-groups": "16,96,56,56 | float[96,3,3,3] w | Conv<group=32, pads=[1,1,1,1]>(x, w)",
    "conv-large-depthwise": "16,128,56,56 | float[128,1,31,31] w | Conv<group=128, pads=[15,15,15,15]>(x, w)",
    "conv-long-1d": "2,1,480000 | float[514,1,400] w | Conv<strides=[160]>(x, w)",
    "conv-transposed-depthwise": "8,64,64,64 | float[64,1,4,4] w | ConvTranspose<group=64, strides=[2,2]>(x, w)",
    "pool-large-window": "8,256,64,64 | | AveragePool<kernel_shape=[32,32], strides=[32,32]>(x)",
    "pool-overlapping": "8,256,40,40 | | MaxPool<kernel_shape=[13,13], pads=[6,6,6,6]>(x)",
    "softmax-few-rows": "2,2000003 | | Softmax(x)",
    "softmax-short-rows": "2000000,3 | | Softmax(x)",
    "softmax-channels": "2,21,512,512 | | Softmax<axis=1>(x)",
    "layer-norm-odd": "4099,1001 | float[1001] g | LayerNormalization(x, g)",
    "instance-norm-few": "1,3,1024,1024 | float[3] g | InstanceNormalization(x, g, g)",
    "sum-columns": "1000000,7 | int64[1] a = {0} | ReduceSum(x, a)",
    "argmax-few-rows": "4,1000000 | | ArgMax<axis=1>(x)",
    "cumsum-long": "8,500000 | int64 a = {1} | CumSum(x, a)",
    "topk-long": "8,150000 | int64[1] k = {50} | TopK(x, k)",
    "transpose-odd": "3001,2999 | | Transpose(x)",
    "depth-to-space": "4,48,256,256 | | DepthToSpace<blocksize=4>(x)",
    "resize-odd": '4,19,129,129 | float[4] s = {1,1,3.97,3.97} | Resize<mode="linear">(x, , s)',
}


def build(path: Path) -> None:
    """Build FOLDER/NAME/model.onnx, and inputs.npz beside it."""
    shape, weight, node = (part.strip() for part in OPERATORS[path.parent.name].split("|"))
    given = f"<{weight}>" if "=" in weight else ""
    inputs = f"float[{shape}] x, {weight}" if weight and not given else f"float[{shape}] x"
    outputs = "y, indices" if node.startswith("TopK") else "y"
    header = '<ir_version: 10, opset_import: ["": 18]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {given} {{ {outputs} = {node} }}")
    rng = np.random.default_rng(0)
    x, *weights = (
        rng.standard_normal([dim.dim_value for dim in info.type.tensor_type.shape.dim], np.float32)
        for info in model.graph.input
    )
    for values in weights:
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, model.graph.input.pop().name))
    with drafting(path) as draft:
        np.savez(draft.with_name("inputs.npz"), allow_pickle=False, x=x)
        onnx.save(onnx.shape_inference.infer_shapes(model), draft)
