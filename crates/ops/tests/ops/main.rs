//! Checks each operator against naive loops. The interpreter evaluates the tensor expressions and traps out-of-bounds
//! reads.

mod arithmetic;
mod array;
mod contractions;
mod indexing;
mod movement;
mod resampling;
mod stencils;

use array::Array;
use fastrand::Rng;
use tilery_ir::te::{Tensor, evaluate_f64};
use tilery_ir::{DType, Index, Trap, Var};

/// The inputs of one check.
pub struct Case {
    pub rng: Rng,
    inputs: Vec<(Tensor, Vec<f64>)>,
    sizes: Vec<(Var, i64)>,
}

/// Runs `check` on some seeded cases.
pub fn run_random_cases(default_count: u64, check: impl Fn(&mut Case)) {
    let count = std::env::var("TILERY_FUZZ_CASES").map_or(default_count, |count| count.parse().unwrap());
    (0..count).for_each(|seed| check(&mut Case::new(seed)));
}

pub fn to_indices(numbers: &[i64]) -> Vec<Index> {
    numbers.iter().copied().map(Index::from).collect()
}

impl Case {
    pub fn new(seed: u64) -> Case {
        Case { rng: Rng::with_seed(seed), inputs: Vec::new(), sizes: Vec::new() }
    }

    pub fn generate_integers(&mut self, count: usize, range: std::ops::RangeInclusive<i64>) -> Vec<i64> {
        (0..count).map(|_| self.rng.i64(range.clone())).collect()
    }

    /// Adds an input of static `shape` with random float32 elements.
    pub fn add_random_input(&mut self, shape: &[i64]) -> (Tensor, Array) {
        self.add_dynamic_input(shape, &[])
    }

    /// Adds an input with random float32 elements. Each of `dynamic_axes` may have a symbolic extent.
    pub fn add_dynamic_input(&mut self, shape: &[i64], dynamic_axes: &[usize]) -> (Tensor, Array) {
        let array = Array::from_fn(shape, |_| f64::from(self.rng.f32() * 4.0 - 2.0));
        let mut extents = to_indices(shape);
        for &axis in dynamic_axes {
            if self.rng.bool() {
                let size = Var::size("n");
                extents[axis] = (&size).into();
                self.sizes.push((size, shape[axis]));
            }
        }
        self.inputs.push((Tensor::placeholder("x", DType::F32, &extents), array.elements.clone()));
        (self.inputs[self.inputs.len() - 1].0.clone(), array)
    }

    pub fn add_input(&mut self, dtype: DType, shape: &[i64], elements: &[f64]) -> Tensor {
        let tensor = Tensor::placeholder("x", dtype, &to_indices(shape));
        self.inputs.push((tensor.clone(), elements.to_vec()));
        tensor
    }

    pub fn evaluate_tensor(&self, result: &Tensor) -> Result<Vec<f64>, Trap> {
        let inputs: Vec<(&Tensor, &[f64])> = self.inputs.iter().map(|(tensor, values)| (tensor, &values[..])).collect();
        evaluate_f64(result, &inputs, &self.sizes)
    }

    #[track_caller]
    pub fn assert_matches(&self, result: tilery_ops::Result<Tensor>, expected: &Array) {
        let result = result.unwrap();
        let value = |var: &Var| self.sizes.iter().find(|(size, _)| size == var).map(|(_, value)| *value);
        let shape: Vec<i64> = result.shape().iter().map(|extent| extent.evaluate(&value).unwrap()).collect();
        assert_eq!(shape, expected.shape, "the shape of {result:?}");
        for (offset, (actual, expected_value)) in
            self.evaluate_tensor(&result).unwrap().iter().zip(&expected.elements).enumerate()
        {
            let is_close =
                expected_value.is_finite() && (actual - expected_value).abs() <= 1e-5 * (1.0 + expected_value.abs());
            let agrees = is_close || actual == expected_value || (actual.is_nan() && expected_value.is_nan());
            assert!(agrees, "element {offset} of {result:?} is {actual}, not {expected_value}");
        }
    }
}

#[track_caller]
pub fn assert_rejected<T: std::fmt::Debug>(result: tilery_ops::Result<T>, expected_message: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected_message), "{message}");
}
