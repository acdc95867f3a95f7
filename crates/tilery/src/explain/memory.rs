//! The memory plan, as executed by the profiled run.

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::compiler::Compilation;
use crate::profile::{ExtentEvaluator, Profile};

#[derive(Serialize)]
pub struct MemoryPlan {
    arena_bytes: usize,
    allocations: Vec<Allocation>,
}

/// A byte range of the arena that is live from launch `first` through launch `last` of the profile.
#[derive(Serialize)]
struct Allocation {
    /// A tensor's. A kernel's workspace has none.
    name: Option<String>,
    offset: usize,
    bytes: i64,
    first: usize,
    last: usize,
}

pub fn build_memory_plan(compilation: &Compilation, profile: &Profile) -> MemoryPlan {
    let (mut allocations, mut latest_by_offset) = (Vec::<Allocation>::new(), FxHashMap::default());
    let calls = || profile.launches.iter().map(|launch| &launch.first_call);
    for (launch_index, (call, launch)) in calls().zip(&profile.launches).enumerate() {
        let new = |name, offset, bytes| Allocation { name, offset, bytes, first: launch_index, last: launch_index };
        let func = &compilation.record.launches[call.launch].func;
        for (param, offset) in func.params.iter().zip(&call.arena_offsets) {
            let bytes = ExtentEvaluator { func, call }.compute_byte_count(param);
            // An empty tensor may share its offset with the next.
            let Some(offset) = offset.filter(|_| bytes > 0) else { continue };
            if func.writes_buffer(param) {
                latest_by_offset.insert(offset, allocations.len());
                allocations.push(new(Some(param.name().into()), offset, bytes));
            } else if let Some(&allocation) = latest_by_offset.get(&offset) {
                allocations[allocation].last = launch_index;
            }
        }
        let built = &compilation.record.kernels.distinct[launch.kernel];
        let workspace = ExtentEvaluator { func: &built.func, call }.evaluate_extent(&built.compiled.workspace_bytes);
        allocations.extend((workspace > 0).then(|| new(None, call.workspace_offset, workspace)));
    }
    MemoryPlan { arena_bytes: calls().map(|call| call.arena_bytes).max().unwrap_or(0), allocations }
}
