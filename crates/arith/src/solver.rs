//! Decides, soundly and within a budget, that conditions on indices have no solution.
//!
//! Each product of atoms becomes one unknown of a linear system. Rows define the divisions, products of two rows relate
//! the nonlinear unknowns, and disjunctions and extrema split into cases.

use crate::index::{Factors, gcd};
use crate::linear::{LinearSystem, Row};
use crate::related::RelatedConstraints;
use crate::{Atom, Cond, Constraints, Index, Op, Term, cache};

/// The maximum number of cases that one query may solve.
const MAX_CASES: u32 = 96;
const MAX_SHALLOW_CASES: u32 = 6;
/// The maximum number of rows added as products of rows.
const MAX_PRODUCT_ROWS: usize = 64;
/// The maximum number of unknowns in one query. The cost of a linear system is cubic in it.
const MAX_UNKNOWN_COUNT: usize = 128;
/// The maximum number of matrix coefficients that one query may process, over all its linear systems.
const MAX_OPERATION_COUNT: usize = 500_000;

pub(crate) fn is_infeasible(constraints: &Constraints, cond: &Cond) -> bool {
    let Some(related) = RelatedConstraints::from_query(constraints, cond) else {
        return contradicts_one_guard(constraints, cond);
    };
    // Shallow queries are cheap, and also read ranges that are not among their constraints.
    if constraints.is_shallow {
        return decide_infeasibility(constraints, cond, &related);
    }
    cache::get_or_solve(related.to_cache_key(constraints, cond), || decide_infeasibility(constraints, cond, &related))
}

fn decide_infeasibility(constraints: &Constraints, cond: &Cond, related: &RelatedConstraints) -> bool {
    // Most queries are satisfiable, and those are the ones that exhaust the budgets.
    if related.has_sampled_solution(constraints, cond) {
        return false;
    }
    let mut problem = Problem { constraints, unknowns: vec![], rows: vec![], disjunctions: vec![], divisions: vec![] };
    problem.add_cond(cond);
    related.conds.iter().for_each(|constraint| problem.add_cond(constraint));
    if problem.is_oversized() {
        return contradicts_one_guard(constraints, cond);
    }
    if !constraints.is_shallow {
        problem.add_lemmas();
    }
    let cases = if constraints.is_shallow { MAX_SHALLOW_CASES } else { MAX_CASES };
    let mut budget = Budget { cases, operations: MAX_OPERATION_COUNT };
    problem.refute_system(&mut budget) || budget.operations == 0 && contradicts_one_guard(constraints, cond)
}

/// What remains for one query.
struct Budget {
    cases: u32,
    operations: usize,
}

/// A linear-time test for oversized queries: the sum of `cond` and one guard or range limit is negative.
fn contradicts_one_guard(constraints: &Constraints, cond: &Cond) -> bool {
    match cond {
        Cond::Const(holds) => !holds,
        Cond::All(parts) => parts.iter().any(|part| contradicts_one_guard(constraints, part)),
        Cond::Any(parts) => parts.iter().all(|part| contradicts_one_guard(constraints, part)),
        Cond::Zero(_) | Cond::NonZero(_) => constraints.guards.contains(&!cond),
        Cond::NonNegative(index) => {
            let guards = constraints.guards.iter().filter_map(|guard| match guard {
                Cond::NonNegative(slack) => Some(slack.clone()),
                _ => None,
            });
            let limits = constraints.ranges.iter().map(|range| &range.max - &range.var);
            [Index::ZERO]
                .into_iter()
                .chain(guards)
                .chain(limits)
                .any(|slack| constraints.compute_interval(&(slack + index)).max < 0)
        }
    }
}

#[derive(Clone)]
struct Problem<'a> {
    constraints: &'a Constraints,
    unknowns: Vec<Factors>,
    /// Polynomials, each zero (`true`) or non-negative.
    rows: Vec<(Index, bool)>,
    /// At least one condition of each list holds.
    disjunctions: Vec<Vec<Cond>>,
    /// Remainders with divisors whose sign is not yet known.
    divisions: Vec<(Index, Index)>,
}

