//! Replacing a tile by an intrinsic's implementation.

use std::mem::discriminant;

use tilery_ir::{Annotation, Block, BlockId, Buffer, Constraints, Expr, ExprKind, If, Index, Loop, Stmt, Var};

use super::blockize::blockize_loop;
use super::loops::remove_proved_conjuncts;
use crate::error::bail;
use crate::trace::args;
use crate::tree::{self, Substitution, build_lookup};
use crate::{Handle, Intrinsic, Result, Schedule};

impl Schedule {
    /// Replaces the body of a block by an intrinsic's implementation, if it matches the description on some tiles of
    /// its buffers. A loop is blockized first. The block is returned, annotated with the intrinsic's name.
    pub fn tensorize(&mut self, target: impl Into<Handle>, intrinsic: &Intrinsic) -> Result<BlockId> {
        let target = target.into();
        self.apply_primitive("tensorize", args![&target, intrinsic], |candidate| {
            let id = match &target {
                Handle::Loop(var) => blockize_loop(candidate, var)?,
                Handle::Block(id) => id.clone(),
            };
            let (path, block) = candidate.find_block(&id)?;
            let inside = tree::get_child_path(&path, block.init.len());
            let (context, outer) = (candidate.compute_context(&inside), candidate.collect_vars_in_scope(&inside));
            let mut matcher = Matcher { outer, loop_bindings: Substitution::new(), tiles: Vec::new() };
            let (actual, described) = (
                normalize_body(&block.body, context.constraints()),
                normalize_body(&intrinsic.description.body, &Constraints::default()),
            );
            matcher.match_bodies(&actual, &described).map_err(|difference| {
                crate::ErrorKind::UnsupportedForm
                    .with_message(format!("the tile does not match {}: {difference}", intrinsic.name))
            })?;

            let mut body = tree::duplicate_stmts(&intrinsic.implementation.body, "");
            let mut redirect = |old: &Buffer, new: &Buffer, origin: &[Index]| {
                body = body
                    .iter()
                    .map(|stmt| tree::redirect_accesses(stmt, old, new, &|indices| offset_indices(origin, indices)))
                    .collect();
            };
            for (described, param) in intrinsic.description.params.iter().zip(&intrinsic.implementation.params) {
                let Some(tile) = matcher.tiles.iter().find(|tile| tile.param == *described) else {
                    bail!(UnsupportedForm, "the description of {} never uses {}", intrinsic.name, described.name())
                };
                let shares = |other: &TileBinding| other.buffer == tile.buffer && other.param != tile.param;
                if intrinsic.description.writes_buffer(described) && matcher.tiles.iter().any(shares) {
                    bail!(
                        Dependence,
                        "{} would be both the output of {} and an input",
                        tile.buffer.name(),
                        intrinsic.name
                    );
                }
                let last =
                    offset_indices(&tile.origin, &param.shape().iter().map(|extent| extent - 1).collect::<Vec<_>>());
                let is_inside = |indices: &[Index]| {
                    indices
                        .iter()
                        .zip(tile.buffer.shape())
                        .all(|(index, size)| context.constraints().can_prove(&index.is_in_range(size)))
                };
                if !is_inside(&tile.origin) || !is_inside(&last) {
                    bail!(Coverage, "a tile of the shape of {described:?} may reach outside {:?}", tile.buffer);
                }
                redirect(param, &tile.buffer, &tile.origin);
            }
            for temp in &intrinsic.implementation.temps {
                let temp_copy = tree::duplicate_buffer(temp, "");
                redirect(temp, &temp_copy, &vec![Index::ZERO; temp_copy.rank()]);
                candidate.func.temps.push(temp_copy);
            }
            let mut replaced = Block { body, reads: None, writes: None, ..Block::clone(&block) };
            replaced.annotations.insert(Block::INTRINSIC_ANNOTATION.into(), Annotation::Text(intrinsic.name.clone()));
            candidate.replace_stmt(&path, vec![replaced.into()]);
            Ok(id)
        })
    }
}

/// `origin` with `indices` added to its last axes.
fn offset_indices(origin: &[Index], indices: &[Index]) -> Vec<Index> {
    let (leading, trailing) = origin.split_at(origin.len() - indices.len());
    leading.iter().cloned().chain(trailing.iter().zip(indices).map(|(start, index)| start + index)).collect()
}

