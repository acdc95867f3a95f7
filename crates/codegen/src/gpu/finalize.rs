//! Flattens buffers and unrolls loops, with the passes that CPU kernels use.

use tilery_arith::Atom;
use tilery_ir::{Buffer, Cond, Constraints, DType, Expr, ExprKind, If, Index, Loop, LoopKind, Stmt, Var};

use super::grid::Grid;
use super::memory::BlockTemporaries;
use super::node::{Node, Phase, map_stmts, to_stmts};
use super::rewrite::{contains_stmt, get_guard_cond};
use crate::lower::{
    BufferLayout, MAX_UNROLLED_CODE_SIZE, StorageLocation, StoragePlan, VersioningPolicy, estimate_code_size,
    flatten_stmts, simplify_and_unroll,
};

/// A private buffer of more elements than a thread has registers gains nothing from constant indices.
const MAX_REGISTERS_PER_THREAD: i64 = 255;
/// Sixteen bytes of float32.
const VECTOR_LANES: i64 = 4;

pub fn flatten_and_unroll(
    nodes: &[Node],
    locations: Vec<(Buffer, StorageLocation)>,
    temps: &BlockTemporaries,
    constraints: &Constraints,
) -> (Vec<Node>, Vec<(Buffer, StorageLocation)>) {
    let mut storage = StoragePlan::default();
    for (buffer, location) in locations {
        let scope_loop = temps.get(&buffer).and_then(|temp| temp.enclosing_loops.last().cloned());
        let dense = Buffer::new(buffer.name(), buffer.dtype(), buffer.shape().to_vec());
        let layout = BufferLayout::from_buffer(
            if matches!(location, StorageLocation::Param(_)) { &dense } else { &buffer },
            scope_loop,
        );
        storage.layouts.insert(buffer, layout.with_location(location));
    }
    let is_small = |buffer: &Buffer| {
        buffer
            .count_elements()
            .as_const()
            .is_some_and(|n| n * buffer.dtype().byte_width() as i64 <= 4 * MAX_REGISTERS_PER_THREAD)
    };
    let registers =
        temps.iter().filter(|(buffer, temp)| temp.is_private && is_small(buffer)).map(|x| x.0.clone()).collect();
    (
        Finalizer { storage: &storage, register_buffers: registers }.finalize_nodes(nodes, constraints),
        storage.collect_locations(),
    )
}

struct Finalizer<'a> {
    storage: &'a StoragePlan,
    register_buffers: Vec<Buffer>,
}

impl Finalizer<'_> {
    fn finalize_nodes(&self, nodes: &[Node], constraints: &Constraints) -> Vec<Node> {
        nodes.iter().flat_map(|node| self.finalize_node(node, constraints)).collect()
    }

    fn finalize_node(&self, node: &Node, constraints: &Constraints) -> Vec<Node> {
        match node {
            Node::Phase(phase) => {
                let stmts = flatten_stmts(
                    &self.assign_loop_kinds(&phase.stmts),
                    self.storage,
                    VECTOR_LANES,
                    constraints.clone(),
                );
                let (stmts, _) = simplify_and_unroll(&stmts, constraints, VersioningPolicy::LaneMasksOnly);
                vec![Node::Phase(Phase { stmts, ..*phase })]
            }
            Node::Uniform(Stmt::Loop(x), [body, _]) => self.finalize_uniform_loop(x, body, constraints),
            Node::Uniform(header, bodies) => {
                let cond = get_guard_cond(header).map(|cond| constraints.simplify_cond(&cond));
                let branch_constraints = match (header, cond) {
                    (_, Some(Cond::Const(is_true))) => {
                        return self.finalize_nodes(&bodies[usize::from(!is_true)], constraints);
                    }
                    (_, Some(cond)) => [constraints.with_assumption(&cond), constraints.with_assumption(&!cond)],
                    (Stmt::Checked(x), _) => {
                        [constraints.with_bound_var(&x.index.var, &x.index.extent), constraints.clone()]
                    }
                    _ => [constraints.clone(), constraints.clone()],
                };
                let header =
                    flatten_stmts(std::slice::from_ref(header), self.storage, VECTOR_LANES, constraints.clone())
                        .remove(0);
                vec![Node::Uniform(
                    header,
                    [0, 1].map(|branch| self.finalize_nodes(&bodies[branch], &branch_constraints[branch])),
                )]
            }
            _ => vec![node.clone()],
        }
    }

    fn finalize_uniform_loop(&self, for_loop: &Loop, body: &[Node], constraints: &Constraints) -> Vec<Node> {
        let (extent, stmts) = (constraints.simplify_index(&for_loop.extent), to_stmts(body));
        let should_unroll = for_loop.kind == LoopKind::Unrolled
            || extent.is_const(1)
            || self.indexes_register_buffer(&for_loop.var, &stmts);
        let is_within_size_limit =
            |count: &i64| should_unroll && count.saturating_mul(estimate_code_size(&stmts)) <= MAX_UNROLLED_CODE_SIZE;
        let Some(count) = constraints.compute_interval(&extent).get_finite_max().filter(is_within_size_limit) else {
            let body = self.finalize_nodes(body, &constraints.with_bound_var(&for_loop.var, &extent));
            return vec![Node::new_loop(Loop::new_serial(for_loop.var.clone(), extent, vec![]), body)];
        };
        let iteration = |value: i64| {
            let header = If { cond: extent.greater_than(value).into(), then: vec![], otherwise: vec![] };
            let body =
                map_stmts(body, &|stmt| stmt.map_indices(&mut |index| index.replace_var(&for_loop.var, &value.into())));
            Node::Uniform(header.into(), [body, Vec::new()])
        };
        self.finalize_nodes(&(0..count).map(iteration).collect::<Vec<_>>(), constraints)
    }

    /// Unrolls the loops that would otherwise keep a buffer out of registers, and vectorized loops with per-lane
    /// gathers.
    fn assign_loop_kinds(&self, stmts: &[Stmt]) -> Vec<Stmt> {
        let assign_kind = |stmt: &Stmt| match stmt {
            Stmt::Loop(x) => {
                let is_unrolled = match x.kind {
                    LoopKind::Vectorized => contains_stmt(stmt, |inner| {
                        inner.get_expr().is_some_and(|expr| has_per_lane_gather(expr, &x.var))
                    }),
                    kind => kind == LoopKind::Unrolled || self.indexes_register_buffer(&x.var, &x.body),
                };
                let original_kind = if x.kind == LoopKind::Vectorized { x.kind } else { LoopKind::Serial };
                Loop {
                    kind: if is_unrolled { LoopKind::Unrolled } else { original_kind },
                    body: self.assign_loop_kinds(&x.body),
                    ..Loop::clone(x)
                }
                .into()
            }
            _ => stmt.map_bodies(&mut |body| self.assign_loop_kinds(body)),
        };
        stmts.iter().map(assign_kind).collect()
    }

    fn indexes_register_buffer(&self, var: &Var, body: &[Stmt]) -> bool {
        let is_register_access = |(buffer, indices): (&Buffer, &[Index])| {
            self.register_buffers.contains(buffer) && indices.iter().any(|x| x.uses_var(var))
        };
        let has_register_access = |stmt: &Stmt| {
            matches!(stmt, Stmt::Store(x) if is_register_access((&x.buffer, &x.indices)))
                || stmt.get_expr().is_some_and(|expr| expr.collect_loads().into_iter().any(is_register_access))
        };
        body.iter().any(|stmt| contains_stmt(stmt, has_register_access))
    }
}

