"""`torch.compile(model, backend="tilery")`, for inference, by way of ONNX."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from . import _native
from .errors import InputError, UnsupportedError

NO_TRAINING = "Tilery runs inference only, and training is not supported"


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, str] | None = None
) -> Callable[..., Sequence[Any]]:
    """The graph takes the model's parameters as inputs. Each version of them is compiled in as constants.

    On a GPU, `torch.compile(..., options={"precision": "tf32"})` chooses the precision.
    """
    settings = dict(options or {})
    precision = settings.pop("precision", "fp32")
    if settings:
        raise InputError(f"unknown options {sorted(settings)}; the only one is precision")
    is_weight = [isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type") for x in example_inputs]
    compiled: dict[tuple[object, ...], SpecializedGraph] = {}

    def run(*arguments: Any) -> Sequence[Any]:
        key = tuple(get_cache_key(x, weight) for x, weight in zip(arguments, is_weight, strict=True))
        if key not in compiled or compiled[key].is_stale():
            compiled[key] = SpecializedGraph(graph, arguments, is_weight, precision)
        return compiled[key](arguments)

    return run


def get_cache_key(argument: Any, is_weight: bool) -> object:
    """What a compiled graph depends on. Dynamo passes the sizes that vary as numbers, and floats as tensors."""
    if not isinstance(argument, torch.Tensor):
        return argument
    return id(argument) if is_weight else argument.shape


class SpecializedGraph:
    """A graph compiled for these weights, shapes and numbers."""

    def __init__(
        self, graph: torch.fx.GraphModule, arguments: Sequence[Any], is_weight: Sequence[bool], precision: str
    ) -> None:
        tensors = {index: x for index, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
        gpus = {str(x.device) for x in tensors.values()} - {"cpu"}
        if len(gpus) > 1 or not all(name.startswith("cuda") for name in gpus):
            raise UnsupportedError(f"Tilery's backend takes tensors on the CPU and one CUDA device, not {sorted(gpus)}")
        device = gpus.pop() if gpus else "cpu"
        self.weights = [x for index, x in tensors.items() if is_weight[index]]
        self.versions = self.get_weight_versions()
        self.fed = {f"input_{index}": index for index in tensors if not is_weight[index]}

        with torch.inference_mode(False), torch.no_grad():
            copies = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in arguments]
            self.examples = graph(*copies)
            if any(not is_bitwise_equal(copies[index], x) for index, x in tensors.items()):
                raise UnsupportedError(f"the model changes its inputs or buffers. {NO_TRAINING}\nhelp: call eval()")
            fed = tuple(copies[index] for index in self.fed.values())
            module = WithWeights(graph, copies, list(self.fed.values())).eval()
            exported = torch.onnx.export(module, fed, input_names=list(self.fed), dynamo=True, verbose=False)
        assert exported is not None
        onnx_bytes = exported.model_proto.SerializeToString()
        self.model = _native.compile(onnx_bytes, threads=torch.get_num_threads(), device=device, precision=precision)
        self.output_devices = [x.device for x in self.examples if isinstance(x, torch.Tensor)]
        self.fed = {declared.name: self.fed[declared.name] for declared in self.model.inputs}
        self.output_names = [declared.name for declared in self.model.outputs]

    def get_weight_versions(self) -> list[tuple[int, int]]:
        return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in self.weights]

    def is_stale(self) -> bool:
        return self.get_weight_versions() != self.versions

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        device = self.model.device
        # PyTorch exports only tensors of its current device.
        with nullcontext() if device == "cpu" else torch.cuda.device(device):
            feeds = {name: to_feed(arguments[index]) for name, index in self.fed.items()}
            outputs = self.model.run(feeds, output_device=device)
        output_devices = zip(self.output_names, self.output_devices, strict=True)
        tensors = [to_torch(outputs[name]).to(output_device) for name, output_device in output_devices]
        sources = [x for x in arguments if getattr(x, "requires_grad", False)] if torch.is_grad_enabled() else []
        results = iter(WithoutGradient.apply(tensors, *sources) if sources else tensors)
        # Whatever is no tensor is a function of the sizes, and so the same in every call.
        return [next(results) if isinstance(example, torch.Tensor) else example for example in self.examples]


class WithWeights(torch.nn.Module):
    """The graph as a module that takes only the tensors at `fed`, and gives only tensors."""

    def __init__(self, graph: torch.fx.GraphModule, arguments: Sequence[Any], fed: Sequence[int]) -> None:
        super().__init__()
        self.graph, self.fed = graph, fed
        self.count = len(arguments)
        for index, argument in enumerate(arguments):
            if not isinstance(argument, torch.Tensor):
                setattr(self, f"argument_{index}", argument)
            elif index not in fed:
                self.register_buffer(f"argument_{index}", argument)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        given = dict(zip(self.fed, inputs, strict=True))
        arguments = [given[i] if i in given else getattr(self, f"argument_{i}") for i in range(self.count)]
        return [result for result in self.graph(*arguments) if isinstance(result, torch.Tensor)]


class WithoutGradient(torch.autograd.Function):
    """Lets inference run outside `no_grad`, and makes `backward` say why it cannot."""

    @staticmethod
    def forward(ctx: Any, results: list[torch.Tensor], *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise UnsupportedError(f"{NO_TRAINING}\nhelp: train with another backend")


def is_bitwise_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return to_numpy(a).tobytes() == to_numpy(b).tobytes()


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    if tensor.dtype == torch.bfloat16:
        return np.asarray(to_numpy(tensor.view(torch.int16)).view(ml_dtypes.bfloat16))
    return np.asarray(tensor.numpy(force=True))


def to_feed(tensor: torch.Tensor) -> object:
    return tensor.detach().contiguous() if tensor.is_cuda else to_numpy(tensor)


def to_torch(array: NDArray[Any] | _native.DeviceArray) -> torch.Tensor:
    if isinstance(array, _native.DeviceArray):
        return torch.utils.dlpack.from_dlpack(array)
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)
