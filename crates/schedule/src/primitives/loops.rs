//! Steps that renumber a loop's iterations and keep their order.

use std::sync::Arc;

use tilery_ir::analysis::{collect_written_buffers, decompose_min, find_constant_bound, has_positive_divisors};
use tilery_ir::{Axis, AxisKind, Block, Cond, Constraints, Index, Loop, LoopKind, Stmt, Var};

use crate::candidate::CandidateFunc;
use crate::error::bail;
use crate::trace::args;
use crate::tree::{self, Path, Substitution};
use crate::{ErrorKind, Handle, Result, Schedule, legality};

/// No factor, and no product of factors, may be larger.
pub(super) const MAX_FACTOR: i64 = 1 << 40;
/// The maximum number of loops that one step makes of one loop.
pub(super) const MAX_FACTOR_COUNT: usize = 32;

impl Schedule {
    /// Replaces a loop by a nest with these extents, outermost first. One may be `None`, to be inferred. Iterations
    /// past the old extent are guarded.
    pub fn split(&mut self, var: &Var, factors: &[Option<Index>]) -> Result<Vec<Var>> {
        self.apply_primitive("split", args![var, factors], |candidate| {
            let (path, loop_stmt) = find_serial_loop(candidate, var)?;
            check_factors(candidate, factors, &path, 1)?;
            let context = candidate.compute_context(&path);
            let extents = infer_extents(&loop_stmt.extent, factors, context.constraints())?;
            let vars: Vec<Var> =
                (0..extents.len()).map(|factor_index| Var::new(&format!("{}_{factor_index}", var.name()))).collect();
            let value = Index::flatten(&vars.iter().map(Index::from).collect::<Vec<_>>(), &extents);
            let mut constraints = context.ranges().clone();
            vars.iter().zip(&extents).for_each(|(var, extent)| constraints.bind_var(var, extent));
            let guard = remove_proved_conjuncts(&value.less_than(&loop_stmt.extent), &constraints);
            let body = tree::add_guard(&tree::substitute_vars(&loop_stmt.body, &[(var.clone(), value)]), &guard);
            let mut loops: Vec<Loop> =
                vars.iter().zip(&extents).map(|(var, extent)| tree::build_serial_loop(var, extent)).collect();
            loops[0].annotations = loop_stmt.annotations.clone();
            candidate.replace_stmt(&path, tree::build_loop_nest(loops.into_iter(), body));
            Ok(vars)
        })
    }

    /// Replaces directly nested loops, outermost first, by one.
    pub fn fuse(&mut self, vars: &[Var]) -> Result<Var> {
        self.apply_primitive("fuse", args![vars], |candidate| fuse_loops(candidate, vars))
    }

    /// Fuses loops, and gives each block whose spatial axes they were one flat axis instead. A buffer of the loops'
    /// shape is then addressed by that axis alone.
    pub fn flatten_loops(&mut self, vars: &[Var]) -> Result<Var> {
        self.apply_primitive("flatten_loops", args![vars], |candidate| {
            let extents =
                vars.iter().map(|var| Ok(candidate.find_loop(var)?.1.extent.clone())).collect::<Result<Vec<_>>>()?;
            let fused = fuse_loops(candidate, vars)?;
            let (path, loop_stmt) = candidate.find_loop(&fused)?;
            if loop_stmt.extent == extents.iter().product() {
                for (path, block) in crate::query::find_blocks_in_scope(&candidate.func.clone(), &path) {
                    if let Some(flat) = flatten_block_axes(block, &loop_stmt, &extents) {
                        candidate.replace_stmt(&path, vec![flat.into()]);
                    }
                }
            }
            Ok(fused)
        })
    }

    /// Puts a loop of extent 1 around a loop or a block.
    pub fn add_unit_loop(&mut self, target: impl Into<Handle>) -> Result<Var> {
        let target = target.into();
        self.apply_primitive("add_unit_loop", args![&target], |candidate| {
            let (path, var) = (candidate.find_handle(&target)?, Var::new("u"));
            candidate.replace_stmt(
                &path,
                vec![Loop::new_serial(var.clone(), Index::ONE, vec![candidate.get_stmt(&path)]).into()],
            );
            Ok(var)
        })
    }

