//! Steps that change the order of iterations.

use tilery_ir::{Cond, Index, Loop, Stmt, Var};

use super::loops::{compute_extent_bound, remove_proved_conjuncts};
use crate::candidate::CandidateFunc;
use crate::error::bail;
use crate::trace::args;
use crate::tree::{self, Path, Substitution, as_loop};
use crate::{ErrorKind, Result, Schedule, legality};

impl Schedule {
    /// Permutes loops of one nest into this order, among the levels that they occupy. Statements between the loops get
    /// copies of the loops around them.
    pub fn reorder(&mut self, vars: &[Var]) -> Result<()> {
        self.apply_primitive("reorder", args![vars], |candidate| {
            let mut located_loops = Vec::new();
            for var in vars {
                located_loops.push((candidate.find_loop(var)?.0, var));
            }
            located_loops.sort();
            for pair in located_loops.windows(2) {
                let [(outer, outer_var), (inner, var)] = pair else { continue };
                if outer == inner || !inner.starts_with(outer) {
                    let message = format!("loops {outer_var:?} and {var:?} must be different loops of one nest");
                    return Err(ErrorKind::InvalidArgument.with_message(message).with_location(*var));
                }
            }
            let moves = located_loops.iter().map(|(_, var)| *var).zip(vars).filter(|(old, new)| old != new);
            let moves: Vec<(&Var, &Var)> = moves.collect();
            let (Some((top, _)), Some((bottom, _))) = (moves.first(), moves.last()) else { return Ok(()) };
            make_perfect_nest(candidate, top, bottom)?;
            permute_loops(candidate, top, bottom, &moves)
        })
    }

    /// Merges several loops that have the same extent, as do the loops around each, up to their common ancestor.
    pub fn merge(&mut self, vars: &[Var]) -> Result<Var> {
        self.apply_primitive("merge", args![vars], |candidate| {
            let mut located_loops =
                vars.iter().map(|var| Ok((candidate.find_loop(var)?.0, var))).collect::<Result<Vec<_>>>()?;
            located_loops.sort();
            let [(_, first), rest @ ..] = &located_loops[..] else { bail!(InvalidArgument, "give the loops to merge") };
            rest.iter().try_for_each(|(_, other)| {
                merge_loop_pair(candidate, first, other).map_err(|error| error.with_location(*other))
            })?;
            Ok(Var::clone(first))
        })
    }
}

/// Makes the nest from `top` to `bottom` perfect.
fn make_perfect_nest(candidate: &mut CandidateFunc, top: &Var, bottom: &Var) -> Result<()> {
    loop {
        let (outer, inner) = (candidate.find_loop(top)?.0, candidate.find_loop(bottom)?.0);
        let between = tree::get_ancestors(&candidate.func, &inner, outer.len() - 1);
        let is_imperfect = |stmt: &&Stmt| as_loop(stmt).is_none_or(|found| found.body.len() > 1);
        let Some(level) = between.iter().rposition(is_imperfect) else { return Ok(()) };
        let path = &inner[..outer.len() + level];
        match candidate.get_stmt(path) {
            Stmt::Loop(loop_stmt) => distribute_loop(candidate, path, &loop_stmt, inner[path.len()])?,
            Stmt::If(branch) if let Some(cond) = branch.cond.as_cond() => {
                let sides = [tree::add_guard(&branch.then, &cond), tree::add_guard(&branch.otherwise, &!cond)];
                candidate.replace_stmt(path, sides.concat());
            }
            Stmt::Block(block) => bail!(DifferentScope, "block {} stands between the loops", block.name),
            _ => bail!(UnsupportedForm, "a value or a condition taken from data stands between the loops"),
        }
    }
}

/// Gives the statements before and after the one at `kept` their own copies of the loop.
fn distribute_loop(candidate: &mut CandidateFunc, path: &[usize], loop_stmt: &Loop, kept: usize) -> Result<()> {
    for cut in [kept, kept + 1].into_iter().filter(|cut| (1..loop_stmt.body.len()).contains(cut)) {
        legality::check_distribution(
            &candidate.func,
            path,
            path,
            cut,
            "giving the statements between the loops their own loops",
        )
        .map_err(|error| error.with_location(&loop_stmt.var))?;
    }
    let copy = |body: &[Stmt]| {
        let var = loop_stmt.var.duplicate();
        let body = tree::substitute_vars(body, &[(loop_stmt.var.clone(), (&var).into())]);
        (!body.is_empty()).then(|| Stmt::from(Loop { var, body, ..loop_stmt.clone() }))
    };
    let kept_loop = Loop { body: vec![loop_stmt.body[kept].clone()], ..loop_stmt.clone() };
    let parts = [copy(&loop_stmt.body[..kept]), Some(kept_loop.into()), copy(&loop_stmt.body[kept + 1..])];
    candidate.replace_stmt(path, parts.into_iter().flatten().collect());
    Ok(())
}

