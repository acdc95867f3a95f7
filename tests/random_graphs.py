"""Seeded random ONNX graphs, each with calls and the results that ONNX's reference evaluator gives for them."""

import random
import warnings

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSET = 21
EXTENTS = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33, 64]
MAX_ELEMENTS = 40_000


class InvalidOperandsError(Exception):
    """The sampled operands are invalid for the operator."""


def require_condition(condition):
    if not condition:
        raise InvalidOperandsError


class RandomGraph:
    """Every value is computed as its node is added, once for each call. Calls differ in the symbolic sizes."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs, self.live, self.values = [], [], [], [], {}
        self.call_count = self.random.choice([1, 2])
        self.add_inputs()
        steps = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("step_")]
        steps += [self.step_conv, self.step_matmul, self.step_binary, self.step_with_constant] * 2
        target_count = len(self.live) + self.random.randint(1, 10)
        while len(self.live) < target_count:
            self.try_step(self.random.choice(steps))
        others = self.live[len(self.inputs) : -1]
        self.outputs = [self.live[-1], *self.random.sample(others, min(len(others), self.random.choice([0, 0, 1, 2])))]

    def add_inputs(self):
        shape = [self.random.choice(EXTENTS) for _ in range(self.random.choice([1, 2, 3, 3, 4, 4, 4]))]
        while np.prod(shape) > MAX_ELEMENTS / 4:
            shape[self.random.randrange(len(shape))] = self.random.choice(EXTENTS[:3])
        dynamic = [self.call_count > 1 and axis != 1 and self.random.random() < 0.6 for axis in range(len(shape))]
        other = [
            self.random.randint(1, extent + 2) if is_dynamic else extent
            for extent, is_dynamic in zip(shape, dynamic, strict=True)
        ]
        declared = [f"n{axis}" if dynamic[axis] else extent for axis, extent in enumerate(shape)]
        for name in ["x", "y"][: self.random.choice([1, 2])]:
            self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, declared))
            self.values[name] = [self.generate_normal(extents) for extents in [shape, other][: self.call_count]]
            self.live.append(name)

    def try_step(self, step):
        node_count, constant_count = len(self.nodes), len(self.constants)
        try:
            result = step(self.live[-1] if self.random.random() < 0.7 else self.random.choice(self.live))
            # A result that is huge, or all cancellation, would make a comparison meaningless.
            require_condition(
                all(
                    0 < x.size <= MAX_ELEMENTS and x.ndim <= 5 and 0.02 < abs(x).max() < 50 for x in self.values[result]
                )
            )
            self.live.append(result)
        except InvalidOperandsError:
            del self.nodes[node_count:], self.constants[constant_count:]

    def build_model(self):
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "random", self.inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)

    def iter_calls(self):
        """The feeds and the expected outputs of each."""
        for call in range(self.call_count):
            yield {x.name: self.values[x.name][call] for x in self.inputs}, [self.values[y][call] for y in self.outputs]

    def generate_normal(self, shape, scale=1.0):
        return np.asarray(self.numbers.standard_normal(shape) * scale, np.float32)

    def add_constant(self, value):
        name, array = f"c{len(self.values)}", value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        self.constants.append(numpy_helper.from_array(array, name))
        self.values[name] = [array] * self.call_count
        return name

    def add_node(self, operator, *operands, **attributes):
        """An operand is a value's name, an array, or integers."""
        inputs = [x if isinstance(x, str) else self.add_constant(x) for x in operands]
        name = f"v{len(self.values)}"
        node = helper.make_node(operator, inputs, [name], **attributes)
        evaluator = ReferenceEvaluator(node, opsets={"": OPSET})
        with warnings.catch_warnings(action="ignore"):
            feeds = [{x: self.values[x][call] for x in inputs if x} for call in range(self.call_count)]
            self.values[name] = [np.asarray(evaluator.run(None, feed)[0]) for feed in feeds]
        self.nodes.append(node)
        return name

    def get_shapes(self, x):
        return [value.shape for value in self.values[x]]

    def get_rank(self, x, *allowed):
        require_condition(not allowed or self.values[x][0].ndim in allowed)
        return self.values[x][0].ndim

    def choose_axis(self, x):
        require_condition(self.get_rank(x) > 0)
        return self.random.randrange(self.get_rank(x))

    def get_min_extent(self, x, axis):
        return min(shape[axis] for shape in self.get_shapes(x))

    def get_static_extent(self, x, axis):
        require_condition(self.get_rank(x) > max(axis, 0) and len({shape[axis] for shape in self.get_shapes(x)}) == 1)
        return self.get_min_extent(x, axis)

    def choose_operand(self, x, is_compatible):
        """Another value, or `x` itself, whose shape is compatible with that of `x` in every call."""
        compatible = [y for y in self.live if all(map(is_compatible, self.get_shapes(x), self.get_shapes(y)))]
        require_condition(compatible)
        return self.random.choice(compatible)

    def choose_stencil_attributes(self, x, dilates):
        rank = self.get_rank(x, 3, 4) - 2
        kernel = [self.random.choice([1, 2, 3, 3, 3, 5])] * rank
        kernel[0] = self.random.choice([kernel[0]] * 4 + [1, 3])
        dilations = [self.random.choice([1, 1, 1, 2]) if dilates else 1] * rank
        pads = [self.random.choice([taps // 2, taps // 2, 0, taps - 1]) for taps in kernel * 2]
        for axis, taps in enumerate(kernel):
            require_condition(
                self.get_min_extent(x, 2 + axis) + pads[axis] + pads[rank + axis] > (taps - 1) * dilations[axis]
            )
        strides = [self.random.choice([1, 1, 1, 2, 3])] * rank
        return {"kernel_shape": kernel, "pads": pads, "strides": strides, "dilations": dilations}

    def step_unary(self, x):
        return self.add_node(
            self.random.choice(["Relu", "Relu", "Sigmoid", "Tanh", "Neg", "Abs", "Erf", "HardSwish", "LeakyRelu"]), x
        )

    def step_binary(self, x):
        def can_broadcast(a, b):
            pairs = zip(reversed(a), reversed(b), strict=False)
            return all(m == n or 1 in (m, n) for m, n in pairs) and np.prod(np.broadcast_shapes(a, b)) < MAX_ELEMENTS

        operands = self.random.sample([x, self.choose_operand(x, can_broadcast)], 2)
        return self.add_node(self.random.choice(["Add", "Add", "Sub", "Mul", "Max"]), *operands)

    def step_with_constant(self, x):
        shape = [
            a if a == b and self.random.random() < 0.5 else 1
            for a, b in zip(self.get_shapes(x)[0], self.get_shapes(x)[-1], strict=True)
        ]
        constant = self.generate_normal(shape[self.random.randint(0, len(shape)) :])
        operator = self.random.choice(["Add", "Sub", "Mul", "Div", "Min"])
        return self.add_node(
            operator, x, np.asarray(abs(constant) + np.float32(0.5)) if operator == "Div" else constant
        )

    def step_select(self, x):
        require_condition(all(abs(value - 0.3).min() > 1e-4 for value in self.values[x]))
        return self.add_node(
            "Where",
            self.add_node("Greater", x, np.array(0.3, np.float32)),
            x,
            self.choose_operand(x, lambda a, b: a == b),
        )

    def step_transpose(self, x):
        require_condition(self.get_rank(x) > 1)
        return self.add_node("Transpose", x, perm=self.random.sample(range(self.get_rank(x)), self.get_rank(x)))

    def step_reshape(self, x):
        """Merges some axes and splits the result, with the shape computed as exporters do."""
        first, factor = self.choose_axis(x), self.random.choice([1, 1, 2, 3, 4])
        end = self.random.randint(first + 1, self.get_rank(x))
        require_condition(all(np.prod(shape[first:end]) % factor == 0 for shape in self.get_shapes(x)))
        middle = self.random.sample([-1, factor], 2) if factor > 1 else [-1]
        before, after = (
            self.add_node("Shape", x, end=first),
            self.add_node("Slice", self.add_node("Shape", x), [end], [9]),
        )
        return self.add_node("Reshape", x, self.add_node("Concat", before, middle, after, axis=0))

    def step_unsqueeze(self, x):
        return self.add_node("Unsqueeze", x, [self.random.randint(0, self.get_rank(x))])

    def step_expand(self, x):
        shape = [
            self.random.choice([1, 3]) if a == b == 1 else 1
            for a, b in zip(self.get_shapes(x)[0], self.get_shapes(x)[-1], strict=True)
        ]
        return self.add_node("Expand", x, [self.random.choice([1, 2]), *shape])

    def step_slice(self, x):
        axis, step = self.choose_axis(x), self.random.choice([1, 1, 2, 3, -1, -2])
        start = self.random.randrange(-self.get_min_extent(x, axis), self.get_min_extent(x, axis))
        end = self.random.choice([self.random.randint(-9, 9), 2**62 * np.sign(step)])
        return self.add_node("Slice", x, [start], [end], [axis], [step])

    def step_concat(self, x):
        axis = self.choose_axis(x)

        def can_concat(a, b):
            return len(a) == len(b) and a[:axis] + a[axis + 1 :] == b[:axis] + b[axis + 1 :]

        return self.add_node(
            "Concat", *(self.choose_operand(x, can_concat) for _ in range(self.random.randint(1, 2))), x, axis=axis
        )

    def step_pad(self, x):
        axis, margins = self.choose_axis(x), [self.random.randint(0, 2) for _ in range(2)]
        mode = self.random.choice(["constant", "constant", "edge", "reflect"])
        require_condition(mode != "reflect" or self.get_min_extent(x, axis) > max(1, *margins))
        return self.add_node("Pad", x, margins, np.array(self.random.choice([0, 1]), np.float32), [axis], mode=mode)

    def step_gather(self, x):
        axis, shape = self.choose_axis(x), self.random.choice([(), (5,), (2, 3)])
        return self.add_node(
            "Gather",
            x,
            np.asarray(self.numbers.integers(-self.get_min_extent(x, axis), self.get_min_extent(x, axis), shape)),
            axis=axis,
        )

    def step_reduce(self, x):
        axes = sorted({self.choose_axis(x) for _ in range(self.random.randint(1, 3))})
        operator = self.random.choice(["ReduceSum", "ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"])
        return self.add_node(operator, x, axes, keepdims=self.random.choice([0, 1, 1]))

    def step_cumulative_sum(self, x):
        return self.add_node("CumSum", x, self.choose_axis(x), reverse=self.random.choice([0, 1]))

    def step_softmax(self, x):
        return self.add_node("Softmax", x, axis=self.random.choice([-1, self.choose_axis(x)]))

    def step_layer_norm(self, x):
        width = self.get_static_extent(x, -1)
        return self.add_node(
            "LayerNormalization", x, self.generate_normal(width), self.generate_normal(width), epsilon=0.1
        )

    def step_batch_norm(self, x):
        channels = self.get_static_extent(x, 1)
        return self.add_node(
            "BatchNormalization",
            x,
            *(self.generate_normal(channels) for _ in range(3)),
            abs(self.generate_normal(channels)) + 0.5,
        )

    def step_matmul(self, x):
        reduction_extent = self.get_static_extent(x, -1)
        return self.add_node(
            "MatMul", x, self.generate_normal((reduction_extent, self.random.choice(EXTENTS)), reduction_extent**-0.5)
        )

    def step_attention(self, x):
        rank = self.get_rank(x, 2, 3, 4)
        keys = self.choose_operand(
            x, lambda a, b: len(a) == len(b) and a[:-2] == b[:-2] and a[-1] == b[-1] and b[-2] * np.prod(a[:-1]) < 1e5
        )
        scores = self.add_node(
            "MatMul", x, self.add_node("Transpose", keys, perm=[*range(rank - 2), rank - 1, rank - 2])
        )
        scaled = self.add_node("Mul", scores, np.array(4 / max(4, abs(self.values[scores][0]).max()), np.float32))
        return self.add_node("MatMul", self.add_node("Softmax", scaled), keys) if self.random.random() < 0.7 else scaled

    def step_conv(self, x):
        attributes, channels = self.choose_stencil_attributes(x, dilates=True), self.get_static_extent(x, 1)
        groups = self.random.choice([1, 1, 1, channels, 2])
        require_condition(channels % groups == 0 and channels <= 64)
        filters = groups * self.random.choice(EXTENTS if groups <= 2 else [1, 1, 2])
        shape = (filters, channels // groups, *attributes["kernel_shape"])
        operands = [self.generate_normal(shape, np.prod(shape[1:]) ** -0.5), self.generate_normal(filters)]
        return self.add_node("Conv", x, *operands[: self.random.randint(1, 2)], group=groups, **attributes)

    def step_conv_transpose(self, x):
        attributes, channels = self.choose_stencil_attributes(x, dilates=False), self.get_static_extent(x, 1)
        rank = len(attributes["strides"])
        require_condition(all(value.size < 500 for value in self.values[x]))
        attributes["pads"] = [(taps - 1) // 2 for taps in attributes["kernel_shape"]] + [0] * rank
        shape = (channels, self.random.choice(EXTENTS[:7]), *attributes["kernel_shape"])
        return self.add_node("ConvTranspose", x, self.generate_normal(shape, channels**-0.5), **attributes)

    def step_pool(self, x):
        attributes = self.choose_stencil_attributes(x, dilates=False)
        require_condition(all(value.size < 3000 for value in self.values[x]))
        if self.random.random() < 0.5:
            return self.add_node("AveragePool", x, count_include_pad=self.random.choice([0, 1]), **attributes)
        # The reference evaluator misplaces this operator's padding unless it is the same all round an image.
        kernel = attributes["kernel_shape"]
        margin = min(*attributes["pads"], min(kernel) // 2) if len(kernel) == 2 else 0
        attributes["pads"] = [margin] * 2 * len(kernel)
        require_condition(
            all(self.get_min_extent(x, 2 + axis) + 2 * margin >= taps for axis, taps in enumerate(kernel))
        )
        return self.add_node("MaxPool", x, **attributes)

    def step_resize(self, x):
        scales = np.array([1, 1] + [self.random.choice([2, 2, 3, 1.5])] * (self.get_rank(x, 3, 4) - 2), np.float32)
        return self.add_node(
            "Resize", x, "", scales, mode="linear" if scales[-1] % 1 else self.random.choice(["nearest", "linear"])
        )
