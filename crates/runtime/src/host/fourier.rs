//! The discrete Fourier transform at lengths that are dynamic or have a large prime factor.

use std::sync::Arc;

use num_complex::Complex64;
use rustfft::{Fft, FftDirection, FftPlannerScalar};
use tilery_base::DType;

use super::parallel::{get_items_per_task, run_tasks};
use super::{allocate_zeros, get_elements_mut};
use crate::pool::ThreadTeam;
use crate::{Result, Tensor};

const MAX_PLAN_COUNT: usize = 4;

/// The most recently created plans, whose twiddle factors cost more to compute than a transform does.
#[derive(Default)]
pub struct PlanCache(Vec<Arc<dyn Fft<f64>>>);

impl PlanCache {
    fn get_plan(&mut self, length: usize, direction: FftDirection) -> Arc<dyn Fft<f64>> {
        let cached = self.0.iter().find(|plan| plan.len() == length && plan.fft_direction() == direction);
        cached.cloned().unwrap_or_else(|| {
            self.0.truncate(MAX_PLAN_COUNT - 1);
            self.0.insert(0, FftPlannerScalar::new().plan_fft(length, direction));
            Arc::clone(&self.0[0])
        })
    }
}

pub fn transform_rows(
    team: &mut ThreadTeam,
    plans: &mut PlanCache,
    x: &Tensor,
    inverse: bool,
) -> Result<Tensor<'static>> {
    let mut spectrum = allocate_zeros(DType::F64, x.shape())?;
    if spectrum.count_elements() == 0 {
        return Ok(spectrum);
    }
    let (row_count, length) = (x.shape()[0], x.shape()[1]);
    let plan = plans.get_plan(length, if inverse { FftDirection::Inverse } else { FftDirection::Forward });
    let chunk_len = length * get_items_per_task(row_count, length * (length.ilog2() as usize + 1));
    let output = get_elements_mut::<Complex64>(&mut spectrum);
    run_tasks(
        team,
        output.chunks_mut(chunk_len).zip(x.bytes().chunks(chunk_len * size_of::<Complex64>())),
        |(rows, input)| {
            bytemuck::cast_slice_mut(rows).copy_from_slice(input);
            plan.process(rows);
        },
    );
    Ok(spectrum)
}
