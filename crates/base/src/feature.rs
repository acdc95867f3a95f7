//! Instruction set extensions, and their detection.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub type FeatureSet = BTreeSet<Feature>;

/// Each entry is a variant, the architecture whose `std::arch` macro detects it, and its name there.
macro_rules! define_features {
    ($($variant:ident $architecture:ident $name:tt,)*) => {
        /// Saved programs store a feature by index and tuning records by name, so new ones are only appended.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Feature {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl Feature {
            pub const ALL: &[Feature] = &[$(Feature::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Feature::$variant => $name,)*
                }
            }

            /// Whether the host CPU has this feature, and the operating system enables it.
            pub fn is_detected(self) -> bool {
                match self {
                    $(Feature::$variant => detect_feature!($architecture $name),)*
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
macro_rules! detect_feature {
    (x86_64 $name:tt) => {
        std::arch::is_x86_feature_detected!($name)
    };
    ($other:ident $name:tt) => {
        false
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! detect_feature {
    (aarch64 $name:tt) => {
        std::arch::is_aarch64_feature_detected!($name)
    };
    ($other:ident $name:tt) => {
        false
    };
}

define_features! {
    Avx2 x86_64 "avx2",
    Fma x86_64 "fma",
    F16c x86_64 "f16c",
    Bmi1 x86_64 "bmi1",
    Bmi2 x86_64 "bmi2",
    Lzcnt x86_64 "lzcnt",
    Movbe x86_64 "movbe",
    Avx512F x86_64 "avx512f",
    Avx512Bw x86_64 "avx512bw",
    Avx512Cd x86_64 "avx512cd",
    Avx512Dq x86_64 "avx512dq",
    Avx512Vl x86_64 "avx512vl",
    AvxVnni x86_64 "avxvnni",
    AvxVnniInt8 x86_64 "avxvnniint8",
    Avx512Vnni x86_64 "avx512vnni",
    Avx512Bf16 x86_64 "avx512bf16",
    Avx512Fp16 x86_64 "avx512fp16",
    Avx512Vbmi x86_64 "avx512vbmi",
    Neon aarch64 "neon",
    DotProd aarch64 "dotprod",
    I8mm aarch64 "i8mm",
    Bf16 aarch64 "bf16",
    Fp16 aarch64 "fp16",
    Sve aarch64 "sve",
    Sve2 aarch64 "sve2",
    Sm80 nvptx64 "sm_80",
    Sm90 nvptx64 "sm_90",
}
