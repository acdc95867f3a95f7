"""Schedules and traces. docs/schedules.md says when each step is legal."""

import copy
import secrets
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from numpy.typing import DTypeLike

from . import _native
from ._handles import Wrapper, make_caller
from ._native import Func
from ._tensor import Buffer, Expr, Extent, accepts_argument_count, as_shape, call_te, get_dtype_name
from .errors import ScheduleError


class Loop(Wrapper):
    """A loop of a schedule. It stays valid until a step consumes the loop."""

    @property
    def name(self) -> str:
        return call_te("loop_name", self)

    @property
    def var(self) -> Expr:
        """The loop's variable, for the offset of a `prefetch`."""
        return call_te("variable_of", self)


class Block(Wrapper):
    """A block of a schedule. Every method that takes one also takes its name."""


class Intrinsic(Wrapper):
    """What `tensorize` puts in: the `implementation`, wherever a tile does what `description` does."""

    def __init__(self, name: str, description: Func, implementation: Func) -> None:
        self._handle = _native.intrinsic(name, description, implementation)

    @classmethod
    def matrix_product(cls, operand: DTypeLike) -> Self:
        """A warp's instruction for tensor cores: `C[16, 8] += A[16, k] * B[8, k]`, where `k` elements are 32 bytes."""
        return cls._from_handle(_native.matrix_product(get_dtype_name(operand)))


BlockLike = Block | str
BufferLike = int | str | Buffer


@dataclass(frozen=True)
class LoopInfo:
    """What `Schedule.get` tells of a loop."""

    loop_var: Expr
    extent: Extent


@dataclass(frozen=True)
class BlockInfo:
    """What `Schedule.get` tells of a block."""

    name_hint: str
    reads: list[Buffer]
    writes: list[Buffer]


def _make_argument_error(message: str) -> ScheduleError:
    return ScheduleError(message, "invalid_argument")


def _find_buffer_index(buffer: BufferLike, buffers: list[Buffer]) -> int:
    """A buffer's index in a block, given as the index, the buffer or its name."""
    if not isinstance(buffer, str | Buffer):
        return buffer
    for buffer_index, found in enumerate(buffers):
        if buffer in (found, found.name):
            return buffer_index
    raise _make_argument_error(f"the buffer {buffer!r} is not among the block's {[found.name for found in buffers]}")


def _check_index(step: str, index: int) -> None:
    if index != -1:
        raise _make_argument_error(
            f"{step}: index must be -1; the block goes right next to the one that it exchanges data with"
        )


