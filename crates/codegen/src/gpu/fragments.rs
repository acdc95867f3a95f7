//! Tensor cores: buffers that are distributed over the lanes of a warp, and the instructions on them.
//!
//! The last two axes of such a buffer are divided into tiles of eight rows. Lane `l` holds row `l / 4` of each tile,
//! and of that row the `l % 4`th segment of columns. A segment is one 32-bit word of a fragment, or two elements of an
//! accumulator.

use tilery_base::gpu::WARP_SIZE;
use tilery_ir::tree::substitute_vars;
use tilery_ir::{
    BinaryOp, Block, Buffer, Dimension, Expr, ExprKind, Index, Loop, LoopKind, Scope, Stmt, Store, Thread, Var,
};

use super::context::{PhaseContext, PhaseSplitError};
use super::memory::{declare_register_buffer, is_fragment};
use super::node::{Node, StoreMode};
use super::rewrite::{build_loop, build_store, get_guard_cond, get_thread_axis, is_parallel_nest};
use crate::lower::{BufferLayout, wrap_in_guard};

const TILE_ROWS: i64 = 8;
const SEGMENTS_PER_ROW: i64 = 4;
const MATRIX_ROW_BYTES: i64 = 16;

fn get_segment_length(buffer: &Buffer) -> i64 {
    if buffer.scope() == Scope::Accumulator { 2 } else { (4 / buffer.dtype().byte_width() as i64).max(1) }
}

/// The order in which an instruction numbers a 2×2 group of tiles.
#[derive(Clone, Copy)]
enum TileOrder {
    ColumnMajor,
    RowMajor,
}

impl TileOrder {
    fn compute_tile_coordinates(self, [row, column]: &[Index; 2], tile_index: &Index) -> [Index; 2] {
        match self {
            TileOrder::ColumnMajor => [row + tile_index % 2, column + tile_index / 2],
            TileOrder::RowMajor => [row + tile_index / 2, column + tile_index % 2],
        }
    }
}

/// Collects the buffers that are the B operand of a matrix instruction.
pub fn collect_b_operands(stmts: &[Stmt]) -> Vec<Buffer> {
    let mut b_operands = Vec::new();
    let mut visit = |stmt: &Stmt| {
        if let Stmt::Block(block) = stmt {
            let nest = block.body.first().and_then(LoopNest::from_stmt);
            b_operands.extend(nest.and_then(|nest| Some(nest.store.value.collect_loads().last()?.0.clone())));
        }
    };
    stmts.iter().for_each(|stmt| stmt.walk(&mut visit));
    b_operands
}

/// Loops and guards around one store.
struct LoopNest<'a> {
    loops: Vec<&'a Loop>,
    has_guards: bool,
    store: &'a Store,
}

/// An access whose last two indices are the start of a tile plus two loops of the nest.
#[derive(Clone, Copy)]
struct TileAccess<'a> {
    buffer: &'a Buffer,
    indices: &'a [Index],
    rows: &'a Loop,
    columns: &'a Loop,
}

impl<'a> LoopNest<'a> {
    fn from_stmt(mut stmt: &'a Stmt) -> Option<LoopNest<'a>> {
        let (mut loops, mut has_guards) = (Vec::new(), false);
        loop {
            let body = match stmt {
                Stmt::Store(store) => return Some(LoopNest { loops, has_guards, store }),
                Stmt::Loop(x) if get_thread_axis(x.kind).is_none() => &x.body,
                Stmt::If(x) if get_guard_cond(stmt).is_some() && x.otherwise.is_empty() => &x.then,
                _ => return None,
            };
            let [only] = &body[..] else { return None };
            match stmt {
                Stmt::Loop(x) => loops.push(&**x),
                _ => has_guards = true,
            }
            stmt = only;
        }
    }

    fn match_tile_access(&self, buffer: &'a Buffer, indices: &'a [Index]) -> Option<TileAccess<'a>> {
        let [.., row, column] = indices else { return None };
        let find_tile_loop = |index: &Index, tile_extent: i64| {
            let is_tile_aligned = |x: &&Loop| (index - &x.var).exact_div(&tile_extent.into()).is_some();
            self.loops.iter().copied().find(is_tile_aligned)
        };
        let (rows, columns) =
            (find_tile_loop(row, TILE_ROWS)?, find_tile_loop(column, SEGMENTS_PER_ROW * get_segment_length(buffer))?);
        (is_fragment(buffer) && rows.var != columns.var).then_some(TileAccess { buffer, indices, rows, columns })
    }
}

