//! Assigns buffers to the workspace, a block's shared memory, or a thread's local memory.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tilery_base::abi::ALIGNMENT;
use tilery_base::gpu::Gpu;
use tilery_ir::analysis::Allocation;
use tilery_ir::tree::remap_accesses;
use tilery_ir::{Buffer, Func, Index, Loop, Scope, Stmt, StrideAlignment, Var};

use super::grid::Grid;
use super::node::{
    Node, PerAxis, StoreMode, collect_phases, find_accessed_buffers, find_read_buffers, map_stmts, to_stmts,
};
use crate::Error;
use crate::lower::{BufferLayout, StorageLocation};

/// The bytes across all the banks of shared memory.
pub const BANK_ROW_BYTES: i64 = 128;
const MAX_LOCAL_BYTES_PER_THREAD: i64 = 256 << 10;

/// The temporaries that are private to each block.
pub type BlockTemporaries = BTreeMap<Buffer, TemporaryInfo>;

#[derive(Clone, Default)]
pub struct TemporaryInfo {
    /// The loops of which each iteration may have its own copy, outermost first.
    pub enclosing_loops: Vec<Var>,
    /// The indices and extents of the axes that distinguish simultaneously live copies.
    pub copy_axes: Vec<(Index, i64)>,
    /// Whether each thread's elements are private to it.
    pub is_private: bool,
    /// For a private buffer that lowering created: the axes along which all threads hold the same value.
    pub uniform_axes: Option<PerAxis<bool>>,
}

pub fn is_fragment(buffer: &Buffer) -> bool {
    matches!(buffer.scope(), Scope::Fragment | Scope::Accumulator)
}

/// Returns a buffer like `old` with another `shape`, which may have more leading axes.
pub fn reshape_buffer(old: &Buffer, shape: Vec<Index>) -> Buffer {
    let shifted = |x: &StrideAlignment| StrideAlignment { axis: x.axis + shape.len() - old.rank(), ..*x };
    let alignments = old.alignments().iter().map(shifted).collect();
    Buffer::with_storage(old.name(), old.dtype(), shape, old.scope(), alignments)
}

/// Adds leading `axes` to a temporary, which are accessed at the given indices.
pub fn add_leading_axes(
    nodes: &[Node],
    temps: &mut BlockTemporaries,
    old: &Buffer,
    axes: &[(Index, i64)],
) -> (Vec<Node>, Buffer) {
    let (leading_index, extents): (Vec<Index>, Vec<Index>) =
        axes.iter().map(|(leading_index, extent)| (leading_index.clone(), (*extent).into())).unzip();
    let new = reshape_buffer(old, [&extents, old.shape()].concat());
    let temp = temps.remove(old).unwrap_or_default();
    temps.insert(new.clone(), temp);
    let remap =
        |buffer: &Buffer, indices: &[Index]| (buffer == old).then(|| (new.clone(), [&leading_index, indices].concat()));
    (map_stmts(nodes, &|stmt| remap_accesses(stmt, &remap)), new)
}

/// Declares a private temporary that needs no analysis.
pub fn declare_register_buffer(
    temps: &mut BlockTemporaries,
    name: &str,
    dtype: tilery_ir::DType,
    count: i64,
    uniform_axes: PerAxis<bool>,
) -> Buffer {
    let buffer = Buffer::with_storage(name, dtype, vec![count.into()], Scope::Local, Vec::new());
    temps.insert(
        buffer.clone(),
        TemporaryInfo { is_private: true, uniform_axes: Some(uniform_axes), ..TemporaryInfo::default() },
    );
    buffer
}

/// The region of a temporary that is live at one time.
struct LiveRegion {
    buffer: Buffer,
    origin: Vec<Index>,
    /// The loop of its allocation scope, and the loops around that.
    enclosing_loops: Vec<Var>,
}

pub struct MemoryPlanner<'a> {
    gpu: &'a Gpu,
    live_regions: FxHashMap<Buffer, LiveRegion>,
    /// The parameters, and the temporaries that blocks share.
    global: FxHashMap<Buffer, StorageLocation>,
    pub workspace_bytes: Index,
}

