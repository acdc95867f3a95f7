"""PyTorch's CUDA tensors. These need a real device."""

import pytest
import tilery
import torch
from gpus import needs_gpu
from samples import ADD
from tilery.torch import backend

pytestmark = needs_gpu


def test_tensors_pass_both_ways_from_any_stream():
    model, slow = tilery.compile(ADD, device="cuda"), torch.ones(4096, 4096, device="cuda")
    for stream in torch.cuda.current_stream(), torch.cuda.Stream():
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            a = (slow @ slow).reshape(-1)[:3000].reshape(1000, 3)
            y = model.run({"a": a, "b": a.T.contiguous().T})["y"]
            assert torch.from_dlpack(y).data_ptr() == y.data_ptr()
            assert torch.equal(torch.from_dlpack(y), torch.full_like(a, 8192))


def test_the_backend_takes_cuda_tensors():
    torch.manual_seed(0)
    torch.compiler.reset()
    net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4)).cuda().eval()
    x = torch.randn(8, 5, device="cuda").T
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(net, backend=backend)(x), net(x))
        torch.compiler.reset()
        rounded = torch.compile(net, backend=backend, options={"precision": "tf32"})
        torch.testing.assert_close(rounded(x), net(x), rtol=0, atol=5e-3)


def test_a_tensor_that_needs_a_gradient_is_refused():
    a = torch.ones(2, 3, device="cuda", requires_grad=True)
    with pytest.raises(tilery.InputError, match="detach"):
        tilery.compile(ADD, device="cuda").run({"a": a, "b": a})
