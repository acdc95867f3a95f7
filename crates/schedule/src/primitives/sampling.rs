//! Seeded sampling. A trace records each decision, so replaying it samples nothing.

use fastrand::Rng;
use tilery_ir::Var;

use super::loops::{MAX_FACTOR, MAX_FACTOR_COUNT};
use crate::error::bail;
use crate::trace::args;
use crate::{Result, Schedule};

impl Schedule {
    /// `count` factors whose product is the loop's extent, the last at most `max_innermost`. Any such list can be
    /// drawn. A `decision` is checked and returned instead.
    pub fn sample_perfect_tile(
        &mut self,
        var: &Var,
        count: usize,
        max_innermost: i64,
        decision: Option<Vec<i64>>,
    ) -> Result<Vec<i64>> {
        let mut rng = self.rng.clone();
        let extent = self.extent(var)?;
        let constant_extent = extent.as_const().filter(|extent| (1..=MAX_FACTOR).contains(extent));
        let valid_extent = constant_extent.filter(|_| (1..=MAX_FACTOR_COUNT).contains(&count) && max_innermost >= 1);
        let factors =
            decision.or_else(|| valid_extent.map(|extent| sample_tile_factors(&mut rng, extent, count, max_innermost)));
        let factors = self.apply_primitive("sample_perfect_tile", args![var, count, max_innermost, &factors], |_| {
            let (Some(extent), Some(factors)) = (valid_extent, factors) else {
                bail!(
                    InvalidArgument,
                    "this takes a constant extent from 1 to {MAX_FACTOR}, 1 to {MAX_FACTOR_COUNT} factors and a positive \
                     limit, but has the extent {extent}, {count} factors and the limit {max_innermost}"
                )
            };
            let product = factors.iter().try_fold(1i64, |product, factor| product.checked_mul(*factor).filter(|_| *factor > 0));
            if factors.len() != count || product != Some(extent) || factors[count - 1] > max_innermost {
                bail!(InvalidArgument, "{factors:?} are not {count} factors of {extent}, the last at most {max_innermost}");
            }
            Ok(factors)
        })?;
        self.rng = rng;
        Ok(factors)
    }

    /// One of `candidates`, sampled in proportion to `weights`, or the one at the index `decision`.
    pub fn sample_categorical(&mut self, candidates: &[i64], weights: &[f64], decision: Option<usize>) -> Result<i64> {
        let mut rng = self.rng.clone();
        let total_weight: f64 = weights.iter().sum();
        let mut remaining = rng.f64() * total_weight;
        let sampled_index = weights.iter().position(|weight| {
            remaining -= weight;
            remaining < 0.0
        });
        let candidate_index = decision.or(sampled_index).or(weights.iter().rposition(|weight| *weight > 0.0));
        let choice = self.apply_primitive("sample_categorical", args![candidates, weights, candidate_index], |_| {
            let is_distribution =
                weights.iter().all(|weight| *weight >= 0.0) && total_weight > 0.0 && total_weight.is_finite();
            if weights.len() != candidates.len() || !is_distribution {
                bail!(InvalidArgument, "give each candidate a finite weight, none negative and not all zero");
            }
            match candidate_index.and_then(|candidate_index| candidates.get(candidate_index)) {
                Some(choice) => Ok(*choice),
                None => {
                    bail!(InvalidArgument, "the decision must be an index into {} candidates", candidates.len())
                }
            }
        })?;
        self.rng = rng;
        Ok(choice)
    }
}

/// Samples the innermost factor, then assigns each prime factor of the rest to one of the others.
fn sample_tile_factors(rng: &mut Rng, extent: i64, count: usize, max_innermost: i64) -> Vec<i64> {
    if count == 1 {
        return vec![extent];
    }
    let low_divisors = (1..=extent.isqrt()).filter(|divisor| extent % divisor == 0);
    let mut allowed: Vec<i64> =
        low_divisors.flat_map(|factor| [factor, extent / factor]).filter(|factor| *factor <= max_innermost).collect();
    allowed.dedup();
    let mut factors = vec![1; count];
    factors[count - 1] = allowed[rng.usize(..allowed.len())];
    let (mut rest, mut prime) = (extent / factors[count - 1], 2);
    while rest > 1 {
        if prime * prime > rest {
            prime = rest;
        }
        while rest % prime == 0 {
            factors[rng.usize(..count - 1)] *= prime;
            rest /= prime;
        }
        prime += 1;
    }
    factors
}
