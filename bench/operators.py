"""The sweep's cases: ONNX graphs of one operator each, at small, large and awkward sizes.

The list was fixed before any rule was tuned on it. Add cases; do not resize or drop one to improve a figure.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx
from models import Feeds
from onnx import helper, numpy_helper

OPSET = 23


@dataclass(frozen=True)
class Operand:
    draw: Callable[[np.random.Generator], np.ndarray]
    is_constant: bool = False


def define_normal(*shape: int, scale: float = 1) -> Operand:
    return Operand(lambda rng: rng.standard_normal(shape, dtype=np.float32) * np.float32(scale))


def define_positive(*shape: int) -> Operand:
    return Operand(lambda rng: rng.uniform(0.1, 10, shape).astype(np.float32))


def define_integers(*shape: int, low: int = 0, high: int, dtype: type = np.int64) -> Operand:
    return Operand(lambda rng: rng.integers(low, high, shape, dtype))


def define_mask(*shape: int) -> Operand:
    return Operand(lambda rng: rng.random(shape) < 0.5)


def define_distinct_indices(*shape: int, high: int, axis: int) -> Operand:
    """No index repeats along `axis`, so a scatter has one right answer."""
    whole = (*shape[:axis], high, *shape[axis + 1 :])
    return Operand(lambda rng: rng.random(whole).argsort(axis).take(range(shape[axis]), axis))


def as_constant(operand: Operand) -> Operand:
    return replace(operand, is_constant=True)


def define_weights(*shape: int) -> Operand:
    return as_constant(define_normal(*shape, scale=0.05))


def define_literal(value, dtype: type = np.int64) -> Operand:
    return as_constant(Operand(lambda rng: np.array(value, dtype)))


class Case:
    """One node. An operand of `None` is an optional input left out."""

    def __init__(self, op: str, *operands: Operand | None, outputs: int = 1, **attributes) -> None:
        self.operands = {f"in{i}": operand for i, operand in enumerate(operands) if operand}
        inputs = [f"in{i}" if operand else "" for i, operand in enumerate(operands)]
        self.node = helper.make_node(op, inputs, [f"out{i}" for i in range(outputs)], **attributes)

    def generate_feeds(self, rng: np.random.Generator) -> list[Feeds]:
        return [{name: operand.draw(rng) for name, operand in self.operands.items() if not operand.is_constant}]

    def build_model(self) -> onnx.ModelProto:
        rng = np.random.default_rng(2)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in self.generate_feeds(rng)[0].items()
        ]
        constants = [numpy_helper.from_array(o.draw(rng), name) for name, o in self.operands.items() if o.is_constant]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.node.output]
        graph = helper.make_graph([self.node], self.node.op_type, inputs, outputs, constants)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def define_conv(
    shape: tuple[int, ...], channels: int, width: int, stride: int = 1, dilation: int = 1, group: int = 1
) -> Case:
    rank = len(shape) - 2
    padding = 0 if width == stride else dilation * (width // 2)
    kernel = define_weights(channels, shape[1] // group, *[width] * rank)
    attributes = {"strides": [stride] * rank, "dilations": [dilation] * rank, "pads": [padding] * 2 * rank}
    return Case("Conv", define_normal(*shape), kernel, define_weights(channels), group=group, **attributes)


def define_conv_transpose(shape: tuple[int, ...], channels: int, width: int, stride: int) -> Case:
    rank = len(shape) - 2
    kernel = define_weights(shape[1], channels, *[width] * rank)
    attributes = {"strides": [stride] * rank, "pads": [(width - stride) // 2] * 2 * rank}
    return Case("ConvTranspose", define_normal(*shape), kernel, define_weights(channels), **attributes)


def define_matmul_int8(m: int, k: int, n: int) -> Case:
    # Seven-bit weights: with eight, the peers' AVX2 kernels saturate and there is no reference to agree with.
    right = as_constant(define_integers(k, n, low=-64, high=64, dtype=np.int8))
    return Case("MatMulInteger", define_integers(m, k, high=256, dtype=np.uint8), right, define_literal(121, np.uint8))


def define_pool(op: str, shape: tuple[int, ...], width: int, stride: int, padding: int) -> Case:
    return Case(op, define_normal(*shape), kernel_shape=[width] * 2, strides=[stride] * 2, pads=[padding] * 4)


def define_norm(op: str, shape: tuple[int, ...], axis: int, **attributes) -> Case:
    return Case(op, define_normal(*shape), define_weights(shape[axis]), define_weights(shape[axis]), **attributes)


def define_resize(shape: tuple[int, ...], size: tuple[int, int], mode: str, **attributes) -> Case:
    return Case(
        "Resize", define_normal(*shape), None, None, define_literal([*shape[:2], *size]), mode=mode, **attributes
    )


def define_recurrent(op: str, steps: int, batch: int, features: int, hidden: int, direction: str = "forward") -> Case:
    rows = {"LSTM": 4, "GRU": 3}[op] * hidden
    direction_count = 2 if direction == "bidirectional" else 1
    parameters = (
        define_weights(direction_count, rows, features),
        define_weights(direction_count, rows, hidden),
        define_weights(direction_count, 2 * rows),
    )
    return Case(op, define_normal(steps, batch, features), *parameters, hidden_size=hidden, direction=direction)


def define_attention(batch: int, heads: int, queries: int, keys: int, head_size: int, **attributes) -> Case:
    past = define_normal(batch, heads, keys, head_size)
    return Case(
        "Attention",
        define_normal(batch, heads, queries, head_size),
        past,
        past,
        scale=1 / math.sqrt(head_size),
        **attributes,
    )


CASES = {
    "conv_3x3_small": define_conv((1, 16, 16, 16), 16, 3),
    "conv_3x3_large": define_conv((1, 128, 56, 56), 128, 3),
    "conv_3x3_deep": define_conv((1, 512, 7, 7), 512, 3),
    "conv_3x3_awkward": define_conv((3, 37, 29, 43), 53, 3),
    "conv_1x1_large": define_conv((1, 256, 56, 56), 128, 1),
    "conv_1x1_awkward": define_conv((2, 67, 23, 31), 101, 1),
    "conv_5x5": define_conv((1, 32, 48, 48), 64, 5),
    "conv_strided_stem": define_conv((1, 3, 224, 224), 64, 7, stride=2),
    "conv_strided_3x3": define_conv((1, 64, 57, 57), 128, 3, stride=2),
    "conv_strided_patches": define_conv((1, 3, 224, 224), 384, 16, stride=16),
    "conv_dilated": define_conv((1, 64, 33, 33), 64, 3, dilation=4),
    "conv_grouped": define_conv((1, 256, 28, 28), 256, 3, group=32),
    "conv_depthwise_3x3": define_conv((1, 96, 56, 56), 96, 3, group=96),
    "conv_depthwise_7x7": define_conv((1, 192, 28, 28), 192, 7, group=192),
    "conv_depthwise_awkward": define_conv((2, 75, 45, 37), 75, 5, stride=2, group=75),
    "conv_transposed_2x2": define_conv_transpose((1, 128, 32, 32), 64, 2, stride=2),
    "conv_transposed_4x4": define_conv_transpose((1, 61, 27, 35), 29, 4, stride=2),
    "conv_transposed_1d": define_conv_transpose((1, 128, 400), 64, 16, stride=8),
    "conv_1d": define_conv((1, 80, 1500), 192, 3),
    "conv_1d_dilated": define_conv((1, 64, 4001), 64, 7, dilation=3),
    "conv_3d": define_conv((1, 16, 12, 28, 28), 32, 3),
    "matmul_small": Case("MatMul", define_normal(32, 64), define_weights(64, 64)),
    "matmul_large": Case("MatMul", define_normal(512, 1024), define_weights(1024, 768)),
    "matmul_awkward": Case("MatMul", define_normal(197, 389), define_weights(389, 517)),
    "matmul_few_rows": Case("MatMul", define_normal(5, 768), define_weights(768, 3072)),
    "matmul_vector": Case("MatMul", define_normal(1, 2048), define_weights(2048, 2048)),
    "matmul_runtime_large": Case("MatMul", define_normal(640, 640), define_normal(640, 640)),
    "matmul_runtime_awkward": Case("MatMul", define_normal(131, 1009), define_normal(1009, 67)),
    "matmul_runtime_vector": Case("MatMul", define_normal(2000, 1000), define_normal(1000, 1)),
    "matmul_batched": Case("MatMul", define_normal(12, 128, 64), define_normal(12, 64, 128)),
    "matmul_batched_tiny": Case("MatMul", define_normal(1000, 7, 13), define_normal(1000, 13, 9)),
    "matmul_gemm_transposed": Case(
        "Gemm", define_normal(64, 1024), define_weights(1000, 1024), define_weights(1000), transB=1
    ),
    "matmul_int8_large": define_matmul_int8(256, 768, 768),
    "matmul_int8_awkward": define_matmul_int8(13, 1001, 1531),
    "pool_max_3x3": define_pool("MaxPool", (1, 64, 112, 112), 3, stride=2, padding=1),
    "pool_max_awkward": define_pool("MaxPool", (3, 35, 75, 51), 2, stride=2, padding=0),
    "pool_average_3x3": define_pool("AveragePool", (1, 192, 35, 35), 3, stride=1, padding=1),
    "pool_global": Case("GlobalAveragePool", define_normal(8, 1280, 7, 7)),
    "reduce_sum_leading": Case("ReduceSum", define_normal(1024, 1024), define_literal([0])),
    "reduce_mean_middle": Case("ReduceMean", define_normal(31, 197, 131), define_literal([1])),
    "reduce_sum_last": Case("ReduceSum", define_normal(1024, 1024), define_literal([1])),
    "reduce_max_last_short": Case("ReduceMax", define_normal(50000, 7), define_literal([1])),
    "reduce_l2_last": Case("ReduceL2", define_normal(1001, 385), define_literal([1])),
    "reduce_sum_all": Case("ReduceSum", define_positive(127, 63, 65)),
    "softmax_small": Case("Softmax", define_normal(1, 1000)),
    "softmax_large": Case("Softmax", define_normal(12, 256, 256)),
    "softmax_awkward": Case("Softmax", define_normal(3001, 49)),
    "softmax_channels": Case("Softmax", define_normal(1, 21, 128, 128), axis=1),
    "softmax_log": Case("LogSoftmax", define_normal(8, 50257)),
    "norm_layer_small": define_norm("LayerNormalization", (16, 384), -1),
    "norm_layer_large": define_norm("LayerNormalization", (1024, 768), -1),
    "norm_layer_awkward": define_norm("LayerNormalization", (3137, 97), -1),
    "norm_instance": define_norm("InstanceNormalization", (1, 64, 100, 100), 1),
    "norm_group": define_norm("GroupNormalization", (2, 320, 32, 32), 1, num_groups=32),
    "unary_relu": Case("Relu", define_normal(1, 64, 128, 128)),
    "unary_exp": Case("Exp", define_normal(512, 1024)),
    "unary_log": Case("Log", define_positive(300007)),
    "unary_sin": Case("Sin", define_normal(300, 1001, scale=10)),
    "unary_tanh": Case("Tanh", define_normal(512, 1024)),
    "unary_sigmoid_small": Case("Sigmoid", define_normal(4096)),
    "unary_gelu": Case("Gelu", define_normal(197, 1536)),
    "binary_add": Case("Add", define_normal(1024, 1024), define_normal(1024, 1024)),
    "binary_mul_channels": Case("Mul", define_normal(2, 240, 29, 29), define_normal(2, 240, 1, 1)),
    "binary_div_outer": Case("Div", define_normal(769, 1), define_positive(1, 1001)),
    "binary_sub_short_rows": Case("Sub", define_normal(300, 300, 3), define_weights(3)),
    "binary_pow": Case("Pow", define_positive(256, 512), define_normal(512)),
    "binary_where": Case(
        "Where", define_mask(1, 200, 200), define_normal(12, 200, 200), define_literal(-1e4, np.float32)
    ),
    "transpose_matrix": Case("Transpose", define_normal(1024, 1024)),
    "transpose_awkward": Case("Transpose", define_normal(3, 67, 53, 59), perm=[0, 2, 3, 1]),
    "transpose_image": Case("Transpose", define_normal(1, 480, 640, 3), perm=[0, 3, 1, 2]),
    "transpose_heads": Case("Transpose", define_normal(4, 197, 12, 64), perm=[0, 2, 1, 3]),
    "move_concat_channels": Case(
        "Concat", define_normal(1, 128, 56, 56), define_normal(1, 32, 56, 56), define_normal(1, 64, 56, 56), axis=1
    ),
    "move_concat_last": Case("Concat", define_normal(8400, 4), define_normal(8400, 1), define_normal(8400, 80), axis=1),
    "move_slice_strided": Case(
        "Slice", define_normal(12, 320, 320), *map(define_literal, ([1, 0], [320, 320], [1, 2], [2, 2]))
    ),
    "move_pad_constant": Case("Pad", define_normal(1, 64, 111, 111), define_literal([0, 0, 1, 1, 0, 0, 2, 2])),
    "move_pad_reflect": Case(
        "Pad", define_normal(1, 32, 128, 128), define_literal([0, 0, 3, 3, 0, 0, 3, 3]), mode="reflect"
    ),
    "resize_nearest": define_resize(
        (1, 128, 40, 40), (80, 80), "nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    ),
    "resize_linear": define_resize((1, 21, 65, 65), (224, 199), "linear"),
    "gather_rows": Case("Gather", define_weights(8000, 384), define_integers(8, 256, high=8000)),
    "gather_elements": Case("GatherElements", define_normal(512, 1000), define_integers(512, 300, high=1000), axis=1),
    "scatter_rows": Case(
        "ScatterND",
        define_normal(4096, 128),
        define_distinct_indices(1000, 1, high=4096, axis=0),
        define_normal(1000, 128),
    ),
    "scatter_elements": Case(
        "ScatterElements",
        define_normal(256, 1000),
        define_distinct_indices(256, 200, high=1000, axis=1),
        define_normal(256, 200),
        axis=1,
    ),
    "order_argmax_last": Case("ArgMax", define_normal(16, 32000), axis=1),
    "order_argmax_channels": Case("ArgMax", define_normal(1, 21, 160, 160), axis=1),
    "order_topk": Case("TopK", define_normal(16, 32000), define_literal([40]), outputs=2),
    "order_cumsum": Case("CumSum", define_normal(300, 1001), define_literal(1)),
    "recurrent_lstm": define_recurrent("LSTM", steps=50, batch=4, features=128, hidden=256, direction="bidirectional"),
    "recurrent_gru": define_recurrent("GRU", steps=101, batch=1, features=80, hidden=150),
    "attention_encoder": define_attention(2, 6, 197, 197, 64),
    "attention_causal": define_attention(1, 8, 512, 512, 64, is_causal=1),
    "attention_decode": define_attention(1, 12, 1, 777, 64),
}
