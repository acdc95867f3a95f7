use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use tilery_base::DType;
use tilery_base::host::Distribution;

use crate::{Result, Tensor};

/// One generator per seed used in a run, so that samples differ within the run and repeat in the next.
#[derive(Default)]
pub struct Generators(BTreeMap<Option<u32>, Xoshiro256PlusPlus>);

impl Generators {
    pub fn sample_tensor(
        &mut self,
        distribution: Distribution,
        dtype: DType,
        shape: &[usize],
        seed: Option<u32>,
    ) -> Result<Tensor<'static>> {
        let create_generator =
            || Xoshiro256PlusPlus::seed_from_u64(seed.map_or_else(|| RandomState::new().hash_one(()), u64::from));
        let generator = self.0.entry(seed).or_insert_with(create_generator);
        Tensor::from_initializer(dtype, shape, |bytes| match (distribution, dtype) {
            (Distribution::Uniform, DType::F64) => fill_with_samples(bytes, || generator.random::<f64>().to_le_bytes()),
            (Distribution::Uniform, _) => fill_with_samples(bytes, || generator.random::<f32>().to_le_bytes()),
            (Distribution::Normal, DType::F64) => {
                fill_with_samples(bytes, || generator.sample::<f64, _>(StandardNormal).to_le_bytes())
            }
            (Distribution::Normal, _) => {
                fill_with_samples(bytes, || generator.sample::<f32, _>(StandardNormal).to_le_bytes())
            }
        })
    }
}

fn fill_with_samples<const N: usize>(bytes: &mut [u8], sample: impl FnMut() -> [u8; N]) {
    bytes.as_chunks_mut().0.fill_with(sample);
}
