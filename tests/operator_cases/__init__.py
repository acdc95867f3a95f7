"""Generators of random one-node models, one for each operator. Importing a module registers its generators."""

from . import attention, control, elementwise, indexing, movement, numeric, quantized, spatial  # noqa: F401
from .case import GENERATORS, Case  # noqa: F401
