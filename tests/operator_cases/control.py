"""Control flow, recurrent layers, sequences and optionals."""

import numpy as np
from onnx import TensorProto, helper
from onnx.parser import parse_graph

from .case import Initializer, get_element_type, register, to_int64


@register("If")
def draw_branch(case):
    x = case.add_input(case.draw_floats(case.randint(1, 4)))
    # IR version 3 lists every initializer as an input too.
    signature = case.choice(["(float[1] w = {2}) => (float[] y)", "() => (float[] y) <float[1] w = {2}>"])
    case.add_node(
        case.draw_tensor(case.choice([[], [1]]), bool),
        then_branch=parse_graph(f"a {signature} {{ y = Mul({x}, w) }}"),
        else_branch=parse_graph(f"b () => (float[] y) {{ y = Concat<axis=0>({x}, {x}) }}"),
    )


@register("Loop")
def draw_loop(case):
    # After zero iterations ONNX Runtime reports the dynamic extents of a scan output as zero, so these are static.
    table = case.add_input(Initializer(case.draw_floats(6, 2)))
    index_shape, condition_shape = case.choices(["", "[1]"], k=2)
    condition = case.choice(["Identity(c)", "Less(position, limit)"])
    update = case.choice(["Add(state, state)", "Concat<axis=0>(state, state)"])
    body = parse_graph(f"""body (int64{index_shape} i, bool{condition_shape} c, float[?] state)
        => (bool[] next_c, float[?] next_state, float[] row, bool{condition_shape} last_c) <float limit = {{2}}> {{
        position = Cast<to=1>(i)  next_c = {condition}  next_state = {update}
        row = Gather({table}, i)  last_c = Identity(c) }}""")
    trip_count = case.draw_integers(0, 4, *case.choice([[], [1]]))
    case.add_node(
        trip_count if condition == "Identity(c)" else case.draw_optional(trip_count),
        case.draw_optional(np.full([1] if condition_shape else [], case.random() < 0.8)),
        case.draw_floats(3),
        outputs=[True] * 3,
        body=body,
    )


@register("Scan")
def draw_scan(case):
    body = parse_graph("""body (float[2] state, float[2] a, float[2] b) => (float[2] next_state, float[2] row) {
        product = Mul(a, b)  next_state = Add(state, product)  row = Sub(state, a) }""")
    length, directions = case.randint(1, 5), case.draw_optional(case.draw_list(2, 0, 1))
    attributes = {"body": body, "num_scan_inputs": 2, "outputs": [True, True]}
    if case.opset < 9:
        lengths = case.draw_optional(case.draw_integers(1, length, 3))
        scanned = case.draw_floats(2, 3, length, 2)
        case.add_node(lengths, case.draw_floats(3, 2), *scanned, directions=directions, **attributes)
        return
    axes = case.draw_optional([case.draw_axis(2), case.draw_axis(2)])
    case.add_node(
        case.draw_floats(2),
        *(np.moveaxis(case.draw_floats(length, 2), 0, axis).copy() for axis in axes or [0, 0]),
        scan_input_axes=axes,
        scan_input_directions=directions,
        scan_output_axes=case.draw_optional([case.draw_axis(2)]),
        scan_output_directions=case.draw_optional([case.draw_flag()]),
        **attributes,
    )


@register("GRU LSTM RNN")
def draw_recurrent_layer(case):
    gate_count, activation_count = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[case.op_type]
    direction = case.draw_option("reverse", "bidirectional")
    direction_count = 2 if direction == "bidirectional" else 1
    length, batch, input_size, hidden_size = case.draw_list(4, 1, 4)
    names = ["Sigmoid", "Tanh", "Relu", "Softsign", "HardSigmoid", "LeakyRelu", "Affine", "ScaledTanh", "Elu"]
    activations = case.draw_optional(case.choices(names, k=activation_count * direction_count))
    parameters = case.draw_uniform(0.2, 0.8, 2, len(activations)).tolist() if activations else [None, None]

    def draw_parameter(*shape):
        return case.draw_floats(direction_count, *shape) / 2

    case.add_node(
        case.draw_floats(length, batch, input_size),
        draw_parameter(gate_count * hidden_size, input_size),
        draw_parameter(gate_count * hidden_size, hidden_size),
        case.draw_optional(draw_parameter(2 * gate_count * hidden_size)),
        case.draw_optional(case.draw_integers(0, length, batch, dtype=np.int32)),
        case.draw_optional(draw_parameter(batch, hidden_size)),
        case.draw_optional(draw_parameter(batch, hidden_size)),
        case.draw_optional(draw_parameter(3 * hidden_size)),
        hidden_size=hidden_size,
        direction=direction,
        activations=activations,
        activation_alpha=parameters[0],
        activation_beta=parameters[1],
        clip=case.draw_option(None, 0.5),
        input_forget=case.draw_option(1),
        linear_before_reset=case.draw_option(1),
    )


def add_sequence(case):
    """Returns the name and the length of a sequence of matrices."""
    length = case.randint(1, 4)
    if case.draw_flag():
        return case.add_auxiliary_node("SequenceConstruct", *case.draw_floats(length, 2, 3)), length
    return case.add_auxiliary_node("SplitToSequence", case.draw_floats(2 * length, 3), np.int64(2)), length


@register("SequenceConstruct")
def draw_sequence_construct(case):
    case.add_node(*(case.draw_floats(*case.draw_shape(2, 2)) for _ in range(case.randint(1, 3))))


@register("SequenceEmpty")
def draw_sequence_empty(case):
    case.add_node(dtype=case.draw_option(get_element_type(np.int64)))


@register("SequenceAt SequenceErase SequenceLength")
def draw_sequence_access(case):
    sequence, length = add_sequence(case)
    case.add_node(sequence, case.draw_optional(case.draw_integers(-length, length - 1)))


@register("SequenceInsert")
def draw_sequence_insert(case):
    sequence, length = add_sequence(case)
    case.add_node(sequence, case.draw_floats(4, 1), case.draw_optional(case.draw_integers(-length, length)))


@register("ConcatFromSequence")
def draw_concat_from_sequence(case):
    new_axis = case.draw_option(1)
    case.add_node(add_sequence(case)[0], axis=case.draw_axis(3 if new_axis else 2), new_axis=new_axis)


@register("SplitToSequence")
def draw_split_to_sequence(case):
    shape, lengths = case.draw_shape(1), case.draw_list(case.randint(1, 3), 0, 3)
    axis = case.draw_optional(case.draw_axis(len(shape)))
    shape[axis or 0] = sum(lengths)
    split = case.draw_option(to_int64(lengths), case.draw_integers(1, 3))
    case.add_node(case.draw_floats(*shape), split, axis=axis, keepdims=case.draw_option(0))


@register("SequenceMap")
def draw_sequence_map(case):
    body = parse_graph("body (float[?, ?] a, float[?] b) => (float[?, ?] y) { y = Add(a, b) }")
    case.add_node(add_sequence(case)[0], case.draw_floats(3), body=body)


@register("Optional")
def draw_optional_value(case):
    declared_type = helper.make_tensor_type_proto(TensorProto.FLOAT, [2])
    optional = case.add_node(case.draw_optional(case.draw_floats(2)), type=declared_type, is_graph_output=False)
    case.add_outputs(case.add_auxiliary_node("OptionalHasElement", optional))


@register("OptionalGetElement OptionalHasElement")
def draw_optional_access(case):
    value = case.choice([case.draw_floats(2), add_sequence(case)[0]])
    case.add_node(case.add_auxiliary_node("Optional", value) if case.opset < 18 or case.draw_flag() else value)
