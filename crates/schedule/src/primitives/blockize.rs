//! Making a tile of loops into a block.

use tilery_ir::{Axis, AxisKind, Block, BlockId, Cond, Constraints, Index, Stmt, Var};

use super::loops::{compute_extent_bound, remove_proved_conjuncts};
use super::reduction::hoist_init;
use crate::candidate::CandidateFunc;
use crate::error::bail;
use crate::query::find_blocks_in_scope;
use crate::trace::args;
use crate::tree::{self, Path, Substitution};
use crate::{Result, Schedule};

impl Schedule {
    /// Wraps a loop in a new block, named with `_o`, whose axes index the tiles that the loop covers. If the tiles
    /// split a reduction, its init moves to the new block.
    pub fn blockize(&mut self, var: &Var) -> Result<BlockId> {
        self.apply_primitive("blockize", args![var], |candidate| blockize_loop(candidate, var))
    }
}

pub(super) fn blockize_loop(candidate: &mut CandidateFunc, var: &Var) -> Result<BlockId> {
    let (path, _) = candidate.find_loop(var)?;
    let context = candidate.compute_context(&path);
    let scope =
        candidate.compute_context(&path[..=tree::find_scope_path(&candidate.func, &path).len()]).iter_vars.len();
    let outer = context.get_vars_from_depth(scope);
    let inner: Vec<(Path, Block)> =
        find_blocks_in_scope(&candidate.func, &path).into_iter().map(|(path, block)| (path, block.clone())).collect();
    let Some((first_path, first)) = inner.first() else { bail!(UnsupportedForm, "loop {var:?} holds no block") };

    let mut tiles = TileAxes { axes: Vec::new(), substitution: Substitution::new(), predicate: Cond::TRUE };
    if inner.len() == 1 && tree::find_exclusive_nest(&candidate.func, first_path).len() <= path.len() {
        let inside = candidate.compute_context(first_path);
        first.axes.iter().for_each(|axis| tiles.add_axis(axis, &outer, context.constraints(), inside.ranges()));
    }
    // The loops that are still in use become axes as they are.
    let body = tree::substitute_vars(&[candidate.get_stmt(&path)], &tiles.substitution);
    for iter_var in context.iter_vars[scope..]
        .iter()
        .filter(|enclosing| tree::has_var_where(&body[0], &|var| *var == enclosing.var))
    {
        let is_step = |axis: &Axis| axis.kind != AxisKind::Spatial && axis.binding.uses_var(&iter_var.var);
        let step = inner.iter().flat_map(|(_, block)| &block.axes).find(|axis| is_step(axis));
        let extent = compute_extent_bound(&iter_var.extent, &outer, context.ranges(), &Constraints::default())?;
        let (axis_var, kind) = (
            Var::new(&format!("v{}", iter_var.var.name())),
            step.map_or(AxisKind::Spatial, |step_axis| step_axis.kind),
        );
        tiles.axes.push(Axis { var: axis_var.clone(), kind, extent, binding: (&iter_var.var).into() });
        tiles
            .substitution
            .iter_mut()
            .for_each(|(_, value)| *value = value.replace_var(&iter_var.var, &(&axis_var).into()));
        tiles.substitution.push((iter_var.var.clone(), axis_var.into()));
    }
    let mut block = Block::new(&format!("{}_o", first.name), tiles.axes, Vec::new(), Vec::new());
    block.predicate = tiles.predicate;

    let init_cond = block.build_init_cond().substitute(&|var| block.get_binding(var));
    let inner_init_cond = first.predicate.clone() & first.build_init_cond().substitute(&|var| first.get_binding(var));
    let splits_reduction = inner.len() == 1 && !first.init.is_empty() && !init_cond.is_true();
    if splits_reduction
        && candidate.compute_context(first_path).constraints().with_assumption(&inner_init_cond).can_prove(&init_cond)
    {
        let steps = block.axes.iter().filter(|axis| axis.kind == AxisKind::Reduce);
        let zeros: Substitution = steps.map(|axis| (axis.var.clone(), Index::ZERO)).collect();
        let (_, init) = hoist_init(candidate, &path, first_path, &first.name)?;
        block.init = tree::substitute_vars(&tree::substitute_vars(&init, &tiles.substitution), &zeros);
    }
    block.body = tree::substitute_vars(&[candidate.get_stmt(&path)], &tiles.substitution);
    let id = block.id.clone();
    candidate.replace_stmt(&path, vec![Stmt::from(block)]);
    Ok(id)
}

/// The axes of the new block, and the outer loops in terms of them.
struct TileAxes {
    axes: Vec<Axis>,
    substitution: Substitution,
    predicate: Cond,
}

impl TileAxes {
    /// Adds an axis for the tile index, where `axis` is bound to `tile_index * stride + offset` and `offset` is inner.
    fn add_axis(
        &mut self,
        axis: &Axis,
        outer: &[Var],
        outer_constraints: &Constraints,
        inner_constraints: &Constraints,
    ) {
        let is_outer = |var: &Var| outer.contains(var);
        let (base, offset) = axis
            .binding
            .partition_terms(|term| Index::from(term.clone()).has_var_where(&mut |term_var| is_outer(term_var)));
        let stride = base.compute_coefficient_gcd().max(1);
        let tile_index = &base / stride;
        let is_taken = |var: &Var| self.axes.iter().any(|other| other.binding.uses_var(var));
        let solved = outer.iter().rev().find_map(|var| {
            let (weight, rest) = tile_index.decompose_linear(var)?;
            weight.is_const(1).then_some((var, rest))
        });
        let Some((var, rest)) = solved else { return };
        if tile_index.has_var_where(&mut |var| is_taken(var) || !is_outer(var) && !var.is_size())
            || axis.extent.has_var_where(&mut |var| !var.is_size())
            || !outer_constraints.can_prove_non_negative(&tile_index)
            || !inner_constraints.can_prove_non_negative(&offset)
        {
            return;
        }
        // Past the last tile the old axis would be out of its range, so nothing runs there.
        let (axis_var, extent) = (Var::new(&format!("{}_o", axis.var.name())), axis.extent.div_ceil(stride));
        self.predicate =
            self.predicate.clone() & remove_proved_conjuncts(&tile_index.less_than(&extent), outer_constraints);
        self.substitution.push((var.clone(), &axis_var - rest));
        self.axes.push(Axis { var: axis_var, kind: axis.kind, extent, binding: tile_index });
    }
}
