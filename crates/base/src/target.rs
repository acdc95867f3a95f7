use std::str::FromStr;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::gpu::Gpu;
use crate::{DType, Feature, FeatureSet};

/// An architecture with a baseline of features.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Isa {
    Avx2,
    Avx512,
    Neon,
    Cuda(Gpu),
}

impl Isa {
    /// The features that any code for this ISA may use.
    pub fn get_baseline_features(self) -> FeatureSet {
        use Feature::*;
        const X86_64_V3: [Feature; 7] = [Avx2, Fma, F16c, Bmi1, Bmi2, Lzcnt, Movbe];
        match self {
            Isa::Avx2 => X86_64_V3.into(),
            Isa::Avx512 => X86_64_V3.into_iter().chain([Avx512F, Avx512Bw, Avx512Cd, Avx512Dq, Avx512Vl]).collect(),
            Isa::Neon => [Neon].into(),
            Isa::Cuda(gpu) if gpu.capability >= Gpu::SM_90.capability => [Sm80, Sm90].into(),
            Isa::Cuda(_) => [Sm80].into(),
        }
    }

    /// The features beyond the baseline that the instruction table has rows for. LLVM has the same names for them.
    fn get_usable_extensions(self) -> &'static [Feature] {
        match self {
            Isa::Avx2 => &[Feature::AvxVnni],
            Isa::Avx512 => &[Feature::Avx512Vnni],
            Isa::Neon => &[Feature::DotProd],
            Isa::Cuda(_) => &[],
        }
    }
}

/// The execution pipes of one kind in a core. Each starts one vector instruction per cycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pipes {
    pub count: usize,
    /// In cycles.
    pub latency: usize,
}

impl Pipes {
    /// The independent instructions that must be in flight to keep the pipes busy.
    pub fn get_in_flight_count(self) -> usize {
        self.count * self.latency
    }
}

/// The processor that rules and the code generator compile for.
///
/// Saved programs and tuning records store it: a change of its fields is a new format version of both.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Target {
    pub isa: Isa,
    /// All that the processor has. Code uses only [`Target::get_enabled_features`].
    pub features: FeatureSet,
    pub vector_bytes: usize,
    pub vector_registers: usize,
    pub fma_pipes: Pipes,
    /// Floating-point adders beside the FMA pipes. With a count of zero, additions compete with multiply-adds.
    pub fadd_pipes: Pipes,
    pub l1_bytes: usize,
    pub l2_bytes: usize,
    /// Zero if there is none.
    pub l3_bytes: usize,
    /// The physical cores that share `l3_bytes`, or a GPU's multiprocessors.
    pub core_count: usize,
    /// The thread count that kernels are partitioned for. They are correct on any count.
    pub threads: usize,
}

impl Target {
    /// A typical single core with the baseline features of `isa`, and its share of the L3 cache.
    pub fn from_isa(isa: Isa) -> Target {
        let (vector_bytes, vector_registers, fma_pipe_count, [l1_kib, l2_kib, l3_kib]) = match isa {
            Isa::Avx2 => (32, 16, 2, [32, 512, 2048]),
            Isa::Avx512 => (64, 32, 2, [32, 1024, 2048]),
            Isa::Neon => (16, 32, 4, [64, 1024, 512]),
            Isa::Cuda(_) => (16, 255 / 4, 1, [128, 40 << 10, 0]),
        };
        Target {
            isa,
            features: isa.get_baseline_features(),
            vector_bytes,
            vector_registers,
            fma_pipes: Pipes { count: fma_pipe_count, latency: 4 },
            fadd_pipes: Pipes { count: 0, latency: 4 },
            l1_bytes: l1_kib << 10,
            l2_bytes: l2_kib << 10,
            l3_bytes: l3_kib << 10,
            core_count: if let Isa::Cuda(gpu) = isa { gpu.multiprocessors } else { 1 },
            threads: 1,
        }
    }