impl<'a> MemoryPlanner<'a> {
    pub fn new(func: &Func, allocations: Vec<Allocation>, gpu: &'a Gpu) -> MemoryPlanner<'a> {
        let live_region = |Allocation { buffer, scope_loop, origin, extents }| {
            let enclosing_loops =
                scope_loop.and_then(|scope_loop| find_enclosing_loops(&func.body, &scope_loop)).unwrap_or_default();
            let live_region = LiveRegion { buffer: reshape_buffer(&buffer, extents), origin, enclosing_loops };
            (buffer, live_region)
        };
        let global = func
            .params
            .iter()
            .enumerate()
            .map(|(param_index, param)| (param.clone(), StorageLocation::Param(param_index)))
            .collect();
        MemoryPlanner {
            gpu,
            live_regions: allocations.into_iter().map(live_region).collect(),
            global,
            workspace_bytes: Index::ZERO,
        }
    }

    pub fn get_compacted_buffer(&self, buffer: &Buffer) -> Buffer {
        self.live_regions.get(buffer).map_or(buffer, |live_region| &live_region.buffer).clone()
    }

    /// Compacts each temporary in `stmts` to its live region. Also returns those that are private to a block.
    pub fn compact_buffers(&mut self, stmts: &[Stmt], grid: &Grid) -> Result<(Vec<Stmt>, BlockTemporaries), Error> {
        let mut temps = BlockTemporaries::new();
        for old in find_accessed_buffers(stmts) {
            let Some(LiveRegion { buffer, enclosing_loops, .. }) = self.live_regions.get(&old) else { continue };
            let owner_loops: Vec<&Loop> =
                grid.loops.iter().copied().filter(|x| enclosing_loops.contains(&x.var)).collect();
            if !owner_loops.is_empty() && grid.loops[owner_loops.len()..].iter().all(|x| x.extent.is_const(1)) {
                temps.insert(
                    buffer.clone(),
                    TemporaryInfo { enclosing_loops: enclosing_loops.clone(), ..TemporaryInfo::default() },
                );
            } else if buffer.scope() != Scope::Global {
                return Err(Error::Schedule(format!(
                    "{} is {}, but its values may pass between GPU blocks; compute it inside the loops bound to \
                     blockIdx, or make it global",
                    buffer.name(),
                    buffer.scope()
                )));
            } else if !self.global.contains_key(buffer) {
                let location = reserve_workspace(&mut self.workspace_bytes, buffer, &owner_loops);
                self.global.insert(buffer.clone(), location);
            }
        }
        let remap = |buffer: &Buffer, indices: &[Index]| {
            let LiveRegion { buffer, origin, .. } = self.live_regions.get(buffer)?;
            Some((buffer.clone(), indices.iter().zip(origin).map(|(index, origin)| index - origin).collect()))
        };
        Ok((stmts.iter().map(|stmt| remap_accesses(stmt, &remap)).collect(), temps))
    }

    /// Returns the location of each buffer that the launch uses, and the bytes of shared memory.
    pub fn assign_locations(
        &mut self,
        body: &[Node],
        temps: &BlockTemporaries,
        grid: &Grid,
    ) -> Result<(Vec<(Buffer, StorageLocation)>, i64), Error> {
        let matrices =
            collect_phases(body).into_iter().filter(|phase| matches!(phase.mode, StoreMode::LoadMatrices { .. }));
        let ldmatrix_sources: Vec<Buffer> = matrices.flat_map(|phase| find_read_buffers(&phase.stmts)).collect();
        let mut buffers = find_accessed_buffers(&to_stmts(body));
        // Buffers of shared scope come first. Others get shared memory only while two blocks still fit a
        // multiprocessor.
        buffers.sort_by_key(|buffer| buffer.scope() != Scope::Shared);
        let (mut locations, mut shared, mut private) = (Vec::new(), 0i64, 0i64);
        for buffer in buffers {
            let bytes = compute_buffer_bytes(&buffer).as_const();
            let fits = bytes.is_some_and(|bytes| shared.saturating_add(bytes) <= self.gpu.shared_bytes as i64 / 2);
            let location = match (temps.get(&buffer), bytes) {
                (None, _) => self.global[&buffer].clone(),
                (Some(temp), _) if !temp.is_private && buffer.scope() == Scope::Global && !fits => {
                    reserve_workspace(&mut self.workspace_bytes, &buffer, &grid.loops)
                }
                (Some(_), None) => {
                    let (name, scope, shape) = (buffer.name(), buffer.scope(), buffer.shape());
                    return Err(Error::Schedule(format!(
                        "{name} is {scope}, but the part in use at once, {shape:?}, has no constant bound"
                    )));
                }
                (Some(temp), Some(bytes)) if temp.is_private => {
                    private = private.saturating_add(bytes);
                    StorageLocation::Stack
                }
                (Some(_), Some(bytes)) => {
                    let (offset, bank_row_count) = (shared, (bytes + BANK_ROW_BYTES - 1) / BANK_ROW_BYTES);
                    shared = shared.saturating_add(bank_row_count * BANK_ROW_BYTES);
                    StorageLocation::Shared {
                        offset,
                        swizzled_row_bytes: compute_swizzled_row_bytes(&buffer)
                            .filter(|_| ldmatrix_sources.contains(&buffer)),
                    }
                }
            };
            locations.push((buffer, location));
        }
        let limits = [
            ("shared memory for a block", shared, self.gpu.shared_bytes as i64),
            ("local memory for a thread", private, MAX_LOCAL_BYTES_PER_THREAD),
        ];
        match limits.into_iter().find(|(_, required_bytes, max_bytes)| required_bytes > max_bytes) {
            Some((resource, required_bytes, max_bytes)) => Err(Error::Schedule(format!(
                "the schedule needs {required_bytes} bytes of {resource}, but the limit is {max_bytes}; use smaller tiles"
            ))),
            None => Ok((locations, shared)),
        }
    }
}

fn compute_buffer_bytes(buffer: &Buffer) -> Index {
    (&BufferLayout::from_buffer(buffer, None).flat.shape()[0] * buffer.dtype().byte_width()).clamp_min(0)
}

/// Reserves workspace for `buffer`, with a copy for each iteration of `owner_loops`.
fn reserve_workspace(workspace_bytes: &mut Index, buffer: &Buffer, owner_loops: &[&Loop]) -> StorageLocation {
    let (indices, extents): (Vec<Index>, Vec<Index>) =
        owner_loops.iter().map(|x| ((&x.var).into(), x.extent.clamp_min(0))).unzip();
    let bytes = compute_buffer_bytes(buffer).div_ceil(ALIGNMENT) * ALIGNMENT;
    let offset = &*workspace_bytes + Index::flatten(&indices, &extents) * &bytes;
    *workspace_bytes = &*workspace_bytes + extents.iter().product::<Index>() * bytes;
    StorageLocation::Workspace(offset)
}

/// Returns the bytes of a row, if eight rows would have bank conflicts and are not padded.
fn compute_swizzled_row_bytes(buffer: &Buffer) -> Option<i64> {
    let bytes = buffer.shape().last()?.as_const()? * buffer.dtype().byte_width() as i64;
    (buffer.alignments().is_empty() && bytes >= 32 && bytes.count_ones() == 1).then_some(bytes)
}

/// Finds the loops down to `scope_loop`, inclusive.
fn find_enclosing_loops<'a>(stmts: impl IntoIterator<Item = &'a Stmt>, scope_loop: &Var) -> Option<Vec<Var>> {
    stmts.into_iter().find_map(|stmt| {
        let loop_vars: Vec<Var> = if let Stmt::Loop(x) = stmt { vec![x.var.clone()] } else { Vec::new() };
        let inner = if loop_vars.contains(scope_loop) {
            Vec::new()
        } else {
            find_enclosing_loops(stmt.iter_children().collect::<Vec<_>>(), scope_loop)?
        };
        Some([loop_vars, inner].concat())
    })
}