/// Each of `moves` names a loop and the loop that takes its level.
fn permute_loops(candidate: &mut CandidateFunc, top: &Var, bottom: &Var, moves: &[(&Var, &Var)]) -> Result<()> {
    let ((path, _), (last, innermost)) = (candidate.find_loop(top)?, candidate.find_loop(bottom)?);
    let inside: Path = tree::get_child_path(&last, 0);
    let loops: Vec<&Loop> = tree::get_ancestors(&candidate.func, &inside, path.len() - 1)
        .into_iter()
        .filter_map(as_loop)
        .map(|entry| &**entry)
        .collect();
    let successor = |loop_stmt: &Loop| {
        moves.iter().find(|(old, _)| **old == loop_stmt.var).map_or(loop_stmt.var.clone(), |entry| entry.1.clone())
    };
    let order: Vec<usize> =
        loops.iter().filter_map(|loop_stmt| loops.iter().position(|other| other.var == successor(loop_stmt))).collect();
    legality::check_permutation(&candidate.func, &path, &order)?;

    let inner = candidate.compute_context(&inside);
    let (mut constraints, mut guard, mut permuted) =
        (candidate.compute_context(&path).constraints().clone(), Cond::TRUE, Vec::new());
    for (level, loop_stmt) in order.iter().map(|old_level| loops[*old_level]).enumerate() {
        let now_inside = (0..loops.len()).filter(|old_level| order[level + 1..].contains(old_level));
        let now_inside: Vec<Var> = now_inside.map(|old_level| loops[old_level].var.clone()).collect();
        let extent = compute_extent_bound(&loop_stmt.extent, &now_inside, inner.ranges(), &constraints)?;
        constraints.bind_var(&loop_stmt.var, &extent);
        if extent != loop_stmt.extent {
            guard = guard & Index::from(&loop_stmt.var).less_than(&loop_stmt.extent);
        }
        permuted.push(Loop { extent, ..loop_stmt.clone() });
    }
    let body = tree::add_guard(&innermost.body, &remove_proved_conjuncts(&guard, &constraints));
    candidate.replace_stmt(&path, tree::build_loop_nest(permuted.into_iter(), body));
    Ok(())
}

/// Appends the body of `second` to that of `first`. The statements between their nests go before or after both.
fn merge_loop_pair(candidate: &mut CandidateFunc, first: &Var, second: &Var) -> Result<()> {
    let ((early, kept), (late, absorbed)) = (candidate.find_loop(first)?, candidate.find_loop(second)?);
    let common_depth = tree::find_common_prefix(&early, &late).len();
    let is_own_nest = |path: &Path| {
        path.len() > common_depth && tree::find_exclusive_nest(&candidate.func, path).len() <= common_depth + 1
    };
    let is_in_one_list = common_depth == 0
        || tree::are_in_same_list(
            &candidate.get_stmt(&early[..common_depth]),
            &early[common_depth..],
            &late[common_depth..],
        );
    if !is_own_nest(&early) || !is_own_nest(&late) || early.len() != late.len() || !is_in_one_list {
        bail!(
            UnsupportedForm,
            "loops {first:?} and {second:?} must lie equally deep in two perfect nests side by side"
        );
    }
    let nest = |path: &Path| {
        tree::get_ancestors(&candidate.func, &tree::get_child_path(path, 0), common_depth)
            .into_iter()
            .filter_map(as_loop)
    };
    let mut substitution = Substitution::new();
    for (first_loop, second_loop) in nest(&early).zip(nest(&late)) {
        if first_loop.extent != second_loop.extent.substitute(&tree::build_lookup(&substitution))
            || first_loop.kind != second_loop.kind
        {
            bail!(InvalidArgument, "loops {:?} and {:?} differ in extent or in kind", first_loop.var, second_loop.var);
        }
        substitution.push((second_loop.var.clone(), (&first_loop.var).into()));
    }
    let (parent, [from, to]) = (&early[..common_depth], [early[common_depth], late[common_depth]]);
    let merges_at_first = legality::check_sibling_reorder(&candidate.func, parent, to, from + 1..to).is_ok();
    if !merges_at_first {
        legality::check_sibling_reorder(&candidate.func, parent, from, from + 1..to)?;
    }
    let body = [kept.body.clone(), tree::substitute_vars(&absorbed.body, &substitution)].concat();
    candidate.replace_stmt(&early, vec![Loop { body, ..Loop::clone(&kept) }.into()]);
    legality::check_distribution(
        &candidate.func,
        &early[..=common_depth],
        &early,
        kept.body.len(),
        "merging the loops",
    )?;
    let merged = candidate.get_stmt(&early[..=common_depth]);
    candidate.replace_stmt(&late[..=common_depth], if merges_at_first { Vec::new() } else { vec![merged] });
    if !merges_at_first {
        candidate.replace_stmt(&early[..=common_depth], Vec::new());
    }
    Ok(())
}
