//! The target as format version 1 of saved programs and tuning records stores it.

use serde::Deserialize;

use crate::{Feature, Isa, Pipes, Target};

#[derive(Deserialize)]
pub struct TargetV1 {
    isa: Isa,
    byte_dot_product: bool,
    vector_bytes: usize,
    vector_registers: usize,
    fma_in_flight: usize,
    l1_bytes: usize,
    l2_bytes: usize,
    threads: usize,
}

impl From<TargetV1> for Target {
    fn from(stored: TargetV1) -> Target {
        let dot_product_feature = match stored.isa {
            Isa::Avx2 => Some(Feature::AvxVnni),
            Isa::Avx512 => Some(Feature::Avx512Vnni),
            Isa::Neon => Some(Feature::DotProd),
            Isa::Cuda(_) => None,
        };
        let generic =
            Target::from_isa(stored.isa).with_features(dot_product_feature.filter(|_| stored.byte_dot_product));
        Target {
            vector_bytes: stored.vector_bytes,
            vector_registers: stored.vector_registers,
            fma_pipes: Pipes { count: stored.fma_in_flight.div_ceil(generic.fma_pipes.latency), ..generic.fma_pipes },
            l1_bytes: stored.l1_bytes,
            l2_bytes: stored.l2_bytes,
            threads: stored.threads,
            ..generic
        }
    }
}