impl Problem<'_> {
    fn is_oversized(&self) -> bool {
        self.unknowns.len() > MAX_UNKNOWN_COUNT
    }

    /// Adds what products of two rows miss about symbolic divisors: `x < n * d` bounds `x / d` by `n`, and a product
    /// of sizes is zero if some of its factors' product is.
    fn add_lemmas(&mut self) {
        let mut lemmas = Vec::new();
        for unknown in &self.unknowns {
            let unknown_value = Index::from(Term { factors: unknown.clone(), coefficient: 1 });
            let rows = self.rows.iter().map(|(row, _)| row);
            match &unknown[..] {
                [Atom::Op(Op::Div, operands)] if operands.1.as_const().is_none() => {
                    let (dividend, divisor) = &**operands;
                    if self.constraints.compute_interval(divisor).min >= 0 {
                        let scale = gcd(
                            divisor.compute_coefficient_gcd(),
                            divisor.constant_term() % divisor.compute_coefficient_gcd(),
                        );
                        let reduced_divisor = divisor.divide_coefficients(scale);
                        let counts = rows.filter_map(|row| (row + dividend + 1).exact_div(&reduced_divisor));
                        lemmas.extend(counts.map(|count| count - 1 - &unknown_value * scale));
                    }
                }
                [_, _, ..] if unknown.iter().all(|atom| self.constraints.compute_atom_interval(atom).min >= 0) => {
                    let forces_zero = |row: &Index| {
                        matches!(row.terms(), [term] if term.coefficient == -1 && row.constant_term() == 0)
                            && unknown_value.exact_div(row).is_some()
                    };
                    lemmas.extend(rows.clone().any(forces_zero).then(|| -&unknown_value));
                }
                _ => {}
            }
        }
        lemmas.into_iter().for_each(|lemma| self.add_row(lemma, false));
    }

    fn add_cond(&mut self, cond: &Cond) {
        match cond {
            Cond::Const(holds) => self.add_row(Index::from(i64::from(*holds) - 1), false),
            Cond::NonNegative(index) => self.add_row(index.clone(), false),
            Cond::Zero(index) => self.add_row(index.clone(), true),
            Cond::NonZero(index) => self.disjunctions.push(vec![index.less_than(0), index.greater_than(0)]),
            Cond::All(parts) => parts.iter().for_each(|part| self.add_cond(part)),
            Cond::Any(parts) => self.disjunctions.push(parts.to_vec()),
        }
    }

    fn add_row(&mut self, index: Index, is_zero: bool) {
        let row = (index, is_zero);
        if row.0.is_const(0) || self.is_oversized() || self.rows.contains(&row) {
            return;
        }
        self.rows.push(row.clone());
        for term in row.0.terms() {
            self.declare_unknown(&term.factors);
        }
    }

    /// Makes `factors` an unknown, and adds the rows that its definition implies.
    fn declare_unknown(&mut self, factors: &[Atom]) {
        if self.is_oversized() || self.find_column(factors).is_some() {
            return;
        }
        self.unknowns.push(factors.into());
        let [atom] = factors else { return factors.chunks(1).for_each(|factor| self.declare_unknown(factor)) };
        let unknown_value = Index::from(atom.clone());
        let interval = self.constraints.compute_atom_interval(atom);
        if let Some(min) = interval.get_finite_min() {
            self.add_row(&unknown_value - min, false);
        }
        if let Some(max) = interval.get_finite_max() {
            self.add_row(-&unknown_value + max, false);
        }
        if self.constraints.is_opaque(atom) {
            return;
        }
        if let Some(count) = self.constraints.find_quotient_extent(atom) {
            self.add_row(count - 1 - &unknown_value, false);
        }
        let Atom::Op(op, operands) = atom else { return };
        let (a, b) = &**operands;
        match op {
            Op::Mod => {
                self.add_row(a - a / b * b - &unknown_value, true);
                self.bound_remainder(unknown_value, b);
            }
            Op::Div => self.bound_remainder(a - unknown_value * b, b),
            Op::Min | Op::Max => {
                let sign = if *op == Op::Min { 1 } else { -1 };
                let gaps = [a, b].map(|operand| (operand - &unknown_value) * sign);
                self.disjunctions.push(gaps.iter().map(|gap| Cond::Zero(gap.clone())).collect());
                gaps.into_iter().for_each(|gap| self.add_row(gap, false));
            }
        }
    }

    fn bound_remainder(&mut self, remainder: Index, divisor: &Index) {
        let interval = self.constraints.compute_interval(divisor);
        if interval.min >= 0 && interval.max > 0 {
            self.bound_remainder_by_positive_divisor(remainder, divisor);
        } else {
            divisor.terms().iter().for_each(|term| self.declare_unknown(&term.factors));
            self.divisions.push((remainder, divisor.clone()));
        }
    }

    fn bound_remainder_by_positive_divisor(&mut self, remainder: Index, divisor: &Index) {
        self.add_row(divisor - 1 - &remainder, false);
        self.add_row(remainder, false);
        if divisor.as_const().is_none() {
            self.add_row(divisor - 1, false);
        }
    }

    fn find_column(&self, factors: &[Atom]) -> Option<usize> {
        self.unknowns.iter().position(|unknown| unknown.as_slice() == factors)
    }

    fn refute_system(mut self, budget: &mut Budget) -> bool {
        if budget.cases == 0 || budget.operations == 0 {
            return false;
        }
        budget.cases -= 1;
        for (remainder, divisor) in std::mem::take(&mut self.divisions) {
            if self.build_linear_system(&[(-&divisor - 1, false)]).prove_infeasible(&mut budget.operations) {
                self.bound_remainder_by_positive_divisor(remainder, &divisor);
            }
        }
        if self.build_linear_system(&[]).prove_infeasible(&mut budget.operations) {
            return true;
        }
        let products = self.compute_row_products();
        if !products.is_empty() && self.build_linear_system(&products).prove_infeasible(&mut budget.operations) {
            return true;
        }
        if self.disjunctions.is_empty() {
            return false;
        }
        self.disjunctions.remove(0).iter().all(|case| {
            let mut problem = self.clone();
            problem.add_cond(case);
            problem.refute_system(budget)
        })
    }

    /// Products of two rows that need no new unknown.
    fn compute_row_products(&self) -> Vec<(Index, bool)> {
        let mut products = Vec::new();
        if self.constraints.is_shallow || self.unknowns.iter().all(|factors| factors.len() == 1) {
            return products;
        }
        let is_in_product = |factors: &Factors| {
            let contains = |product: &Factors| factors.iter().all(|atom| product.contains(atom));
            self.unknowns.iter().any(|product| product.len() > factors.len() && contains(product))
        };
        let is_usable = |row: &&(Index, bool)| row.0.terms().iter().all(|term| is_in_product(&term.factors));
        let rows: Vec<_> = self.rows.iter().filter(|row| !row.0.terms().is_empty()).filter(is_usable).collect();
        for (row_index, (a, a_is_zero)) in rows.iter().enumerate() {
            for (b, b_is_zero) in &rows[..row_index] {
                let is_known = |x: &Factors, y: &Factors| {
                    let mut product: Factors = x.iter().chain(y).cloned().collect();
                    product.sort();
                    self.find_column(&product).is_some()
                };
                let is_closed = a.terms().iter().all(|x| b.terms().iter().all(|y| is_known(&x.factors, &y.factors)));
                if is_closed && products.len() < MAX_PRODUCT_ROWS {
                    products.push((a * b, *a_is_zero || *b_is_zero));
                }
            }
        }
        products
    }

    fn build_linear_system(&self, extra_rows: &[(Index, bool)]) -> LinearSystem {
        let mut system = LinearSystem::default();
        for (index, is_zero) in self.rows.iter().chain(extra_rows) {
            let mut row = Row::from_constant(self.unknowns.len(), index.constant_term());
            let is_complete = index.terms().iter().all(|term| {
                self.find_column(&term.factors).map(|column| row.coefficients[column] = term.coefficient).is_some()
            });
            if is_complete {
                (if *is_zero { &mut system.equations } else { &mut system.inequalities }).push(row);
            }
        }
        system
    }
}