    /// Replaces a loop by consecutive loops with these extents. One may be `None`, for the rest; without one, any rest
    /// becomes a last part. The first part keeps the handles inside the loop. The others get copies, named `_part1`
    /// and so on, and their own temporaries for those that live within one iteration.
    pub fn loop_partition(&mut self, var: &Var, factors: &[Option<Index>]) -> Result<Vec<Var>> {
        self.apply_primitive("loop_partition", args![var, factors], |candidate| {
            let (path, loop_stmt) = candidate.find_loop(var)?;
            check_factors(candidate, factors, &path, 0)?;
            let context = candidate.compute_context(&path);
            let mut private = collect_written_buffers(&candidate.get_stmt(&path));
            private.retain(|buffer| legality::is_privatizable(&candidate.func, buffer, context.iter_vars.len()));
            let (mut start, mut parts, mut vars) = (Index::ZERO, Vec::new(), Vec::new());
            for (part_index, length) in
                compute_part_extents(&loop_stmt.extent, factors, context.constraints())?.into_iter().enumerate()
            {
                let part_var = Var::new(&format!("{}_part{part_index}", var.name()));
                let mut body = tree::substitute_vars(&loop_stmt.body, &[(var.clone(), &part_var + &start)]);
                if part_index > 0 {
                    let suffix = format!("_part{part_index}");
                    body = tree::duplicate_stmts(&body, &suffix);
                    for buffer in &private {
                        let private_copy = tree::duplicate_buffer(buffer, &suffix);
                        body = body
                            .iter()
                            .map(|stmt| tree::redirect_accesses(stmt, buffer, &private_copy, &<[Index]>::to_vec))
                            .collect();
                        candidate.func.temps.push(private_copy);
                    }
                }
                let remaining = &loop_stmt.extent - &start;
                let extent = if context.constraints().can_prove(&length.less_equal(&remaining)) {
                    length.clone()
                } else {
                    length.clamp_max(remaining)
                };
                parts.push(Loop { var: part_var.clone(), extent, body, ..Loop::clone(&loop_stmt) }.into());
                vars.push(part_var);
                start = start + length;
            }
            candidate.replace_stmt(&path, parts);
            Ok(vars)
        })
    }
}

pub(super) fn find_serial_loop(candidate: &CandidateFunc, var: &Var) -> Result<(Path, Arc<Loop>)> {
    let (path, loop_stmt) = candidate.find_loop(var)?;
    if loop_stmt.kind != LoopKind::Serial {
        let message = format!("loop {var:?} is not serial; reshape loops before choosing how they run");
        return Err(ErrorKind::UnsupportedForm.with_message(message).with_location(var));
    }
    Ok((path, loop_stmt))
}

/// The conjuncts of `cond` that `constraints` do not prove.
pub(super) fn remove_proved_conjuncts(cond: &Cond, constraints: &Constraints) -> Cond {
    Cond::all(cond.get_conjuncts().iter().filter(|part| !constraints.can_prove(part)).cloned())
}

fn check_factors(candidate: &CandidateFunc, factors: &[Option<Index>], path: &[usize], min: i64) -> Result<()> {
    if !(1..=MAX_FACTOR_COUNT).contains(&factors.len()) || factors.iter().filter(|factor| factor.is_none()).count() > 1
    {
        bail!(InvalidArgument, "give 1 to {MAX_FACTOR_COUNT} factors, of which at most one is left to be inferred");
    }
    for factor in factors.iter().flatten() {
        candidate.check_index(factor, path)?;
        match factor.as_const() {
            Some(value) if (min..=MAX_FACTOR).contains(&value) => {}
            None if candidate.compute_context(path).constraints().can_prove_non_negative(factor) => {}
            _ => {
                bail!(InvalidArgument, "a factor must lie between {min} and {MAX_FACTOR}, but one is {factor}")
            }
        }
    }
    Ok(())
}

fn infer_extents(extent: &Index, factors: &[Option<Index>], constraints: &Constraints) -> Result<Vec<Index>> {
    let constants = factors.iter().flatten().filter_map(Index::as_const);
    if constants.fold(1, i64::saturating_mul) > MAX_FACTOR {
        bail!(InvalidArgument, "the product of the factors exceeds {MAX_FACTOR}");
    }
    let product: Index = factors.iter().flatten().product();
    let Some(inferred_index) = factors.iter().position(Option::is_none) else {
        if !constraints.can_prove(&extent.less_equal(&product)) {
            bail!(
                InvalidArgument,
                "the factors' product {product} may fall short of the extent {extent}; leave one as None"
            );
        }
        return Ok(factors.iter().flatten().cloned().collect());
    };
    let covered = if inferred_index == 0 { extent.clone() } else { compute_invariant_extent(extent, constraints) };
    let mut counts = Vec::new();
    for limit in decompose_min(&covered) {
        counts.push(match limit.exact_div(&product) {
            Some(quotient) => quotient,
            None if constraints.can_prove(&product.greater_than(0)) => limit.div_ceil(&product),
            None => bail!(InvalidArgument, "the factor {product} may be zero; use its maximum with 1"),
        });
    }
    let inferred = counts.into_iter().reduce(|min, count| min.clamp_max(count));
    Ok(factors.iter().filter_map(|factor| factor.clone().or(inferred.clone())).collect())
}

/// The constant bound of an extent that varies with outer loops, if it has one, so that strides stay constant.
pub(super) fn compute_invariant_extent(extent: &Index, constraints: &Constraints) -> Index {
    let varies = extent.has_var_where(&mut |var| !var.is_size());
    let bound = varies.then(|| find_constant_bound(&decompose_min(extent), constraints)).flatten();
    bound.map_or_else(|| extent.clone(), |bound| bound.max(0).into())
}

