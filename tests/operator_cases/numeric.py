"""Reductions, normalizations, matrix products, losses and signal processing."""

import numpy as np

from .case import FLOAT_TYPES, MICROSOFT, Initializer, get_element_type, register, to_int64


@register("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""")
def draw_reduction(case):
    # The mean of no elements is undefined.
    shape = case.draw_shape(allow_empty=case.op_type != "ReduceMean")
    is_float_only = case.op_type in ("ReduceLogSum", "ReduceLogSumExp", "ReduceProd")
    x = case.draw_tensor(shape, case.choice(FLOAT_TYPES) if is_float_only else None)
    axes = case.draw_optional(case.draw_axes(x.ndim, 0))
    x = abs(x) if case.op_type == "ReduceLogSum" else x
    case.add_node(x, to_int64(axes), axes=axes, keepdims=case.draw_option(0), noop_with_empty_axes=case.draw_option(1))


@register("ArgMax ArgMin Hardmax LogSoftmax LpNormalization Softmax")
def draw_single_axis_reduction(case):
    x = case.draw_integers(-3, 3, *case.draw_shape(1), dtype=case.choice(FLOAT_TYPES))
    case.add_node(
        x,
        axis=case.draw_optional(case.draw_axis(x.ndim)),
        keepdims=case.draw_option(0),
        select_last_index=case.draw_option(1),
        p=case.draw_option(1),
    )


@register("CumProd CumSum")
def draw_cumulative(case):
    x = case.draw_tensor(case.draw_shape(1, allow_empty=True))
    axis = np.full(case.choice([[], [1]]), case.draw_axis(x.ndim), case.choice([np.int32, np.int64]))
    case.add_node(x, axis, exclusive=case.draw_option(1), reverse=case.draw_option(1))


@register("BatchNormalization")
def draw_batch_norm(case):
    shape, is_training = case.draw_shape(2), case.opset >= 14 and case.draw_flag()
    spatial = case.draw_option(0) if case.opset < 9 else None
    parameters = [case.draw_uniform(0.5, 2, *shape[1 : None if spatial == 0 else 2]) for _ in range(4)]
    case.add_node(
        case.draw_floats(*shape),
        *parameters,
        outputs=[True] * 3 if is_training else [True],
        epsilon=case.draw_option(0.1),
        momentum=case.draw_option(0.5),
        spatial=spatial,
        training_mode=1 if is_training else None,
    )