impl TileAccess<'_> {
    fn get_tile_column_count(&self) -> i64 {
        SEGMENTS_PER_ROW * get_segment_length(self.buffer)
    }

    /// The loops' values at element `step` of the lane's segment in a tile.
    fn compute_lane_bindings(&self, lane: &Var, [row, column]: [Index; 2], step: &Var) -> [(Var, Index); 2] {
        let column =
            column * self.get_tile_column_count() + lane % SEGMENTS_PER_ROW * get_segment_length(self.buffer) + step;
        [(self.rows.var.clone(), row * TILE_ROWS + lane / SEGMENTS_PER_ROW), (self.columns.var.clone(), column)]
    }

    /// Copies the lane's segments of a block of tiles to `registers`, or from them if `is_write_back`.
    fn build_register_copies(
        &self,
        lane: &Var,
        first: &[Index; 2],
        registers: &Buffer,
        is_write_back: bool,
        order: TileOrder,
    ) -> Vec<Stmt> {
        let length = get_segment_length(self.buffer);
        let copy = |segment: i64| {
            let step = Var::new("step");
            let values =
                self.compute_lane_bindings(lane, order.compute_tile_coordinates(first, &segment.into()), &step);
            let (buffer_indices, register_indices) = (self.indices.to_vec(), vec![&step + segment * length]);
            let copy = match is_write_back {
                true => build_store(self.buffer, buffer_indices, registers.at(register_indices)),
                false => build_store(registers, register_indices, self.buffer.at(buffer_indices)),
            };
            build_loop(LoopKind::Vectorized, &step, length, substitute_vars(&[copy], &values))
        };
        (0..registers.shape()[0].constant_term() / length).map(copy).collect()
    }
}

