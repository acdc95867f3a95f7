//! The simplifications that need to know the ranges of variables.

use crate::index::gcd;
use crate::{Atom, Cond, Constraints, Index, Op, Term};

impl Constraints {
    /// An index that has the same value wherever these constraints hold.
    pub fn simplify_index(&self, index: &Index) -> Index {
        let mut has_op = false;
        let simplified = index.map_atoms(&mut |atom| match atom {
            Atom::Var(var) => self.get_var_interval(var).as_point().map(Index::from),
            Atom::Op(op, operands) => {
                has_op = true;
                let (a, b) = (self.simplify_index(&operands.0), self.simplify_index(&operands.1));
                if a == operands.0 && b == operands.1 {
                    return self.simplify_op(*op, &a, &b);
                }
                let rebuilt = op.apply(&a, &b);
                Some(rebuilt.map_atoms(&mut |atom| match atom {
                    Atom::Var(_) => None,
                    Atom::Op(op, operands) => self.simplify_op(*op, &operands.0, &operands.1),
                }))
            }
        });
        if has_op { simplified.recombine_terms(self) } else { simplified }
    }

    /// A condition that has the same value wherever these constraints hold.
    pub fn simplify_cond(&self, cond: &Cond) -> Cond {
        match cond {
            Cond::Const(_) => cond.clone(),
            Cond::All(parts) => Cond::all(parts.iter().map(|part| self.simplify_cond(part)).collect::<Vec<_>>()),
            Cond::Any(parts) => Cond::any(parts.iter().map(|part| self.simplify_cond(part)).collect::<Vec<_>>()),
            _ => {
                let simplified = cond.map_indices(&mut |index| self.simplify_index(index));
                let decide = |part: &Cond| match part {
                    Cond::Const(_) => part.clone(),
                    _ if self.can_prove(part) => Cond::TRUE,
                    _ if self.can_prove(&!part) => Cond::FALSE,
                    _ => part.clone(),
                };
                Cond::all(simplified.get_conjuncts().iter().map(decide))
            }
        }
    }

    fn simplify_op(&self, op: Op, a: &Index, b: &Index) -> Option<Index> {
        match op {
            Op::Min | Op::Max => {
                let (first, second) = if op == Op::Min { (a, b) } else { (b, a) };
                if self.can_prove_non_negative(&(b - a)) {
                    Some(first.clone())
                } else {
                    self.can_prove_non_negative(&(a - b)).then(|| second.clone())
                }
            }
            Op::Div | Op::Mod => {
                if let Some(quotient) = self.find_constant_quotient(a, b) {
                    return Some(if op == Op::Div { quotient.into() } else { a - b * quotient });
                }
                let (high, low) = self.split_dividend(a, b)?;
                let coarse = self.simplify_index(&op.apply(&high, b));
                Some(if op == Op::Div { coarse } else { coarse + low })
            }
        }
    }

    fn find_constant_quotient(&self, dividend: &Index, divisor: &Index) -> Option<i64> {
        let quotients = self.compute_interval(dividend).apply_op(Op::Div, self.compute_interval(divisor));
        quotients.as_point().or_else(|| {
            let quotient = (!self.is_shallow).then(|| quotients.get_finite_min().unwrap_or(0))?;
            let remainder = dividend - divisor * quotient;
            let fits =
                self.can_prove_non_negative(&(divisor - 1 - &remainder)) && self.can_prove_non_negative(&remainder);
            fits.then_some(quotient)
        })
    }

    /// `dividend` as `high + low`, where some factor of `divisor` divides `high` and exceeds the non-negative `low`.
    /// The quotient is then independent of `low`.
    fn split_dividend(&self, dividend: &Index, divisor: &Index) -> Option<(Index, Index)> {
        let content = gcd(divisor.compute_coefficient_gcd(), divisor.constant_term().checked_abs()?);
        let candidates = dividend.terms().iter().map(|term| gcd(term.coefficient, content));
        let mut radices: Vec<Index> = candidates.filter(|radix| *radix > 1).map(Index::from).collect();
        radices.sort_by(|a, b| b.cmp(a));
        if let ([term], 0) = (divisor.terms(), divisor.constant_term()) {
            radices.extend(term.factors.iter().map(|atom| Index::from(atom.clone())));
        }
        radices.dedup();
        radices.iter().find_map(|radix| {
            let (high, low) = dividend.partition_terms(|term| Index::from(term.clone()).exact_div(radix).is_some());
            if high.is_const(0) || low.is_const(0) || self.compute_interval(divisor).min < 0 {
                return None;
            }
            let carry = radix * self.find_constant_quotient(&low, radix)?;
            let (high, low) = (high + &carry, low - carry);
            (!low.is_const(0)).then_some((high, low))
        })
    }
}

impl Index {
    /// Cancels `d * (x / d) + x % d` to `x`, and `min(x + 2, n) - x` to `min(2, n - x)`.
    fn recombine_terms(mut self, constraints: &Constraints) -> Index {
        while let Some(simpler) = self.terms().iter().find_map(|term| self.try_cancel_mod(term, constraints)) {
            self = simpler;
        }
        while let Some(simpler) = self.terms().iter().find_map(|term| self.try_absorb_into_extremum(term)) {
            self = simpler;
        }
        self
    }

    fn try_cancel_mod(&self, term: &Term, constraints: &Constraints) -> Option<Index> {
        let has_op = |term: &&Term| term.factors.iter().any(|atom| matches!(atom, Atom::Op(Op::Div | Op::Mod, _)));
        if self.terms().iter().filter(has_op).count() < 2 {
            return None;
        }
        term.factors.iter().find_map(|atom| {
            let Atom::Op(Op::Mod, operands) = atom else { return None };
            let (x, divisor) = &**operands;
            let with_quotient = |quotient: Index| {
                let expanded = self.map_atoms(&mut |other| (other == atom).then(|| x - &quotient * divisor));
                // A quotient that only merges with another would hide the mixed-radix structure of the index.
                let remains = |atom: &Atom| {
                    matches!(atom, Atom::Op(Op::Div, _))
                        && atom.has_var_where(&mut |var| !var.is_size())
                        && expanded.terms().iter().any(|x| x.factors.contains(atom))
                };
                let cancels = !quotient.terms().iter().flat_map(|term| &term.factors).any(remains);
                (cancels && expanded.count_atoms() < self.count_atoms()).then_some(expanded)
            };
            // The quotient that is to cancel has been simplified already.
            with_quotient(x / divisor).or_else(|| with_quotient(constraints.simplify_index(&(x / divisor))))
        })
    }

    fn try_absorb_into_extremum(&self, extremum: &Term) -> Option<Index> {
        let Some(Atom::Op(op @ (Op::Min | Op::Max), operands)) = extremum.as_atom() else { return None };
        let sign = Some(extremum.coefficient).filter(|coefficient| coefficient.abs() == 1)?;
        [&operands.0, &operands.1].into_iter().find_map(|operand| {
            let (cancelling, rest) = self.partition_terms(|term| {
                let cancels =
                    |inner: &Term| inner.factors == term.factors && inner.coefficient == -sign * term.coefficient;
                operand.terms().iter().any(cancels)
            });
            if cancelling.is_const(0) {
                return None;
            }
            let shift = cancelling * sign;
            let absorbed = rest - extremum.clone() + op.apply(&(&operands.0 + &shift), &(&operands.1 + &shift)) * sign;
            (absorbed.count_atoms() < self.count_atoms()).then_some(absorbed)
        })
    }
}
