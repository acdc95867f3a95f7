"""Operators that select elements by index or by value."""

import numpy as np

from .case import register, to_int64


def draw_tensor_and_axis(case, default_axis=0, dtype=None):
    """Returns a tensor, the axis attribute and the axis that it denotes."""
    x = case.draw_tensor(case.draw_shape(1), dtype)
    axis = case.draw_optional(case.draw_axis(x.ndim))
    return x, axis, default_axis if axis is None else axis


@register("Gather")
def draw_gather(case):
    x, attribute, axis = draw_tensor_and_axis(case)
    shape, dtype = case.draw_shape(0, 2, allow_empty=True), case.choice([np.int32, np.int64])
    case.add_node(x, case.draw_integers(-x.shape[axis], x.shape[axis] - 1, *shape, dtype=dtype), axis=attribute)


def draw_reduction(case):
    return case.draw_option(*["add", "mul"] * (case.opset >= 16), *["max", "min"] * (case.opset >= 18))


@register("GatherElements Scatter ScatterElements")
def draw_element_indexing(case):
    x, attribute, axis = draw_tensor_and_axis(case)
    shape = [case.randint(1, extent) for extent in x.shape]
    indices = case.draw_integers(-x.shape[axis], x.shape[axis] - 1, *shape, dtype=case.choice([np.int32, np.int64]))
    case.add_node(x, indices, case.draw_tensor(shape, x.dtype), axis=attribute, reduction=draw_reduction(case))


@register("GatherND ScatterND")
def draw_tuple_indexing(case):
    x = case.draw_tensor(case.draw_shape(1))
    batch_rank = case.randrange(x.ndim) if "batch_dims" in case.schema.attributes else 0
    end, shape = case.randint(batch_rank + 1, x.ndim), [*x.shape[:batch_rank], *case.draw_shape(0, 2, allow_empty=True)]
    indices = np.stack([case.draw_integers(-extent, extent - 1, *shape) for extent in x.shape[batch_rank:end]], -1)
    updates = case.draw_tensor([*shape, *x.shape[end:]], x.dtype)
    case.add_node(x, indices, updates, batch_dims=batch_rank or None, reduction=draw_reduction(case))


@register("TensorScatter")
def draw_tensor_scatter(case):
    shape = case.draw_shape(3)
    axis, mode = case.draw_option(1, -1), case.draw_option("circular")
    cache, capacity = case.draw_floats(*shape), shape[axis or -2]
    shape[axis or -2] = length = case.randint(1, capacity)
    starts = case.draw_optional(case.draw_integers(0, 9 if mode else capacity - length, shape[0]))
    case.add_node(cache, case.draw_floats(*shape), starts, axis=axis, mode=mode)


@register("OneHot")
def draw_one_hot(case):
    # Before opset 11 a negative index selects nothing, as in TensorFlow, but ONNX Runtime wraps it.
    indices = case.draw_integers(
        -6 if case.opset >= 11 else 0, 6, *case.draw_shape(1, 3), dtype=case.choice([np.int64, np.float32])
    )
    depth = case.draw_integers(1, 5, *case.choice([[], [1]]), dtype=indices.dtype)
    axis = case.draw_optional(case.draw_axis(indices.ndim + 1))
    case.add_node(indices, depth, case.draw_tensor([2], case.choice([np.float32, np.int64])), axis=axis)


@register("Trilu")
def draw_trilu(case):
    x = case.draw_tensor(case.draw_shape(2, allow_empty=True))
    case.add_node(x, case.draw_optional(case.draw_integers(-6, 6)), upper=case.draw_option(0))


@register("ReverseSequence")
def draw_reverse_sequence(case):
    x, time_axis = case.draw_tensor(case.draw_shape(2)), case.draw_flag()
    lengths = case.draw_integers(0, x.shape[time_axis], x.shape[1 - time_axis])
    case.add_node(x, lengths, **({"time_axis": 1, "batch_axis": 0} if time_axis else {}))


@register("NonZero")
def draw_non_zero(case):
    case.add_node(case.draw_tensor(case.draw_shape(1, allow_empty=True), case.choice([bool, np.int64, np.float32])))


@register("Compress")
def draw_compress(case):
    x, attribute, _ = draw_tensor_and_axis(case)
    case.add_node(x, case.draw_tensor([case.randint(1, 6)], bool), axis=attribute)


@register("TopK")
def draw_top_k(case):
    x, attribute, axis = draw_tensor_and_axis(case, -1)
    k = case.randint(0, x.shape[axis])
    case.add_node(x, to_int64([k]), axis=attribute, k=k, largest=case.draw_option(0))


@register("Unique")
def draw_unique(case):
    x = case.draw_integers(0, 2, *case.draw_shape(1, 3), dtype=case.choice([np.float32, np.int64, np.int8]))
    case.add_node(x, axis=case.draw_optional(case.draw_axis(x.ndim)), sorted=case.draw_option(0))


@register("NonMaxSuppression")
def draw_non_max_suppression(case):
    batch, class_count, box_count = case.draw_list(3, 1, 5)
    case.add_node(
        case.draw_uniform(0, 1, batch, box_count, 4),
        case.draw_uniform(0, 1, batch, class_count, box_count),
        case.draw_option(*[case.draw_integers(0, 4, 1)] * 3),
        case.draw_optional(case.draw_uniform(0, 0.5, 1)),
        case.draw_optional(case.draw_uniform(0, 1, 1)),
        center_point_box=case.draw_option(1),
    )
