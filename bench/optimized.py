"""Models as ONNX Runtime's own optimizer and quantizers save them."""

from dataclasses import replace
from pathlib import Path

from models import SUITE, Maker, Model


def from_optimizer(source: Model) -> Maker:
    def write_model(out: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(source.get_path()), "bert").save_model_to_file(str(out))

    return write_model


def from_dynamic_quantizer(source: Model) -> Maker:
    def write_model(out: Path) -> None:
        from onnx import TensorProto
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(source.get_path(), out, extra_options={"DefaultTensorType": TensorProto.FLOAT})

    return write_model


def from_low_bit_quantizer(source: Model, accuracy_level: int | None = None) -> Maker:
    """Four bits in blocks of 32. The quantizer takes only a MatMul by a constant, so other matmuls are rewritten to
    that.
    """

    def write_model(out: Path) -> None:
        import onnx
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        model = onnx.load(source.get_path())
        constants, nodes = {x.name: x for x in model.graph.initializer}, []
        for node in model.graph.node:
            if node.op_type == "Gemm":
                nodes.append(onnx.helper.make_node("MatMul", node.input[:2], [f"{node.name}_product"], node.name))
                nodes.append(onnx.helper.make_node("Add", [nodes[-1].output[0], node.input[2]], node.output))
            elif node.op_type == "Transpose" and node.input[0] in constants:
                transposed = onnx.numpy_helper.to_array(constants[node.input[0]]).T
                model.graph.initializer.append(onnx.numpy_helper.from_array(transposed, node.output[0]))
            else:
                nodes.append(node)
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)
        quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=accuracy_level)
        quantizer.process()
        quantizer.model.save_model_to_file(str(out))

    return write_model


MINILM = SUITE["minilm_128"]
FUSED = replace(MINILM, file="minilm_fused", make=from_optimizer(MINILM))
# Rounding the data to bytes amplifies rounding errors, by as much in ONNX Runtime with and without its optimizations.
OPTIMIZED_SUITE = {
    "minilm_fused": FUSED,
    "minilm_fused_int8": replace(MINILM, file="minilm_fused_int8", make=from_dynamic_quantizer(FUSED), tolerance=0.25),
    "minilm_int4": replace(MINILM, file="minilm_int4", make=from_low_bit_quantizer(MINILM)),
    "minilm_int4_int8": replace(
        MINILM, file="minilm_int4_int8", make=from_low_bit_quantizer(MINILM, 4), tolerance=0.05
    ),
}
