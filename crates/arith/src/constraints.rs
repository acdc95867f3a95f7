//! The constraints that hold at one program point, and proofs from them.

use crate::solver;
use crate::{Atom, Cond, Index, Interval, Op, Var};

/// The ranges of the enclosing loops and the enclosing guards. Clone it to enter a scope.
#[derive(Clone, Default)]
pub struct Constraints {
    pub(crate) ranges: Vec<VarRange>,
    /// Constant bounds of variables. A later entry is at least as tight as an earlier one.
    intervals: Vec<(Var, Interval)>,
    /// The guards that `intervals` cannot represent. None is a conjunction.
    pub(crate) guards: Vec<Cond>,
    pub(crate) is_shallow: bool,
}

#[derive(Clone)]
pub(crate) struct VarRange {
    pub var: Var,
    pub min: Index,
    pub max: Index,
}

impl Constraints {
    /// Constraints that prove less, but much faster: a division by a symbol, or an operation on sizes only, is
    /// approximated by its interval.
    pub fn new_shallow() -> Constraints {
        Constraints { is_shallow: true, ..Constraints::default() }
    }

    /// Whether the solver omits the definition of `atom`.
    pub(crate) fn is_opaque(&self, atom: &Atom) -> bool {
        let Atom::Op(op, operands) = atom else { return false };
        let has_symbolic_divisor = matches!(op, Op::Div | Op::Mod) && operands.1.as_const().is_none();
        self.is_shallow && (has_symbolic_divisor || !atom.has_var_where(&mut |var| !var.is_size()))
    }

    /// Declares that the newly bound `var` lies in `0..extent`.
    pub fn bind_var(&mut self, var: &Var, extent: &Index) {
        self.bind_range(var, &Index::ZERO, &(extent - 1));
    }

    /// Declares that the newly bound `var` lies in `min..=max`.
    pub fn bind_range(&mut self, var: &Var, min: &Index, max: &Index) {
        self.narrow_interval(
            var,
            Interval { min: self.compute_interval(min).min, max: self.compute_interval(max).max },
        );
        self.ranges.push(VarRange { var: var.clone(), min: min.clone(), max: max.clone() });
        if max.as_const().is_none() {
            self.try_narrow_interval(&min.less_equal(max));
        }
    }

    pub fn assume(&mut self, cond: &Cond) {
        for part in cond.get_conjuncts() {
            if !self.try_narrow_interval(part) && !self.guards.contains(part) {
                self.guards.push(part.clone());
            }
        }
    }

    pub fn with_bound_var(&self, var: &Var, extent: &Index) -> Constraints {
        let mut inner = self.clone();
        inner.bind_var(var, extent);
        inner
    }

    pub fn with_assumption(&self, cond: &Cond) -> Constraints {
        let mut inner = self.clone();
        inner.assume(cond);
        inner
    }

    fn narrow_interval(&mut self, var: &Var, interval: Interval) {
        self.intervals.push((var.clone(), self.get_var_interval(var).intersect(interval)));
    }

    /// Records a comparison of one variable with a constant. Returns whether `cond` has that form.
    fn try_narrow_interval(&mut self, cond: &Cond) -> bool {
        let (Cond::NonNegative(index) | Cond::Zero(index)) = cond else { return false };
        let [term] = index.terms() else { return false };
        let (Some(Atom::Var(var)), 1 | -1) = (term.as_atom(), term.coefficient) else { return false };
        let Some(limit) = index.constant_term().checked_mul(-term.coefficient) else { return false };
        let point = Interval::from_point(limit);
        let interval = match cond {
            Cond::Zero(_) => point,
            _ if term.coefficient == 1 => Interval { min: point.min, ..Interval::ALL },
            _ => Interval { max: point.max, ..Interval::ALL },
        };
        self.narrow_interval(var, interval);
        true
    }

    pub(crate) fn get_var_interval(&self, var: &Var) -> Interval {
        match self.intervals.iter().rev().find(|(known, _)| known == var) {
            Some((_, interval)) => *interval,
            None if var.is_size() => Interval::NON_NEGATIVE,
            None => Interval::ALL,
        }
    }

    pub(crate) fn compute_atom_interval(&self, atom: &Atom) -> Interval {
        match atom {
            Atom::Var(var) => self.get_var_interval(var),
            Atom::Op(op, operands) => {
                let interval = self.compute_interval(&operands.0).apply_op(*op, self.compute_interval(&operands.1));
                let count =
                    self.find_quotient_extent(atom).and_then(|count| self.compute_interval(&count).get_finite_max());
                count.map_or(interval, |count| interval.intersect(Interval { max: count - 1, ..Interval::ALL }))
            }
        }
    }

    /// `node`, if `atom` is `x / d` for a symbolic `d` and a variable below `n * d`: the outer one of two fused loops.
    pub(crate) fn find_quotient_extent(&self, atom: &Atom) -> Option<Index> {
        let Atom::Op(Op::Div, operands) = atom else { return None };
        let (var, divisor) = (operands.0.as_var().filter(|_| operands.1.as_const().is_none())?, &operands.1);
        let range = self.ranges.iter().rev().find(|range| range.var == *var)?;
        (&range.max + 1).exact_div(divisor).filter(|_| self.compute_interval(divisor).min >= 0)
    }

    /// Constant bounds by interval arithmetic: fast, but not always tight.
    pub fn compute_interval(&self, index: &Index) -> Interval {
        index.terms().iter().fold(Interval::from_point(index.constant_term()), |sum, term| {
            let factors = term.factors.iter().map(|atom| self.compute_atom_interval(atom));
            sum.saturating_add(factors.fold(Interval::from_point(term.coefficient), Interval::saturating_mul))
        })
    }

    /// Whether `cond` provably holds.
    pub fn can_prove(&self, cond: &Cond) -> bool {
        match cond {
            Cond::All(parts) => parts.iter().all(|part| self.can_prove(part)),
            Cond::NonNegative(index) => self.can_prove_non_negative(index),
            Cond::Zero(index) => self.can_prove_non_negative(index) && self.can_prove_non_negative(&-index),
            _ => cond.is_true() || self.guards.contains(cond) || self.can_refute(&!cond),
        }
    }

    pub fn can_prove_equal(&self, a: &Index, b: &Index) -> bool {
        a == b || self.can_prove(&Cond::new_zero(self.simplify_index(&(a - b))))
    }

    pub fn can_prove_non_negative(&self, index: &Index) -> bool {
        if let Some(value) = index.as_const() {
            return value >= 0;
        }
        let interval = self.compute_interval(index);
        if interval.min >= 0 || interval.max < 0 || self.is_interval_tight(index) {
            return interval.min >= 0;
        }
        self.can_refute(&Cond::NonNegative(-index - 1))
    }

    /// Whether `cond` is provably false: no values of the variables satisfy it together with these constraints.
    pub fn can_refute(&self, cond: &Cond) -> bool {
        solver::is_infeasible(self, cond)
    }

    /// Whether `index` is linear in independent variables, so that the solver cannot tighten its interval.
    fn is_interval_tight(&self, index: &Index) -> bool {
        index.terms().iter().all(|term| {
            let Some(Atom::Var(var)) = term.as_atom() else { return false };
            let is_coupled = |range: &VarRange| {
                !range.is_constant() && (range.var == *var || range.min.uses_var(var) || range.max.uses_var(var))
            };
            !self.ranges.iter().any(is_coupled) && !self.guards.iter().any(|guard| guard.uses_var(var))
        })
    }
}

impl VarRange {
    pub fn is_constant(&self) -> bool {
        self.min.as_const().is_some() && self.max.as_const().is_some()
    }
}
