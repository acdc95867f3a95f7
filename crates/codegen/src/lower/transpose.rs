//! Transposes a square tile in registers, so that a strided read becomes contiguous loads.

use tilery_ir::{Buffer, ExprKind, Index, Loop, LoopKind, Stmt, Store};

/// Rewrites `rows`, an unrolled loop around a vectorized loop of the same extent. Each read that is contiguous along
/// `rows` and strided along the lanes goes through a new buffer, which is added to `tiles`. Reading a column of that
/// buffer takes a few shuffles.
pub fn transpose_in_registers(rows: &Loop, tiles: &mut Vec<Buffer>) -> Option<Vec<Stmt>> {
    let [Stmt::Loop(lanes)] = &rows.body[..] else { return None };
    let ([Stmt::Store(store)], LoopKind::Vectorized) = (&lanes.body[..], lanes.kind) else { return None };
    let tile_size = rows
        .extent
        .as_const()
        .filter(|tile_size| matches!(tile_size, 4 | 8 | 16) && lanes.extent.is_const(*tile_size))?;
    let mut is_unconditional = true;
    store.value.walk(&mut |node| {
        is_unconditional &= !matches!(node.kind(), ExprKind::IfThenElse(_)) && node.as_binder().is_none()
    });

    let mut stmts = Vec::new();
    let value = store.value.map_loads(&mut |buffer, indices| {
        let (row_stride, lane_stride) =
            (indices[0].decompose_linear(&rows.var)?.0, indices[0].decompose_linear(&lanes.var)?.0);
        let has_large_stride = lane_stride.as_const().is_none_or(|stride| stride.abs() > 4);
        if !is_unconditional
            || *buffer == store.buffer
            || tiles.contains(buffer)
            || !row_stride.is_const(1)
            || !has_large_stride
        {
            return None;
        }
        let (tile, offset) = (
            Buffer::new("tile", buffer.dtype(), vec![Index::from(tile_size * tile_size)]),
            &lanes.var * tile_size + &rows.var,
        );
        let copy = Store { buffer: tile.clone(), indices: vec![offset.clone()], value: buffer.at(indices) };
        let row = Loop { kind: LoopKind::Vectorized, body: vec![copy.into()], ..rows.clone() };
        stmts.push(Loop { kind: LoopKind::Unrolled, body: vec![row.into()], ..Loop::clone(lanes) }.into());
        tiles.push(tile.clone());
        Some(tile.at([offset]))
    });
    let lanes = Loop { body: vec![Store { value, ..Store::clone(store) }.into()], ..Loop::clone(lanes) };
    (!stmts.is_empty()).then(|| [stmts, vec![Loop { body: vec![lanes.into()], ..rows.clone() }.into()]].concat())
}
