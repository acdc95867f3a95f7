//! The loops of a stage by their roles, and primitives over loops that may be absent.

use tilery_ir::te::descriptor::RegisterTile;
use tilery_ir::{BlockId, Index, Var};
use tilery_schedule::{Result, Schedule};

#[derive(Clone, Copy, PartialEq)]
pub enum AxisRole {
    Batch,
    /// A batch axis whose loop goes inside that over blocks of rows, as the groups of a convolution do.
    Group,
    /// All such axes are fused into one loop.
    Row,
    /// All such axes are fused into one loop, which is vectorized.
    Column,
    /// `index / step % size` selects an expression of a transform, and the rest of the index is part of the row.
    Selector {
        step: i64,
        size: i64,
    },
}

/// Perfectly nested loops, in the order of the fields.
pub struct LoopNest {
    pub batch: Vec<Var>,
    pub rows: Option<Var>,
    pub selectors: Vec<Var>,
    pub columns: Option<Var>,
}

impl LoopNest {
    /// Splits, reorders and fuses the innermost loops of `block`, one for each of `roles`.
    pub fn from_roles(s: &mut Schedule, block: &BlockId, roles: &[AxisRole]) -> Result<LoopNest> {
        let (mut batch, mut rows, mut selectors, mut columns) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (var, role) in get_inner_loops(s, block, roles.len())?.into_iter().zip(roles) {
            match *role {
                AxisRole::Batch | AxisRole::Group => batch.push(var),
                AxisRole::Row => rows.push(var),
                AxisRole::Column => columns.push(var),
                AxisRole::Selector { step: 1, size } if s.extent(&var)?.is_const(size) => selectors.push(var),
                AxisRole::Selector { step, size } => {
                    let [tile, selector, phase] = split_loop(s, &var, [None, Some(size), Some(step)])?;
                    rows.extend([tile, phase]);
                    selectors.push(selector);
                }
            }
        }
        reorder_loops(s, batch.iter().chain(&rows).chain(&selectors).chain(&columns))?;
        Ok(LoopNest { batch, rows: fuse_loops(s, rows)?, selectors, columns: fuse_loops(s, columns)? })
    }
}

/// The innermost `count` loops around `block`.
pub fn get_inner_loops(s: &Schedule, block: &BlockId, count: usize) -> Result<Vec<Var>> {
    let mut loops = s.get_loops(block)?;
    Ok(loops.split_off(loops.len() - count))
}

/// Loops of these extents. That which is `None` is inferred.
pub fn split_loop<const N: usize>(s: &mut Schedule, var: &Var, extents: [Option<i64>; N]) -> Result<[Var; N]> {
    let loops = s.split(var, &extents.map(|extent| extent.map(Index::from)))?;
    Ok(loops.try_into().expect("split returns a loop for each extent"))
}

/// The loop over tiles of `tile_extent` and the loop within one. An absent loop gives neither.
pub fn tile_loop(s: &mut Schedule, var: Option<&Var>, tile_extent: i64) -> Result<[Option<Var>; 2]> {
    let Some(var) = var else { return Ok([None, None]) };
    Ok(split_loop(s, var, [None, Some(tile_extent)])?.map(Some))
}

pub fn fuse_loops(s: &mut Schedule, mut loops: Vec<Var>) -> Result<Option<Var>> {
    if loops.len() > 1 { s.fuse(&loops).map(Some) } else { Ok(loops.pop()) }
}

pub fn reorder_loops<'a>(s: &mut Schedule, loops: impl IntoIterator<Item = &'a Var>) -> Result<()> {
    let loops: Vec<Var> = loops.into_iter().cloned().collect();
    if loops.len() > 1 { s.reorder(&loops) } else { Ok(()) }
}

/// Unrolls and vectorizes the loops within `tile`.
pub fn unroll_register_tile(
    s: &mut Schedule,
    rows: Option<&Var>,
    columns: Option<&Var>,
    tile: RegisterTile,
) -> Result<()> {
    if let Some(columns) = columns {
        let [vectors, lanes] = split_loop(s, columns, [Some(tile.vector_count), Some(tile.lane_count)])?;
        s.vectorize(&lanes)?;
        s.unroll(&vectors)?;
    }
    rows.into_iter().try_for_each(|rows| s.unroll(rows))
}

/// Applies all of `steps` or none, and returns whether it did.
pub fn try_steps(s: &mut Schedule, steps: impl FnOnce(&mut Schedule) -> Result<()>) -> bool {
    let mut candidate = s.clone();
    steps(&mut candidate).map(|()| *s = candidate).is_ok()
}