/// The same statements with no blocks, no loops of extent 1, no prefetches and no guards that `constraints` prove.
fn normalize_body(body: &[Stmt], constraints: &Constraints) -> Vec<Stmt> {
    let wrap_in_guard = |cond, then: Vec<Stmt>| match remove_proved_conjuncts(&cond, constraints) {
        cond if cond.is_true() || then.is_empty() => then,
        cond => vec![If { cond: cond.into(), then, otherwise: Vec::new() }.into()],
    };
    let strip = |stmt: &Stmt| match stmt {
        Stmt::Prefetch(_) => Vec::new(),
        Stmt::Loop(source) if source.extent.is_const(1) => {
            normalize_body(&tree::substitute_vars(&source.body, &[(source.var.clone(), Index::ZERO)]), constraints)
        }
        Stmt::Loop(source) => {
            vec![
                Loop {
                    body: normalize_body(&source.body, &constraints.with_bound_var(&source.var, &source.extent)),
                    ..Loop::clone(source)
                }
                .into(),
            ]
        }
        Stmt::Block(source) => {
            let values: Substitution =
                source.axes.iter().map(|axis| (axis.var.clone(), axis.binding.clone())).collect();
            let [init, body] = [&source.init, &source.body]
                .map(|part| normalize_body(&tree::substitute_vars(part, &values), constraints));
            wrap_in_guard(
                source.predicate.clone(),
                [wrap_in_guard(source.build_init_cond().substitute(&build_lookup(&values)), init), body].concat(),
            )
        }
        _ => vec![stmt.map_bodies(&mut |inner| normalize_body(inner, constraints))],
    };
    body.iter().flat_map(strip).collect()
}

/// A parameter of the description, and the region of a buffer that is bound to it.
struct TileBinding {
    param: Buffer,
    buffer: Buffer,
    origin: Vec<Index>,
}

struct Matcher {
    /// The variables that stay fixed throughout the tile.
    outer: Vec<Var>,
    /// The description's loops, each with the loop that it matched.
    loop_bindings: Substitution,
    tiles: Vec<TileBinding>,
}

/// The error describes the mismatch.
type MatchResult = std::result::Result<(), String>;

impl Matcher {
    fn match_bodies(&mut self, actual: &[Stmt], described: &[Stmt]) -> MatchResult {
        if actual.len() != described.len() {
            return Err(format!("it has {} statements where {} are described", actual.len(), described.len()));
        }
        actual.iter().zip(described).try_for_each(|pair| match pair {
            (Stmt::Loop(a), Stmt::Loop(d)) => {
                if a.extent != d.extent.substitute(&build_lookup(&self.loop_bindings)) {
                    return Err(format!("loop {:?} has the extent {}, not {}", a.var, a.extent, d.extent));
                }
                self.loop_bindings.push((d.var.clone(), (&a.var).into()));
                self.match_bodies(&a.body, &d.body)
            }
            (Stmt::If(a), Stmt::If(d)) => {
                self.match_exprs(&a.cond, &d.cond)?;
                self.match_bodies(&a.then, &d.then).and(self.match_bodies(&a.otherwise, &d.otherwise))
            }
            (Stmt::Store(a), Stmt::Store(d)) => self
                .match_exprs(&a.buffer.at(&a.indices), &d.buffer.at(&d.indices))
                .and(self.match_exprs(&a.value, &d.value)),
            _ => Err("its loops, guards and stores are not arranged as described".into()),
        })
    }

    fn match_exprs(&mut self, actual: &Expr, described: &Expr) -> MatchResult {
        use ExprKind::*;
        let is_same_node = match (actual.kind(), described.kind()) {
            _ if actual.dtype() != described.dtype() => false,
            (Load(buffer, indices), Load(param, param_indices)) => {
                self.match_access(buffer, indices, param, param_indices)
            }
            (Const(_) | Index(_) | Cond(_), _) => *actual == described.substitute(&build_lookup(&self.loop_bindings)),
            (Unary(a, _), Unary(d, _)) => a == d,
            (Binary(a, _), Binary(d, _)) => a == d,
            (Compare(a, _), Compare(d, _)) => a == d,
            (Local(_) | Checked(..) | Sum(..), _) => false,
            (a, d) => discriminant(a) == discriminant(d),
        };
        if !is_same_node {
            return Err(format!("it has {actual} where {described} is described"));
        }
        actual.iter_operands().zip(described.iter_operands()).try_for_each(|(a, d)| self.match_exprs(a, d))
    }

    /// Whether `buffer[indices]` can be bound to `param[param_indices]`, given the accesses matched so far.
    fn match_access(&mut self, buffer: &Buffer, indices: &[Index], param: &Buffer, param_indices: &[Index]) -> bool {
        if param_indices.len() > indices.len() {
            return false;
        }
        let origin = offset_indices(
            indices,
            &param_indices
                .iter()
                .map(|index| -index.substitute(&build_lookup(&self.loop_bindings)))
                .collect::<Vec<_>>(),
        );
        if let Some(known) = self.tiles.iter().find(|tile| tile.param == *param) {
            return known.buffer == *buffer && known.origin == origin;
        }
        let is_invariant = !origin.iter().any(|start| start.has_var_where(&mut |var| !self.outer.contains(var)));
        self.tiles.push(TileBinding { param: param.clone(), buffer: buffer.clone(), origin });
        is_invariant
    }
}
