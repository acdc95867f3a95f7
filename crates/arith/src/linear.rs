//! Refutes linear systems over the integers: exact elimination of equations, then Fourier-Motzkin with rounding.
//!
//! A row that would overflow is dropped, which can only hide a contradiction.

use smallvec::SmallVec;

use crate::index::gcd;

/// Elimination can square the row count; above this limit the system is assumed feasible.
const MAX_ROWS: usize = 256;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Row {
    pub coefficients: SmallVec<i64, 20>,
    constant: i64,
}

#[derive(Default)]
pub(crate) struct LinearSystem {
    pub equations: Vec<Row>,
    pub inequalities: Vec<Row>,
}

impl Row {
    pub fn from_constant(column_count: usize, constant: i64) -> Row {
        Row { coefficients: smallvec::from_elem(0, column_count), constant }
    }

    /// `self * p + other * q`
    fn combine(&self, p: i64, other: &Row, q: i64) -> Option<Row> {
        let combine_entries =
            |a: i64, b: i64| a.checked_mul(p)?.checked_add(b.checked_mul(q)?).filter(|sum| *sum != i64::MIN);
        let mut row = Row::from_constant(self.coefficients.len(), combine_entries(self.constant, other.constant)?);
        for ((sum, a), b) in row.coefficients.iter_mut().zip(&self.coefficients).zip(&other.coefficients) {
            *sum = combine_entries(*a, *b)?;
        }
        Some(row)
    }

    /// Divides out the coefficients' common factor, rounding the constant down. Returns the factor.
    fn normalize(&mut self) -> i64 {
        let mut factor = 0;
        for &coefficient in self.coefficients.iter().filter(|coefficient| **coefficient != 0) {
            factor = gcd(coefficient, factor);
            if factor == 1 {
                return 1;
            }
        }
        if factor > 1 {
            self.coefficients.iter_mut().for_each(|coefficient| *coefficient /= factor);
            self.constant = self.constant.div_euclid(factor);
        }
        factor
    }
}

impl LinearSystem {
    /// Subtracts the coefficients that it processes from `remaining_operations`, and gives up when that reaches zero.
    pub fn prove_infeasible(mut self, remaining_operations: &mut usize) -> bool {
        self.refute_equations() || self.refute_inequalities(remaining_operations)
    }

    fn refute_equations(&mut self) -> bool {
        while let Some(mut equation) = self.equations.pop() {
            let constant = equation.constant;
            match equation.normalize() {
                0 if constant == 0 => continue,
                factor if factor == 0 || constant % factor != 0 => return true,
                _ => {}
            }
            let nonzero = equation.coefficients.iter().copied().enumerate().filter(|(_, value)| *value != 0);
            let Some((pivot, pivot_coefficient)) = nonzero.min_by_key(|(_, value)| value.abs()) else { continue };
            // Adding `step` times its pivot coefficient to a row either solves for the pivot or, as one round of
            // Euclid's algorithm, changes variables so that the equation's other coefficients shrink.
            let mut step = equation.clone();
            step.coefficients.iter_mut().for_each(|coefficient| *coefficient /= pivot_coefficient);
            if pivot_coefficient.abs() == 1 {
                let Some(constant) = step.constant.checked_div(pivot_coefficient) else { continue };
                step.constant = constant;
            } else {
                (step.coefficients[pivot], step.constant) = (0, 0);
                self.equations.push(equation);
            }
            for rows in [&mut self.equations, &mut self.inequalities] {
                rows.retain_mut(|row| match row.coefficients[pivot] {
                    0 => true,
                    multiple => row.combine(1, &step, -multiple).map(|changed| *row = changed).is_some(),
                });
            }
        }
        false
    }

    fn refute_inequalities(self, remaining_operations: &mut usize) -> bool {
        let mut rows = self.inequalities;
        loop {
            let mut contradiction = false;
            rows.retain_mut(|row| {
                let is_constant = row.normalize() == 0;
                contradiction |= is_constant && row.constant < 0;
                !is_constant
            });
            *remaining_operations =
                remaining_operations.saturating_sub(rows.first().map_or(0, |row| rows.len() * row.coefficients.len()));
            if contradiction || rows.is_empty() || rows.len() > MAX_ROWS || *remaining_operations == 0 {
                return contradiction;
            }
            rows.sort_unstable();
            rows.dedup_by(|looser, tighter| looser.coefficients == tighter.coefficients);
            let column = select_elimination_column(&rows);
            let bounds: Vec<Row> = rows.extract_if(.., |row| row.coefficients[column] != 0).collect();
            for lower in bounds.iter().filter(|row| row.coefficients[column] > 0) {
                for upper in bounds.iter().filter(|row| row.coefficients[column] < 0) {
                    rows.extend(lower.combine(-upper.coefficients[column], upper, lower.coefficients[column]));
                }
            }
        }
    }
}

/// Prefers a column whose elimination loses no integer information, then one that adds few rows.
fn select_elimination_column(rows: &[Row]) -> usize {
    let cost = |column: usize| {
        let (mut counts, mut has_non_unit) = ([0i64; 2], [false; 2]);
        for coefficient in rows.iter().map(|row| row.coefficients[column]).filter(|value| *value != 0) {
            counts[usize::from(coefficient > 0)] += 1;
            has_non_unit[usize::from(coefficient > 0)] |= coefficient.abs() > 1;
        }
        (counts == [0, 0], has_non_unit == [true, true], counts[0] * counts[1] - counts[0] - counts[1])
    };
    (0..rows[0].coefficients.len()).min_by_key(|column| cost(*column)).unwrap_or(0)
}
