"""Builds a one-node model. The schema supplies the opset, the explicit defaults and the optional outputs."""

import random
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

MICROSOFT = "com.microsoft"
# ONNX Runtime guarantees nothing below this opset.
MIN_OPSET = 7
FLOAT_TYPES = (np.float32, np.float32, np.float32, np.float64)
INTEGER_TYPES = (np.int32, np.int64, np.int8, np.uint8)
NUMERIC_TYPES = FLOAT_TYPES + INTEGER_TYPES

GENERATORS = {}
SCHEMAS = defaultdict(list)
for schema in sorted(get_all_operator_schema(), key=lambda schema: schema.since_version):
    SCHEMAS[f"{schema.domain}.{schema.name}".lstrip(".")].append(schema)


def register(op_types, domain=""):
    """Registers the decorated generator for each of the space-separated `op_types`."""

    def add_generator(generator):
        GENERATORS.update({f"{domain}.{op_type}".lstrip("."): generator for op_type in op_types.split()})
        return generator

    return add_generator


@dataclass
class Initializer:
    """An input that is never a graph input."""

    array: np.ndarray


class Case(random.Random):
    """One random node of the operator `name`. A generator draws operands and passes them to `add_node`."""

    def __init__(self, name, seed):
        super().__init__(f"{name} {seed}")
        self.numbers = np.random.default_rng(self.getrandbits(64))
        self.domain, _, self.op_type = name.rpartition(".")
        versions = sorted({max(schema.since_version, MIN_OPSET) for schema in SCHEMAS[name]})
        self.opset = 21 if self.domain else self.choice(versions)
        self.schema = [schema for schema in SCHEMAS[name] if schema.since_version <= self.opset][-1]
        self.graph = helper.make_graph([], name, [], [])
        self.feeds = {}
        self.has_dynamic_shapes = self.draw_flag()
        # The absolute tolerance of integer outputs. Requantization may round a tie either way.
        self.integer_tolerance = 0
        # Maps the list of outputs to the parts of them that the operator specifies.
        self.select_specified = lambda outputs: outputs

    def draw_flag(self):
        return self.randint(0, 1)

    def draw_optional(self, value):
        return value if self.draw_flag() else None

    def draw_option(self, *values):
        """One of `values`, or None, which omits an attribute."""
        return self.choice([None, *values])

    def draw_list(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def draw_shape(self, min_rank=0, max_rank=4, allow_empty=False):
        shape = self.draw_list(self.randint(min_rank, max_rank), 1, 5)
        if allow_empty and shape and self.random() < 0.15:
            shape[self.randrange(len(shape))] = 0
        return shape

    def draw_broadcastable(self, shape):
        return [self.choice([1, extent, extent]) for extent in shape[self.randint(0, len(shape)) :]]

    def draw_axis(self, rank):
        """Negative axes are valid from opset 11."""
        return self.randrange(-rank if self.opset >= 11 else 0, rank)

    def draw_axes(self, rank, min_count=1):
        axes = self.sample(range(rank), self.randint(min_count, rank))
        return [axis - rank * (self.opset >= 11 and self.draw_flag()) for axis in axes]

    def draw_floats(self, *shape, dtype=np.float32):
        return np.asarray(self.numbers.standard_normal(shape), dtype)

    def draw_uniform(self, low, high, *shape):
        return np.asarray(self.numbers.uniform(low, high, shape), np.float32)

    def draw_integers(self, low, high, *shape, dtype=np.int64):
        """`high` is inclusive."""
        return np.asarray(self.numbers.integers(low, high + 1, shape), dtype)

    def draw_tensor(self, shape, dtype=None):
        dtype = np.dtype(dtype or self.choice(NUMERIC_TYPES))
        if dtype.kind == "f":
            return self.draw_floats(*shape, dtype=dtype)
        low, high = {"b": (0, 1), "u": (0, 9), "i": (-9, 9)}[dtype.kind]
        return self.draw_integers(low, high, *shape, dtype=dtype)

    def add_input(self, value):
        """Returns the name of `value`, which is None, a name, an `Initializer` or an array."""
        if value is None or isinstance(value, str):
            return value or ""
        name = f"input{len(self.feeds) + len(self.graph.initializer)}"
        array = np.asarray(value.array if isinstance(value, Initializer) else value)
        if isinstance(value, Initializer) or self.random() < 0.3:
            self.graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            shape = [None] * array.ndim if self.has_dynamic_shapes else array.shape
            self.graph.input.append(helper.make_tensor_value_info(name, get_element_type(array.dtype), shape))
            self.feeds[name] = array
        return name

    def add_auxiliary_node(self, op_type, *inputs, **attributes):
        """Adds a node that produces an input of the tested node or consumes its output. Returns its output's name."""
        name = f"auxiliary{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op_type, map(self.add_input, inputs), [name], **attributes))
        return name

    def add_node(self, *inputs, outputs=None, is_graph_output=True, **attributes):
        """Drops the inputs and attributes that the drawn opset lacks. `outputs` flags the named outputs."""
        names = [self.add_input(value) for value in inputs[: self.schema.max_input]]
        while len(names) > self.schema.min_input and not names[-1] and self.draw_flag():
            names.pop()
        flags = self.draw_output_flags() if outputs is None else outputs
        output_names = [f"output{index}" if flag else "" for index, flag in enumerate(flags)]
        node = helper.make_node(self.op_type, names, output_names, domain=self.domain)
        for name, declaration in sorted(self.schema.attributes.items()):
            default = onnx.AttributeProto.FromString(declaration._default_value)
            if attributes.get(name) is not None:
                node.attribute.append(helper.make_attribute(name, attributes[name], attr_type=int(declaration.type)))
            elif default.type and self.draw_flag():
                node.attribute.append(default)
        self.graph.node.append(node)
        if is_graph_output:
            self.add_outputs(*filter(None, output_names))
        return output_names[0]

    def add_outputs(self, *names):
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)

    def draw_output_flags(self):
        flags = [output.option != output.option.Optional or self.draw_flag() for output in self.schema.outputs]
        flags[0] |= not any(flags)
        while not flags[-1] and self.draw_flag():
            flags.pop()
        return flags

    def build_model(self):
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(self.graph, opset_imports=opsets, ir_version=10)


def get_element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def to_int64(values):
    return None if values is None else np.array(values, np.int64)