impl PhaseContext<'_> {
    /// Returns `None` unless `stmt` is a matrix instruction, or a nest over whole tiles outside any lane loop.
    pub fn try_distribute_over_lanes(&self, stmt: &Stmt) -> Result<Option<Vec<Node>>, PhaseSplitError> {
        let is_in_lane_loop = self
            .thread_loops
            .iter()
            .any(|x| get_thread_axis(x.kind) == Some(0) && self.has_lane_varying_write(x, stmt));
        let lanes = Loop {
            kind: LoopKind::Bound(Thread::Thread(Dimension::X)),
            ..Loop::new_serial(Var::new("lane"), WARP_SIZE.into(), vec![])
        };
        if let Stmt::Block(block) = stmt {
            let nodes =
                self.enter_thread_loop(&lanes)?.try_lower_to_mma(block, &lanes.var).filter(|_| !is_in_lane_loop);
            return nodes.map(Some).ok_or_else(|| {
                PhaseSplitError::Schedule(format!(
                    "block {} is a matrix instruction, so it needs operands of scope fragment, a result of scope \
                     accumulator, tiles that start at multiples of 8 rows, and no loop bound to threadIdx.x around it",
                    block.name
                ))
            });
        }
        let Some(nest) = LoopNest::from_stmt(stmt).filter(|_| !is_in_lane_loop) else { return Ok(None) };
        let accesses =
            [(&nest.store.buffer, &nest.store.indices[..])].into_iter().chain(nest.store.value.collect_loads());
        let Some(tiles) =
            accesses.into_iter().find_map(|(buffer, access_indices)| nest.match_tile_access(buffer, access_indices))
        else {
            return Ok(None);
        };
        // Outer loops are unchanged.
        let is_outermost_tile_loop =
            [tiles.rows, tiles.columns].iter().any(|x| x.var == nest.loops[0].var) && matches!(stmt, Stmt::Loop(_));
        if !is_outermost_tile_loop || !is_parallel_nest(std::slice::from_ref(stmt)) {
            return Ok(None);
        }
        let inner = self.enter_thread_loop(&lanes)?;
        if let Some(nodes) = inner.try_lower_to_ldmatrix(&nest, &tiles, &lanes.var) {
            return Ok(Some(nodes));
        }
        let mut constraints = self.constraints.clone();
        nest.loops.iter().for_each(|x| constraints.bind_var(&x.var, &x.extent));
        let bounds = [tiles.rows, tiles.columns].map(|x| constraints.compute_interval(&x.extent).get_finite_max());
        let [Some(rows), Some(columns)] = bounds else { return Ok(None) };
        let (counters, step) = ([Var::new("row"), Var::new("column")], Var::new("step"));
        let values = tiles.compute_lane_bindings(&lanes.var, counters.each_ref().map(Index::from), &step);
        let body = substitute_vars(&replace_loops_with_guards(stmt, &values), &values);
        let body = build_loop(LoopKind::Vectorized, &step, get_segment_length(tiles.buffer), body);
        let body = build_loop(
            LoopKind::Unrolled,
            &counters[1],
            Index::from(columns).div_ceil(tiles.get_tile_column_count()),
            vec![body],
        );
        let body = build_loop(LoopKind::Unrolled, &counters[0], Index::from(rows).div_ceil(TILE_ROWS), vec![body]);
        Ok(Some(vec![inner.build_phase(StoreMode::Regular, vec![body], Some(&nest.store.buffer))]))
    }

    /// Whether `stmt` writes a buffer that is not uniform along `thread_loop`.
    fn has_lane_varying_write(&self, thread_loop: &Loop, stmt: &Stmt) -> bool {
        let uniform = &self.analysis.borrow().uniform_buffers;
        super::node::find_written_buffers(std::slice::from_ref(stmt))
            .into_iter()
            .any(|buffer| !uniform.contains(&(thread_loop.var.clone(), buffer)))
    }

    fn allocate_fragment_registers(&self, template: &Buffer, segment_count: i64) -> Buffer {
        declare_register_buffer(
            &mut self.analysis.borrow_mut().temps,
            template.name(),
            template.dtype(),
            segment_count * get_segment_length(template),
            [false; 3],
        )
    }

    /// Lowers an unconditional copy from shared memory to `ldmatrix`, four tiles at a time.
    fn try_lower_to_ldmatrix(&self, nest: &LoopNest, tiles: &TileAccess, lane: &Var) -> Option<Vec<Node>> {
        let (TileAccess { buffer, rows, columns, .. }, (source, access_indices)) =
            (*tiles, nest.store.value.as_load()?);
        let count = |x: &Loop, tile_extent: i64| {
            x.extent.exact_div(&(2 * tile_extent).into()).filter(|count| count.as_const().is_some())
        };
        let counts = [count(rows, TILE_ROWS)?, count(columns, tiles.get_tile_column_count())?];
        let (offset, bytes) = (
            BufferLayout::from_buffer(source, None).compute_offset(access_indices, Index::clone),
            source.dtype().byte_width() as i64,
        );
        let is_contiguous_along = |x: &Loop| {
            ((&offset - &x.var) * bytes).exact_div(&MATRIX_ROW_BYTES.into()).is_some_and(|rest| !rest.uses_var(&x.var))
        };
        let transposed = !is_contiguous_along(columns);
        let is_fragment_copy =
            *buffer == nest.store.buffer && buffer.scope() == Scope::Fragment && source.scope() == Scope::Shared;
        let has_aligned_copies = (BufferLayout::from_buffer(source, None).flat.shape()[0].clone() * bytes)
            .exact_div(&MATRIX_ROW_BYTES.into())
            .is_some();
        let is_supported = bytes <= 4 && (!transposed || bytes == 2 && is_contiguous_along(rows));
        if !is_fragment_copy || !is_supported || !has_aligned_copies || nest.has_guards || nest.loops.len() > 2 {
            return None;
        }
        let (counters, registers) =
            ([Var::new("rows"), Var::new("columns")], self.allocate_fragment_registers(buffer, 4));
        let (first, matrix, matrix_row) = (counters.each_ref().map(|var| var * 2), lane / TILE_ROWS, lane % TILE_ROWS);
        // Loading in the order of use avoids moving the words into adjacent registers.
        let order = if self.analysis.borrow().b_operands.contains(buffer) {
            TileOrder::RowMajor
        } else {
            TileOrder::ColumnMajor
        };
        let [row, column] = order.compute_tile_coordinates(&first, &matrix);
        let mut start = [row * TILE_ROWS, column * tiles.get_tile_column_count()];
        start[usize::from(transposed)] = &start[usize::from(transposed)] + matrix_row;
        let start: Vec<(Var, Index)> = [rows, columns].iter().map(|x| x.var.clone()).zip(start).collect();
        let load = substitute_vars(&[build_store(&registers, [0], nest.store.value.clone())], &start);
        let body = vec![
            self.build_phase(StoreMode::LoadMatrices { transposed }, load, Some(buffer)),
            self.build_phase(
                StoreMode::Regular,
                tiles.build_register_copies(lane, &first, &registers, true, order),
                Some(buffer),
            ),
        ];
        let wrap = |body, (var, count): (Var, Index)| {
            vec![Node::new_loop(Loop { kind: LoopKind::Unrolled, ..Loop::new_serial(var, count, vec![]) }, body)]
        };
        Some(counters.into_iter().zip(counts).rev().fold(body, wrap))
    }

    /// Lowers `c[i, j] += a[i, k] * b[j, k]` on 16 rows, 8 columns and two tiles of K.
    fn try_lower_to_mma(&self, block: &Block, lane: &Var) -> Option<Vec<Node>> {
        let [stmt] = &block.body[..] else { return None };
        let nest = LoopNest::from_stmt(stmt).filter(|nest| !nest.has_guards && nest.loops.len() == 3)?;
        let Store { buffer, indices, value } = nest.store;
        let [_, product] =
            value.as_binary(BinaryOp::Add).filter(|[accumulator, _]| *accumulator == buffer.at(indices))?;
        let [a, b] = product.as_binary(BinaryOp::Mul)?.each_ref().map(|operand| {
            let (buffer, access_indices) =
                if let ExprKind::Cast(x) = operand.kind() { x } else { operand }.as_load()?;
            nest.match_tile_access(buffer, access_indices).filter(|_| buffer.scope() == Scope::Fragment)
        });
        let (a, b, c) =
            (a?, b?, nest.match_tile_access(buffer, indices).filter(|_| buffer.scope() == Scope::Accumulator)?);
        let is_matmul = a.rows.var == c.rows.var && b.rows.var == c.columns.var && a.columns.var == b.columns.var;
        let is_one_tile = |x: &TileAccess| {
            let ([leading @ .., row, column], local) = (x.indices, [x.rows, x.columns]) else { return false };
            let starts = leading.iter().cloned().chain([row - &local[0].var, column - &local[1].var]);
            starts.into_iter().all(|start| !nest.loops.iter().any(|x| start.uses_var(&x.var)))
        };
        let instruction = block.get_matmul_instruction()?;
        let mut extents = [c.rows, c.columns, a.columns].into_iter().zip(instruction.operation.get_extents());
        let has_shape = extents.all(|(x, extent)| x.extent.is_const(extent));
        let has_types = [a, b, c].map(|x| x.buffer.dtype()) == instruction.operation.get_dtypes();
        if !is_matmul || !has_types || !has_shape || ![&a, &b, &c].into_iter().all(is_one_tile) {
            return None;
        }
        let [a_registers, b_registers, c_registers] = [(&a, 4), (&b, 2), (&c, 2)]
            .map(|(x, segment_count)| self.allocate_fragment_registers(x.buffer, segment_count));
        let first = [Index::ZERO, Index::ZERO];
        let gather = [
            (&a, &a_registers, TileOrder::ColumnMajor),
            (&b, &b_registers, TileOrder::RowMajor),
            (&c, &c_registers, TileOrder::ColumnMajor),
        ]
        .map(|(x, local, order)| x.build_register_copies(lane, &first, local, false, order));
        let widened = |x: &Buffer| -> Expr { x.at([0]).cast(buffer.dtype()) };
        let update =
            build_store(&c_registers, [0], c_registers.at([0]) + widened(&a_registers) * widened(&b_registers));
        let steps = [
            (StoreMode::Regular, gather.concat()),
            (StoreMode::Mma(instruction), vec![update]),
            (StoreMode::Regular, c.build_register_copies(lane, &first, &c_registers, true, TileOrder::ColumnMajor)),
        ];
        Some(steps.map(|(mode, stmts)| self.build_phase(mode, stmts, Some(buffer))).to_vec())
    }
}

/// Replaces the loops whose variables `values` binds with guards.
fn replace_loops_with_guards(stmt: &Stmt, values: &[(Var, Index)]) -> Vec<Stmt> {
    let mut inner = |body: &[Stmt]| body.iter().flat_map(|stmt| replace_loops_with_guards(stmt, values)).collect();
    match stmt {
        Stmt::Loop(x) if values.iter().any(|(var, _)| *var == x.var) => {
            wrap_in_guard(Index::from(&x.var).less_than(&x.extent), inner(&x.body))
        }
        _ => vec![stmt.map_bodies(&mut inner)],
    }
}