/// A bound on `extent` that uses none of the loops `varying`, which are bound in `inner` and not in `outer`.
pub(super) fn compute_extent_bound(
    extent: &Index,
    varying: &[Var],
    inner: &Constraints,
    outer: &Constraints,
) -> Result<Index> {
    let is_invariant = |limit: &Index| !limit.has_var_where(&mut |var| varying.contains(var));
    let bound = match decompose_min(extent).into_iter().filter(is_invariant).reduce(|min, limit| min.clamp_max(limit)) {
        _ if is_invariant(extent) => Some(extent.clone()),
        Some(bound) => Some(bound),
        None => inner.compute_upper_bound(extent, varying),
    };
    match bound.filter(|bound| has_positive_divisors(bound, outer)) {
        Some(bound) => Ok(bound),
        None => bail!(UnsupportedForm, "the extent {extent} has no bound outside the loops {varying:?}"),
    }
}

pub(super) fn fuse_loops(candidate: &mut CandidateFunc, vars: &[Var]) -> Result<Var> {
    let Some(first) = vars.first() else { bail!(InvalidArgument, "give one or more loops") };
    let (top, outermost) = find_serial_loop(candidate, first)?;
    let outer = candidate.compute_context(&top);
    let (mut inner, mut extents, mut guard) = (outer.ranges().clone(), Vec::new(), Cond::TRUE);
    let mut innermost = outermost.clone();
    for (level, var) in vars.iter().enumerate() {
        let (_, loop_stmt) = find_serial_loop(candidate, var)?;
        let mut extent = loop_stmt.extent.clone();
        if level > 0 {
            if !matches!(&innermost.body[..], [Stmt::Loop(only)] if only.var == *var) {
                let message = format!("loop {var:?} is not the whole body of loop {:?}", innermost.var);
                return Err(ErrorKind::UnsupportedForm.with_message(message).with_location(var));
            }
            extent = compute_extent_bound(
                &compute_invariant_extent(&extent, &inner),
                &vars[..level],
                &inner,
                outer.constraints(),
            )?;
            if extent != loop_stmt.extent {
                guard = guard
                    & remove_proved_conjuncts(
                        &Index::from(var).less_than(&loop_stmt.extent),
                        &inner.with_bound_var(var, &extent),
                    );
            }
            if !outer.constraints().can_prove_non_negative(&extent) {
                extent = extent.clamp_min(0);
            }
        }
        inner.bind_var(var, &extent);
        extents.push(extent);
        innermost = loop_stmt;
    }
    let names: Vec<&str> = vars.iter().map(|var| var.name().trim_end_matches("_fused")).collect();
    let fused = Var::new(&format!("{}_fused", names.join("_")));
    let substitution: Substitution = vars.iter().cloned().zip(Index::from(&fused).unflatten(&extents)).collect();
    let body = tree::substitute_vars(&tree::add_guard(&innermost.body, &guard), &substitution);
    let extent: Index = extents.iter().product();
    let known = candidate.collect_vars_in_scope(&top);
    if extent.has_var_where(&mut |var| !known.contains(var)) {
        bail!(InvalidArgument, "the product of the extents {extents:?} does not fit in 64 bits");
    }
    candidate.replace_stmt(&top, vec![Loop { var: fused.clone(), extent, body, ..Loop::clone(&outermost) }.into()]);
    Ok(fused)
}

/// `block` with one axis for the loop `fused`, if it has a spatial axis for each of the loops that this was made of.
fn flatten_block_axes(block: &Block, fused: &Loop, extents: &[Index]) -> Option<Block> {
    let flat = Var::new("flat");
    let unflatten_var = |var: &Var| Index::from(var).unflatten(extents);
    let (mut axes, mut substitution) = (block.axes.clone(), Substitution::new());
    for ((binding, value), extent) in unflatten_var(&fused.var).iter().zip(unflatten_var(&flat)).zip(extents) {
        let is_match =
            |axis: &Axis| axis.kind == AxisKind::Spatial && axis.binding == *binding && axis.extent == *extent;
        substitution.push((axes.remove(axes.iter().position(is_match)?).var, value));
    }
    let (extent, binding) = (fused.extent.clone(), (&fused.var).into());
    axes.insert(0, Axis { var: flat, kind: AxisKind::Spatial, extent, binding });
    let [init, body] = [&block.init, &block.body].map(|part| tree::substitute_vars(part, &substitution));
    Some(Block { axes, init, body, reads: None, writes: None, ..block.clone() })
}

fn compute_part_extents(extent: &Index, factors: &[Option<Index>], constraints: &Constraints) -> Result<Vec<Index>> {
    let rest = extent - factors.iter().flatten().sum::<Index>();
    let is_inside = factors[..factors.len() - 1].contains(&None);
    if rest.as_const().is_some_and(|rest| rest < 0) || is_inside && !constraints.can_prove_non_negative(&rest) {
        bail!(InvalidArgument, "the parts may add up to more than the extent {extent}");
    }
    let mut lengths: Vec<Index> = factors.iter().map(|factor| factor.clone().unwrap_or(rest.clone())).collect();
    if !factors.contains(&None) && !constraints.can_prove(&rest.less_equal(0)) {
        lengths.push(rest);
    }
    Ok(lengths)
}
