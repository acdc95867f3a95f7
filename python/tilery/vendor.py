"""Operators that call a vendor's library in place of generated code. They take float32.

`library` is a path, or a file name for the system's loader to find when the kernel or model is built or loaded.
"""

from ._tensor import Tensor
from ._tensor import call_operator as _call
from .ops import Ints, Padding, _build_stencil_options

OPENBLAS = "libopenblas.so.0"
MKL = "libmkl_rt.so"
ONEDNN = "libdnnl.so"


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    library: str = OPENBLAS,
) -> Tensor:
    """`alpha * a @ b` for matrices or batches of them, through CBLAS. A batch of one is broadcast."""
    return _call("cblas_matmul", a, b, (transpose_a, transpose_b), alpha, library)


def conv(
    x: Tensor,
    weights: Tensor,
    *,
    strides: Ints = 1,
    padding: Padding = 0,
    dilations: Ints = 1,
    groups: int = 1,
    library: str = ONEDNN,
) -> Tensor:
    """As `ops.conv` with no bias and one to three spatial axes, through oneDNN."""
    return _call(
        "dnnl_conv", x, weights, _build_stencil_options(weights.ndim - 2, strides, padding, dilations), groups, library
    )


def softmax(x: Tensor, axis: int = -1, *, library: str = ONEDNN) -> Tensor:
    """Through oneDNN."""
    return _call("dnnl_softmax", x, axis, library)
