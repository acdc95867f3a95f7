//! Selects the constraints that are relevant to a query, and searches for a solution of them by sampling.

use crate::cache::Query;
use crate::constraints::VarRange;
use crate::{Cond, Constraints, Var};

/// The maximum number of variables in one query.
const MAX_VAR_COUNT: usize = 64;
/// The number of assignments to evaluate before the solver runs.
const SAMPLE_COUNT: u64 = 12;
/// A variable that is unbounded on one side is sampled up to this far from its bound.
const UNBOUNDED_SAMPLE_RANGE: i64 = 40;

/// The ranges and guards that share a variable with a query, directly or through each other.
pub(crate) struct RelatedConstraints<'a> {
    pub conds: Vec<Cond>,
    ranges: Vec<&'a VarRange>,
    vars: Vec<Var>,
}

impl<'a> RelatedConstraints<'a> {
    /// `None` if they have more than [`MAX_VAR_COUNT`] variables.
    pub fn from_query(constraints: &'a Constraints, query: &Cond) -> Option<RelatedConstraints<'a>> {
        let mut related = RelatedConstraints { conds: Vec::new(), ranges: Vec::new(), vars: Vec::new() };
        query.collect_vars(&mut related.vars);
        let mut ranges: Vec<_> = constraints.ranges.iter().filter(|range| !range.is_constant()).collect();
        ranges.retain(|range| !constraints.is_shallow || range.max.terms().iter().all(|term| term.as_atom().is_some()));
        let mut guards: Vec<_> = constraints.guards.iter().collect();
        while related.vars.len() <= MAX_VAR_COUNT {
            let mut is_known = |var: &Var| related.vars.contains(var);
            if let Some(index) = ranges.iter().position(|x| is_known(&x.var) || x.max.has_var_where(&mut is_known)) {
                let range = ranges.swap_remove(index);
                for slack in [&range.var - &range.min, &range.max - &range.var, &range.max - &range.min] {
                    slack.collect_vars(&mut related.vars);
                    related.conds.push(Cond::new_non_negative(slack));
                }
                related.ranges.push(range);
            } else if let Some(index) = guards.iter().position(|x| x.is_false() || x.has_var_where(&mut is_known)) {
                let guard = guards.swap_remove(index);
                guard.collect_vars(&mut related.vars);
                related.conds.push(guard.clone());
            } else {
                // A range refers only to variables that were bound before it.
                let get_binding_order = |var: &Var| constraints.ranges.iter().position(|range| range.var == *var);
                related.vars.sort_by_cached_key(get_binding_order);
                return Some(related);
            }
        }
        None
    }

    pub fn to_cache_key(&self, constraints: &Constraints, query: &Cond) -> Query {
        Query {
            cond: query.clone(),
            constraints: self.conds.clone(),
            intervals: self.vars.iter().map(|var| (var.clone(), constraints.get_var_interval(var))).collect(),
            ranged_vars: self.ranges.iter().map(|range| range.var.clone()).collect(),
        }
    }

    /// Whether one of a fixed sequence of assignments satisfies `query` and all constraints.
    pub fn has_sampled_solution(&self, constraints: &Constraints, query: &Cond) -> bool {
        let mut values = Vec::with_capacity(self.vars.len());
        (0..SAMPLE_COUNT).any(|seed| {
            self.draw_assignment(constraints, seed, &mut values).is_some()
                && [query]
                    .into_iter()
                    .chain(&self.conds)
                    .all(|cond| cond.evaluate(&|var| self.get_value(&values, var)) == Some(true))
        })
    }

    fn get_value(&self, values: &[i64], var: &Var) -> Option<i64> {
        values.get(self.vars.iter().position(|other| other == var)?).copied()
    }

    /// Fills `values` with one value for each variable: an end of its range, or a pseudorandom one inside it.
    fn draw_assignment(&self, constraints: &Constraints, seed: u64, values: &mut Vec<i64>) -> Option<()> {
        values.clear();
        let mut state = seed;
        for var in &self.vars {
            let mut interval = constraints.get_var_interval(var);
            if let Some(range) = self.ranges.iter().find(|range| range.var == *var) {
                interval.min = interval.min.max(range.min.evaluate(&|var| self.get_value(values, var))?);
                interval.max = interval.max.min(range.max.evaluate(&|var| self.get_value(values, var))?);
            }
            let min = interval.get_finite_min().unwrap_or(interval.max.min(0).saturating_sub(UNBOUNDED_SAMPLE_RANGE));
            let max = interval.get_finite_max().unwrap_or(min.max(0).saturating_add(UNBOUNDED_SAMPLE_RANGE));
            let width = max.checked_sub(min).filter(|width| *width >= 0)?;
            // Knuth's linear congruential generator.
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            values.push(match (seed, state >> 62) {
                (0, _) | (2.., 0) => max,
                // A small size often makes a range empty.
                (1, _) | (2.., 1) if !var.is_size() => min,
                _ => min + ((state >> 24) % (width as u64 + 1)) as i64,
            });
        }
        Some(())
    }
}