    /// The host, with its available parallelism. AVX2 is the minimum on x86-64; the loader checks for it.
    pub fn detect_native() -> Target {
        static HOST: LazyLock<Target> = LazyLock::new(crate::native::detect_host);
        HOST.clone().with_threads(std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// This target with `features` added.
    pub fn with_features(mut self, features: impl IntoIterator<Item = Feature>) -> Target {
        self.features.extend(features);
        self
    }

    /// The features beyond the ISA's baseline that generated code may use.
    pub fn get_enabled_extensions(&self) -> impl Iterator<Item = Feature> {
        self.isa.get_usable_extensions().iter().copied().filter(|feature| self.features.contains(feature))
    }

    /// What generated code may use, and so what the loader requires of a processor.
    pub fn get_enabled_features(&self) -> FeatureSet {
        self.isa.get_baseline_features().into_iter().chain(self.get_enabled_extensions()).collect()
    }

    pub fn is_enabled(&self, feature: Feature) -> bool {
        self.get_enabled_features().contains(&feature)
    }

    /// Whether tuning results for one target apply to the other.
    ///
    /// The L3 cache, the core count and unused features differ between virtual machines on one processor model, and
    /// version 1 records have neither them nor the FADD pipes.
    pub fn is_tuning_compatible(&self, other: &Target) -> bool {
        let build_key = |target: &Target| Target {
            features: target.get_enabled_features(),
            fadd_pipes: self.fadd_pipes,
            l3_bytes: self.l3_bytes,
            core_count: self.core_count,
            ..target.clone()
        };
        build_key(self) == build_key(other)
    }

    pub fn as_gpu(&self) -> Option<&Gpu> {
        if let Isa::Cuda(gpu) = &self.isa { Some(gpu) } else { None }
    }

    pub fn with_threads(self, threads: usize) -> Target {
        Target { threads, ..self }
    }

    /// The number of `dtype` elements in a vector register.
    pub fn get_lane_count(&self, dtype: DType) -> usize {
        self.vector_bytes / dtype.byte_width()
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(name: &str) -> Result<Target, String> {
        let native = Target::detect_native();
        let isa = match name {
            "native" => return Ok(native),
            "x86-64-v3" => Isa::Avx2,
            "x86-64-v4" => Isa::Avx512,
            "aarch64" => Isa::Neon,
            "sm_80" => Isa::Cuda(Gpu::SM_80),
            "sm_90" => Isa::Cuda(Gpu::SM_90),
            _ => {
                let target_names = "native, x86-64-v3, x86-64-v4, aarch64, sm_80 or sm_90";
                return Err(format!("unknown target {name:?}; expected {target_names}"));
            }
        };
        Ok(Target::from_isa(isa).with_threads(native.threads))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_requires_only_the_features_that_it_may_use() {
        let detected = [Feature::AvxVnni, Feature::Avx512Vnni, Feature::Avx512Bf16];
        let target = Target::from_isa(Isa::Avx512).with_features(detected);
        assert_eq!(detected.map(|feature| target.is_enabled(feature)), [false, true, false]);
        assert!(target.is_enabled(Feature::Avx2));
    }

    #[test]
    fn tuning_results_apply_across_instance_sizes_but_not_across_instruction_sets() {
        let target = Target::from_isa(Isa::Avx512);
        let larger =
            Target { core_count: 64, l3_bytes: 256 << 20, ..target.clone().with_features([Feature::Avx512Bf16]) };
        assert!(target.is_tuning_compatible(&larger));
        assert!(!target.is_tuning_compatible(&target.clone().with_features([Feature::Avx512Vnni])));
        assert!(!target.is_tuning_compatible(&target.clone().with_threads(2)));
        assert!(!target.is_tuning_compatible(&Target { l2_bytes: 2 << 20, ..target.clone() }));
    }

    #[test]
    fn the_host_has_every_feature_of_its_target() {
        let host = Target::detect_native();
        assert!(host.features.iter().all(|feature| feature.is_detected()), "{host:?}");
        assert!(host.core_count >= 1 && host.l1_bytes < host.l2_bytes, "{host:?}");
    }
}
