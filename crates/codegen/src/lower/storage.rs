//! Assigns each buffer a storage location and a flat layout.

use rustc_hash::FxHashMap;
use tilery_base::abi::ALIGNMENT;
use tilery_ir::analysis::{Allocation, plan_allocations};
use tilery_ir::{Buffer, Func, Index, LoopKind, Stmt, Var};

/// A buffer of at most this size goes on the stack, where LLVM promotes it to registers if its indices are constant.
const MAX_STACK_BUFFER_BYTES: i64 = 4 << 10;
const MAX_STACK_BYTES: i64 = 128 << 10;

#[derive(Clone)]
pub enum StorageLocation {
    Param(usize),
    Stack,
    /// At this byte offset in the memory that all threads share.
    Workspace(Index),
    /// At this byte offset in each thread's own memory.
    Scratch(Index),
    /// At this byte offset in a GPU block's shared memory. With `swizzled_row_bytes`, the 16-byte chunks of each row
    /// are permuted by the row index, so that a column of chunks spans all the banks.
    Shared {
        offset: i64,
        swizzled_row_bytes: Option<i64>,
    },
}

/// The mapping from a buffer's indices to an offset in a flat buffer.
pub struct BufferLayout {
    pub flat: Buffer,
    pub scope_loop: Option<Var>,
    origin: Vec<Index>,
    strides: Vec<Index>,
    location: StorageLocation,
}

#[derive(Default)]
pub struct StoragePlan {
    pub layouts: FxHashMap<Buffer, BufferLayout>,
    pub workspace_bytes: Index,
    pub scratch_bytes: Index,
}

impl BufferLayout {
    fn new(allocation: Allocation) -> BufferLayout {
        let Allocation { buffer, scope_loop, origin, extents } = allocation;
        let mut strides = vec![Index::ONE; extents.len()];
        let mut span = Index::ONE;
        for (axis, extent) in extents.iter().enumerate().rev() {
            if let Some(required) = buffer.alignments().iter().find(|alignment| alignment.axis == axis) {
                span = &span + (-&span + required.offset) % required.factor;
            }
            strides[axis] = span.clone();
            span = span * extent;
        }
        let flat = Buffer::new(buffer.name(), buffer.dtype(), vec![span]);
        BufferLayout { flat, scope_loop, origin, strides, location: StorageLocation::Stack }
    }

    /// The layout of the whole of `buffer`.
    pub fn from_buffer(buffer: &Buffer, scope_loop: Option<Var>) -> BufferLayout {
        let (origin, extents) = (vec![Index::ZERO; buffer.rank()], buffer.shape().to_vec());
        BufferLayout::new(Allocation { buffer: buffer.clone(), scope_loop, origin, extents })
    }

    pub fn with_location(self, location: StorageLocation) -> BufferLayout {
        BufferLayout { location, ..self }
    }

    /// `simplify` receives each index before it is scaled by its stride, where the most terms can cancel.
    pub fn compute_offset(&self, indices: &[Index], simplify: impl Fn(&Index) -> Index) -> Index {
        let axes = indices.iter().zip(&self.origin).zip(&self.strides);
        axes.map(|((index, origin), stride)| simplify(&(index - origin)) * stride).sum()
    }
}

impl StoragePlan {
    pub fn from_func(func: &Func) -> StoragePlan {
        let mut storage = StoragePlan::default();
        for (param_index, param) in func.params.iter().enumerate() {
            let buffer = Buffer::new(param.name(), param.dtype(), param.shape().to_vec());
            storage.layouts.insert(
                param.clone(),
                BufferLayout::from_buffer(&buffer, None).with_location(StorageLocation::Param(param_index)),
            );
        }
        let mut tasks: Vec<ParallelTask> = Vec::new();
        func.body.iter().for_each(|stmt| ParallelTask::collect_tasks(stmt, &mut tasks));
        let mut stack_bytes = 0;
        for allocation in plan_allocations(func) {
            let buffer = allocation.buffer.clone();
            let mut layout = BufferLayout::new(allocation);
            let bytes =
                (&layout.flat.shape()[0] * buffer.dtype().byte_width()).clamp_min(0).div_ceil(ALIGNMENT) * ALIGNMENT;
            let is_shared = tasks.iter().any(|task| task.buffers.contains(&buffer));
            let owner = tasks
                .iter_mut()
                .find(|task| layout.scope_loop.as_ref().is_some_and(|scope_loop| task.loops.contains(scope_loop)));
            let stack_buffer_bytes =
                bytes.as_const().filter(|bytes| *bytes <= MAX_STACK_BUFFER_BYTES.min(MAX_STACK_BYTES - stack_bytes));
            let reserve = |used: &mut Index| std::mem::replace(used, &*used + &bytes);
            match (stack_buffer_bytes, owner) {
                (Some(bytes), owner) if owner.is_some() || !is_shared => stack_bytes += bytes,
                (_, Some(task)) => layout.location = StorageLocation::Scratch(reserve(&mut task.scratch_bytes)),
                (_, None) => layout.location = StorageLocation::Workspace(reserve(&mut storage.workspace_bytes)),
            }
            storage.layouts.insert(buffer, layout);
        }
        storage.scratch_bytes =
            tasks.iter().fold(Index::ZERO, |max_bytes, task| max_bytes.clamp_min(&task.scratch_bytes));
        storage
    }

    /// The flat buffers and their locations, in a deterministic order.
    pub fn collect_locations(&self) -> Vec<(Buffer, StorageLocation)> {
        let mut locations: Vec<_> =
            self.layouts.values().map(|layout| (layout.flat.clone(), layout.location.clone())).collect();
        locations.sort_by(|a, b| a.0.cmp(&b.0));
        locations
    }
}

/// An outermost parallel loop.
#[derive(Default)]
struct ParallelTask {
    loops: Vec<Var>,
    buffers: Vec<Buffer>,
    scratch_bytes: Index,
}

impl ParallelTask {
    fn collect_tasks(stmt: &Stmt, tasks: &mut Vec<ParallelTask>) {
        if !matches!(stmt, Stmt::Loop(x) if x.kind == LoopKind::Parallel) {
            return stmt.iter_children().for_each(|child| ParallelTask::collect_tasks(child, tasks));
        }
        let mut task = ParallelTask { buffers: collect_accessed_buffers(stmt), ..ParallelTask::default() };
        stmt.walk(&mut |stmt| {
            if let Stmt::Loop(x) = stmt {
                task.loops.push(x.var.clone());
            }
        });
        tasks.push(task);
    }
}

/// The buffers that `stmt` reads or writes.
fn collect_accessed_buffers(stmt: &Stmt) -> Vec<Buffer> {
    let mut buffers = Vec::new();
    stmt.walk(&mut |stmt| {
        let stored = if let Stmt::Store(store) = stmt { Some(&store.buffer) } else { None };
        for buffer in
            stmt.get_expr().iter().flat_map(|expr| expr.collect_loads()).map(|(buffer, _)| buffer).chain(stored)
        {
            if !buffers.contains(buffer) {
                buffers.push(buffer.clone());
            }
        }
    });
    buffers
}