@register("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def draw_layer_norm(case):
    shape = case.draw_list(case.randint(1, 4), 3, 6)
    axis = case.draw_optional(case.draw_axis(len(shape)))
    parameter_shape = case.choice([shape[-1 if axis is None else axis :], case.draw_broadcastable(shape)])
    scale, bias = case.draw_floats(*parameter_shape), case.draw_optional(case.draw_floats(*parameter_shape))
    case.add_node(case.draw_floats(*shape), scale, bias, axis=axis, epsilon=case.draw_option(0.1))


@register("GroupNormalization InstanceNormalization")
def draw_group_norm(case):
    batch, group_count, group_size = case.draw_list(3, 1, 3)
    x = case.draw_floats(batch, group_count * group_size, *case.draw_list(case.randint(1, 3), 3, 5))
    length = group_count if (case.op_type, case.opset) == ("GroupNormalization", 18) else x.shape[1]
    case.add_node(x, *case.draw_floats(2, length), num_groups=group_count, epsilon=case.draw_option(0.1))


@register("MeanVarianceNormalization")
def draw_mean_variance_norm(case):
    case.add_node(
        case.draw_floats(*case.draw_list(4, 4, 6)),
        axes=case.draw_optional(sorted(case.sample(range(4), case.randint(1, 4)))),
        across_channels=case.draw_option(1),
        normalize_variance=case.draw_option(0),
    )


@register("LRN")
def draw_local_response_norm(case):
    attributes = {name: case.draw_option(0.5, 2.0) for name in ("alpha", "beta", "bias")}
    case.add_node(case.draw_floats(*case.draw_shape(4, 4)), size=case.randint(1, 7), **attributes)


@register("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def draw_skip_layer_norm(case):
    shape = case.draw_list(case.randint(2, 3), 3, 6)
    skip = case.draw_floats(*case.choice([shape, shape[-2:], [1, *shape[-2:]]]))
    scale, shift, bias = case.draw_floats(3, shape[-1])
    inputs = case.draw_floats(*shape), skip, scale, case.draw_optional(shift), case.draw_optional(bias)
    case.add_node(*inputs, epsilon=case.draw_option(0.1))


@register("MatMul")
def draw_matmul(case):
    batch, dtype = case.draw_shape(0, 2), case.choice([*FLOAT_TYPES, np.int32, np.int64])
    m, n, k = case.choices([0, *range(1, 12)], k=3)
    shapes = [[*case.draw_broadcastable(batch), *matrix] if case.random() < 0.8 else [k] for matrix in ([m, k], [k, n])]
    case.add_node(*(case.draw_tensor(shape, dtype) for shape in shapes))


def draw_activation(case):
    """Returns an activation's name and its parameters."""
    name = case.choice(["Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid"])
    return name, [0.3, 0.6][: {"LeakyRelu": 1, "HardSigmoid": 2}.get(name, 0)]


@register("Gemm")
@register("FusedGemm", MICROSOFT)
def draw_gemm(case):
    (m, n, k), transpose_a, transpose_b = case.draw_list(3, 1, 9), case.draw_option(1), case.draw_option(1)
    activation, parameters = draw_activation(case)
    case.add_node(
        case.draw_floats(*(k, m) if transpose_a else (m, k)),
        case.draw_floats(*(n, k) if transpose_b else (k, n)),
        case.draw_optional(case.draw_floats(*case.draw_broadcastable([m, n]))),
        transA=transpose_a,
        transB=transpose_b,
        alpha=case.draw_option(0.5, 0.0),
        beta=case.draw_option(2.0, 0.0),
        activation=activation,
        **dict(zip(["activation_alpha", "activation_beta"], parameters, strict=False)),
    )


@register("FusedMatMul", MICROSOFT)
def draw_fused_matmul(case):
    (m, n, k), batch = case.draw_list(3, 1, 6), case.draw_shape(0, 2)
    operands, attributes = [], {"alpha": case.draw_option(0.5)}
    for name, matrix in ("A", [m, k]), ("B", [k, n]):
        attributes[f"trans{name}"] = transpose = case.draw_option(1)
        attributes[f"transBatch{name}"] = transpose_batch = case.draw_option(1) if batch else None
        rows, columns = matrix[::-1] if transpose else matrix
        shape = [rows, *batch, columns] if transpose_batch else [*batch, rows, columns]
        operands.append(case.draw_floats(*shape if batch or case.draw_flag() else [k]))
    case.add_node(*operands, **attributes)


@register("Einsum")
def draw_einsum(case):
    extents, batch = dict(zip("abCd", case.draw_list(4, 1, 4), strict=True)), case.draw_shape(0, 2)
    terms = ["".join(case.choices("abCd", k=case.randint(1, 3))) for _ in range(case.randint(1, 3))]
    labels = sorted(set("".join(terms)))
    ellipsis, output = "..." if batch else "", "".join(case.sample(labels, case.randint(0, len(labels))))
    equation = ", ".join(ellipsis + term for term in terms) + case.choice(["", f" -> {ellipsis}{output}"])
    case.add_node(*(case.draw_floats(*batch, *map(extents.get, term)) for term in terms), equation=equation)


@register("Det")
def draw_determinant(case):
    case.add_node(case.draw_floats(*case.draw_shape(0, 2), *[case.randint(1, 4)] * 2))


@register("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def draw_loss(case):
    batch, class_count, *extents = case.draw_list(case.randint(2, 4), 2, 5)
    case.add_node(
        case.draw_floats(batch, class_count, *extents),
        case.draw_integers(0, class_count - 1, batch, *extents),
        case.draw_optional(case.draw_uniform(0.5, 2, class_count)),
        ignore_index=case.draw_option(1, -100),
        reduction=case.draw_option("sum", "none"),
    )


@register("DFT")
def draw_dft(case):
    x = case.draw_floats(*case.draw_list(case.randint(2, 3), 2, 9), case.randint(1, 2))
    axis = case.draw_optional(case.choice([*range(x.ndim - 1), -2]))
    length = case.draw_optional(case.draw_integers(2, 12))
    inverse, onesided = case.draw_option(1), case.draw_option(1)
    # ONNX Runtime's inverse real transform does not truncate or pad its input to the length, unlike PyTorch's.
    case.add_node(
        x, None if inverse and onesided else length, to_int64(axis), axis=axis, inverse=inverse, onesided=onesided
    )


@register("STFT")
def draw_stft(case):
    length, onesided = case.randint(2, 9), case.draw_option(0)
    signal = case.draw_floats(case.randint(1, 2), case.randint(9, 30), 1 if onesided is None else case.randint(1, 2))
    window, frame_length = case.draw_optional(case.draw_floats(length)), case.draw_optional(to_int64(length))
    case.add_node(signal, case.draw_integers(1, 5), window, frame_length, onesided=onesided)


@register("BlackmanWindow HammingWindow HannWindow")
def draw_window_function(case):
    dtype = case.draw_option(get_element_type(np.float64))
    case.add_node(case.draw_integers(2, 20), periodic=case.draw_option(0), output_datatype=dtype)


@register("MelWeightMatrix")
def draw_mel_weights(case):
    integers = case.draw_integers(1, 12), case.draw_integers(16, 64), np.int64(16000)
    edges = case.draw_uniform(0, 300), case.draw_uniform(3000, 7900)
    case.add_node(*map(Initializer, integers), *edges, output_datatype=case.draw_option(get_element_type(np.float64)))