/// Whether a data-dependent index may differ between lanes.
fn has_per_lane_gather(expr: &Expr, lane: &Var) -> bool {
    let (mut has_check, mut may_differ) = (false, false);
    expr.walk(&mut |node| match node.kind() {
        ExprKind::Checked(index, _) => (has_check, may_differ) = (true, may_differ || index.value.uses_var(lane)),
        ExprKind::Local(_) => may_differ = true,
        _ => {}
    });
    has_check && may_differ
}

/// Returns int32, which a GPU has instructions for, if no index or subexpression of one can overflow it.
pub fn select_index_type(
    nodes: &[Node],
    buffers: &[(Buffer, StorageLocation)],
    grid: &Grid,
    constraints: &Constraints,
) -> DType {
    let offsets =
        buffers.iter().filter_map(
            |(_, location)| if let StorageLocation::Workspace(offset) = location { Some(offset) } else { None },
        );
    let outer = grid.loops.iter().map(|x| &x.extent).chain(offsets).all(|index| fits_int32(index, constraints));
    if outer && to_stmts(nodes).iter().all(|stmt| has_int32_indices(stmt, constraints)) {
        DType::I32
    } else {
        DType::I64
    }
}

fn has_int32_indices(stmt: &Stmt, constraints: &Constraints) -> bool {
    let (mut inner, mut indices): (Constraints, Vec<Index>) = (constraints.clone(), Vec::new());
    if let Some(expr) = stmt.get_expr() {
        expr.for_each_index(&mut |index| indices.push(index.clone()));
        expr.walk(&mut |node| {
            if let Some((var, extent)) = node.as_binder() {
                inner.bind_var(var, extent);
            }
        });
    }
    match stmt {
        Stmt::Store(x) => indices.extend_from_slice(&x.indices),
        Stmt::Loop(x) => {
            indices.push(x.extent.clone());
            inner.bind_var(&x.var, &x.extent);
        }
        Stmt::Checked(x) => {
            indices.push(x.index.extent.clone());
            inner.bind_var(&x.index.var, &x.index.extent);
        }
        _ => {}
    }
    indices.iter().all(|index| fits_int32(index, &inner))
        && stmt.iter_children().all(|child| has_int32_indices(child, &inner))
}

fn fits_int32(index: &Index, constraints: &Constraints) -> bool {
    let mut max_magnitude = index.constant_term().unsigned_abs();
    for term in index.terms() {
        let range = constraints.compute_interval(&term.clone().into());
        max_magnitude = max_magnitude.saturating_add(range.min.unsigned_abs().max(range.max.unsigned_abs()));
        let has_int32_operands = |atom: &Atom| match atom {
            Atom::Var(_) => true,
            Atom::Op(_, operands) => fits_int32(&operands.0, constraints) && fits_int32(&operands.1, constraints),
        };
        if !term.factors.iter().all(has_int32_operands) {
            return false;
        }
    }
    max_magnitude <= i32::MAX as u64
}
