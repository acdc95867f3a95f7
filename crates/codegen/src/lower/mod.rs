//! Lowers blocks and logical buffers to loops over flat memory.

mod flatten;
mod legalize;
mod simplify;
mod storage;
mod tails;
mod transpose;
mod unroll;
mod vectorize;

pub use flatten::{flatten_stmts, wrap_in_guard};
pub use legalize::legalize_op;
use simplify::simplify_stmts;
pub use storage::{BufferLayout, StorageLocation, StoragePlan};
pub use tails::VersioningPolicy;
use tilery_base::Target;
use tilery_ir::{Buffer, Constraints, DType, Func, Index, Stmt, Var};
pub use unroll::{MAX_UNROLLED_CODE_SIZE, estimate_code_size};
pub use vectorize::{get_identity_element, has_local, match_accumulation};

/// A function with one-dimensional buffers and no blocks. Its loops are serial, parallel (never nested) or
/// vectorized (never nested, and of constant extent).
pub struct LoweredFunc {
    pub sizes: Vec<Var>,
    pub buffers: Vec<(Buffer, StorageLocation)>,
    pub body: Vec<Stmt>,
    pub workspace_bytes: Index,
    pub scratch_bytes: Index,
}

pub fn lower_for_cpu(func: &Func, target: &Target) -> LoweredFunc {
    let storage = StoragePlan::from_func(func);
    let body = flatten_stmts(&func.body, &storage, target.get_lane_count(DType::F32) as i64, Constraints::default());
    let (body, tiles) = simplify_and_unroll(&body, &Constraints::new_shallow(), VersioningPolicy::AllGuards);
    LoweredFunc {
        sizes: func.sizes.clone(),
        buffers: storage
            .collect_locations()
            .into_iter()
            .chain(tiles.into_iter().map(|tile| (tile, StorageLocation::Stack)))
            .collect(),
        body,
        workspace_bytes: storage.workspace_bytes,
        scratch_bytes: storage.scratch_bytes,
    }
}

/// Removes redundant guards from flat statements and unrolls their tiles. Also returns the stack buffers it added.
pub fn simplify_and_unroll(
    body: &[Stmt],
    constraints: &Constraints,
    policy: VersioningPolicy,
) -> (Vec<Stmt>, Vec<Buffer>) {
    let (body, tiles) = tails::version_and_unroll_tiles(&simplify_stmts(body, constraints), constraints, policy);
    (vectorize::make_extents_uniform(&body, None), tiles)
}