class Schedule:
    """A function, and the steps that have reshaped it. A refused step raises `ScheduleError` and changes nothing.

    TVM's `debug_mask`, `enable_check`, `error_render_level`, `preserve_unit_iters` and `disable_predication` are taken
    and change nothing: every step is checked, and a guard is left out exactly when it is proved needless.
    """

    def __init__(
        self,
        func: Func,
        *,
        seed: int | None = 0,
        debug_mask: str | int = "none",
        error_render_level: str = "detail",
        enable_check: bool = True,
    ) -> None:
        self._native = _native.Schedule(func, secrets.randbits(32) if seed is None else seed)

    def _call_native(self, method: str, *arguments: Any) -> Any:
        if arguments and isinstance(arguments[0], str) and method != "get_block":
            arguments = (self.get_block(arguments[0]), *arguments[1:])
        return make_caller(self._native.call)(method, *arguments)

    def __str__(self) -> str:
        return str(self.func)

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate._native = self._native.copy()
        return duplicate

    def copy(self) -> Self:
        """An independent schedule in the same state. The same handles work in both."""
        return copy.copy(self)

    @property
    def func(self) -> Func:
        return self._call_native("func")

    @property
    def mod(self) -> dict[str, Func]:
        """The function under TVM's name for it, `"main"`, and under its own."""
        return dict.fromkeys(["main", self.func.name], self.func)

    @property
    def trace(self) -> "Trace":
        """The steps accepted so far."""
        return Trace(self._native.trace())

    @property
    def buffers(self) -> list[Buffer]:
        """The parameters, then the temporaries."""
        return self._call_native("buffers")

    @property
    def sizes(self) -> list[Expr]:
        return self._call_native("sizes")

    def root_block(self) -> Block:
        """The block that stands for the whole body."""
        return self._call_native("root_block")

    def all_blocks(self) -> list[Block]:
        """Every block but the root, in the order written."""
        return self._call_native("all_blocks")

    def leaf_blocks(self) -> list[Block]:
        """The blocks that hold no other block."""
        return self._call_native("leaf_blocks")

    def all_loops(self) -> list[Loop]:
        return self._call_native("all_loops")

    def get_block(self, name: str, func_name: str | None = None) -> Block:
        """The only block with this name."""
        if func_name is not None and func_name not in self.mod:
            raise _make_argument_error(f"get_block: the function is {self.func.name!r}, not {func_name!r}")
        return self._call_native("get_block", name)

    get_sblock = get_block

    def get_loop(self, name: str, block: BlockLike | None = None) -> Loop:
        """The only loop with this name, in the whole function or around `block`."""
        loops = self.all_loops() if block is None else self.get_loops(block)
        found = [loop for loop in loops if loop.name == name]
        if len(found) != 1:
            message = f"get_loop: {len(found)} of {loops} are named {name!r}; name a block that exactly one is around"
            raise ScheduleError(message, "invalid_handle")
        return found[0]

    def get(self, handle: BlockLike | Loop | int) -> Any:
        """A `LoopInfo` or a `BlockInfo`. What was sampled is a number already, and comes back as it is."""
        if isinstance(handle, Loop):
            return LoopInfo(handle.var, self.extent(handle))
        if isinstance(handle, int):
            return handle
        return BlockInfo(self.block_name(handle), self.reads(handle), self.writes(handle))

    def get_loops(self, block: BlockLike) -> list[Loop]:
        """The loops around a block, outermost first, up to the block that holds it."""
        return self._call_native("get_loops", block)

    def get_child_blocks(self, block_or_loop: BlockLike | Loop) -> list[Block]:
        """The outermost blocks inside a block or a loop."""
        return self._call_native("get_child_blocks", block_or_loop)

    blocks_under = get_child_blocks

    def get_producers(self, block: BlockLike) -> list[Block]:
        return self._call_native("get_producers", block)

    def get_consumers(self, block: BlockLike) -> list[Block]:
        return self._call_native("get_consumers", block)

    def get_output_blocks(self, scope_block: BlockLike = "root") -> list[Block]:
        """The blocks of the root that write a parameter."""
        if scope_block not in ("root", self.root_block()):
            raise _make_argument_error(
                "get_output_blocks: the scope must be the root block; for others use get_child_blocks"
            )
        return self._call_native("get_output_blocks")

    def reads(self, block: BlockLike) -> list[Buffer]:
        """The buffers that a block reads, as `cache_read` numbers them."""
        return self._call_native("reads", block)

    def writes(self, block: BlockLike) -> list[Buffer]:
        """The buffers that a block writes, as `cache_write` numbers them."""
        return self._call_native("writes", block)

    def block_name(self, block: BlockLike) -> str:
        return self._call_native("block_name", block)

    def axis_kinds(self, block: BlockLike) -> str:
        """A letter for each axis of the block: S for spatial, R for a reduction, O for ordered."""
        return self._call_native("axis_kinds", block)

    def extent(self, loop: Loop) -> Any:
        """An int, or an `Expr` if it is symbolic."""
        return self._call_native("extent", loop)

    def split(
        self,
        loop: Loop,
        factors: Sequence[Extent | None],
        preserve_unit_iters: bool = True,
        disable_predication: bool = False,
    ) -> list[Loop]:
        """Replaces a loop by a nest with these extents. One may be `None`. Surplus iterations are guarded."""
        return self._call_native("split", loop, factors)

    def fuse(self, *loops: Loop, preserve_unit_iters: bool = True) -> Loop:
        """Replaces directly nested loops by one."""
        return self._call_native("fuse", loops)

    def flatten_loops(self, *loops: Loop) -> Loop:
        """Fuses loops, and addresses the buffers of their shape by the flat index."""
        return self._call_native("flatten_loops", loops)

    def reorder(self, *ordered_loops: Loop) -> None:
        """Puts loops of one nest in this order."""
        self._call_native("reorder", ordered_loops)

    def merge(self, *loops: Loop) -> Loop:
        """Runs the bodies of sibling loops of one extent under a single loop."""
        return self._call_native("merge", loops)

    def add_unit_loop(self, block_or_loop: BlockLike | Loop) -> Loop:
        return self._call_native("add_unit_loop", block_or_loop)

    def loop_partition(
        self, loop: Loop, factors: Sequence[Extent | None], preserve_unit_iters: bool = True
    ) -> list[Loop]:
        """Replaces a loop by consecutive loops with these extents. One may be `None`, for the rest."""
        return self._call_native("loop_partition", loop, factors)

    def parallel(self, loop: Loop) -> None:
        self._call_native("parallel", loop)

    def vectorize(self, loop: Loop) -> None:
        self._call_native("vectorize", loop)

    def unroll(self, loop: Loop) -> None:
        self._call_native("unroll", loop)

    def bind(self, loop: Loop, thread_axis: str) -> None:
        """Runs a loop along an axis of a GPU launch, such as `"threadIdx.x"`."""
        self._call_native("bind", loop, thread_axis)

    def prefetch(self, loop: Loop, buffer: Buffer, offset: Extent) -> None:
        """Starts each iteration by prefetching the element of `buffer` at flat index `offset`."""
        self._call_native("prefetch", loop, buffer, offset)

    def annotate(self, block_or_loop: BlockLike | Loop, ann_key: str, ann_val: Any) -> None:
        self._call_native("annotate", block_or_loop, ann_key, ann_val)

    def unannotate(self, block_or_loop: BlockLike | Loop, ann_key: str) -> None:
        self._call_native("unannotate", block_or_loop, ann_key)

    def compute_at(self, block: BlockLike, loop: Loop, preserve_unit_loops: bool = False, index: int = -1) -> None:
        """Moves a producer into a loop, to compute what one iteration reads."""
        _check_index("compute_at", index)
        self._call_native("compute_at", block, loop, preserve_unit_loops)

    def reverse_compute_at(
        self, block: BlockLike, loop: Loop, preserve_unit_loops: bool = False, index: int = -1
    ) -> None:
        """Moves a consumer into a loop, to consume what one iteration writes."""
        _check_index("reverse_compute_at", index)
        self._call_native("reverse_compute_at", block, loop, preserve_unit_loops)

    def move_block(self, block: BlockLike, loop: Loop, preserve_unit_loops: bool = False) -> None:
        """Either of those, without their demands on where the block's other producers and consumers are."""
        self._call_native("move_block", block, loop, preserve_unit_loops)

    def simple_compute_at(self, block: BlockLike, loop: Loop) -> None:
        """Lets a block share the loops down to `loop`, where its own leading loops have the same extents."""
        self._call_native("simple_compute_at", block, loop)

    def clone_producer(self, block: BlockLike, loop: Loop) -> Block:
        """Lets the statements in a loop read from their own copy of a producer."""
        return self._call_native("clone_producer", block, loop)

    def compute_inline(self, block: BlockLike) -> None:
        """Replaces each read of what a block writes by its expression."""
        self._call_native("compute_inline", block)

    def reverse_compute_inline(self, block: BlockLike) -> None:
        """Folds a block into the producer of the temporary that it reads."""
        self._call_native("reverse_compute_inline", block)

    def cache_read(self, block: BlockLike, read_buffer_index: BufferLike, storage_scope: str) -> Block:
        """Lets a block read an input from a copy. Returns the block that copies."""
        return self._call_native(
            "cache_read", block, _find_buffer_index(read_buffer_index, self.reads(block)), storage_scope
        )

    def cache_write(self, block: BlockLike, write_buffer_index: BufferLike, storage_scope: str) -> Block:
        """Lets a block write to a new buffer. Returns the block that copies it back."""
        return self._call_native(
            "cache_write", block, _find_buffer_index(write_buffer_index, self.writes(block)), storage_scope
        )

    def set_scope(self, block: BlockLike, buffer_index: BufferLike, storage_scope: str) -> None:
        self._call_native("set_scope", block, _find_buffer_index(buffer_index, self.writes(block)), storage_scope)

    def storage_align(self, block: BlockLike, buffer_index: BufferLike, axis: int, factor: int, offset: int) -> None:
        """Pads a temporary so that the stride of `axis` is `offset` more than a multiple of `factor`."""
        self._call_native(
            "storage_align", block, _find_buffer_index(buffer_index, self.writes(block)), axis, factor, offset
        )

    def transform_layout(
        self,
        block: BlockLike,
        buffer: tuple[Literal["read", "write"], int] | str | Buffer,
        index_map: Callable[..., Sequence[Extent] | Extent],
        pad_value: float | None = None,
    ) -> None:
        """Stores each element of a temporary at the indices that `index_map` gives for its old ones."""
        accessed = {("write", index): found for index, found in enumerate(self.writes(block))}
        accessed |= {("read", index): found for index, found in enumerate(self.reads(block))}
        buffer_key = next(
            (buffer_key for buffer_key, found in accessed.items() if buffer in (buffer_key, found, found.name)), None
        )
        if buffer_key is None:
            raise _make_argument_error(f"transform_layout: the block has no buffer {buffer!r}")
        old = [call_te("counter", f"i{axis}") for axis in range(accessed[buffer_key].ndim)]
        if not accepts_argument_count(index_map, len(old)):
            raise _make_argument_error(f"transform_layout: the map must take {len(old)} indices")
        self._call_native("transform_layout", block, buffer_key, (old, as_shape(index_map(*old))), pad_value)

    def rfactor(self, loop: Loop, factor_axis: int) -> Block:
        """Gives each iteration of a reduction loop a partial result. Returns the block that computes these."""
        return self._call_native("rfactor", loop, factor_axis)

    def decompose_reduction(self, block: BlockLike, loop: Loop) -> Block:
        """Moves a block's init into a block of its own just before `loop`, and returns that."""
        return self._call_native("decompose_reduction", block, loop)

    def blockize(self, target: Loop, preserve_unit_iters: bool = True) -> Block:
        """Wraps a loop in a new block, whose axes number the tiles that the loop covers."""
        return self._call_native("blockize", target)

    def tensorize(
        self, block_or_loop: BlockLike | Loop, tensor_intrin: Intrinsic, preserve_unit_iters: bool = True
    ) -> Block:
        """Replaces a tile that matches the intrinsic's description by its implementation."""
        return self._call_native("tensorize", block_or_loop, tensor_intrin)

    def sample_perfect_tile(
        self, loop: Loop, n: int, max_innermost_factor: int = 16, decision: Sequence[int] | None = None
    ) -> list[int]:
        """`n` random factors whose product is the loop's extent. A `max_innermost_factor` of -1 sets no limit."""
        limit = sys.maxsize if max_innermost_factor == -1 else max_innermost_factor
        return self._call_native("sample_perfect_tile", loop, n, limit, decision)

    def sample_categorical(self, candidates: Sequence[int], probs: Sequence[float], decision: int | None = None) -> int:
        return self._call_native("sample_categorical", candidates, probs, decision)


class Trace:
    """Steps that apply to any function of the same structure. It prints as a Python function that takes them."""

    def __init__(self, native: _native.Trace) -> None:
        self._native = native

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(_native.Trace(text))

    def to_json(self) -> str:
        return self._native.to_json()

    def apply(self, schedule: Schedule) -> None:
        """Applies all the steps, each checked as usual, or else none of them."""
        self._native.apply(schedule._native)

    def __str__(self) -> str:
        return str(self._native)
