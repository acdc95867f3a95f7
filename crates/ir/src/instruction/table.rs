//! The instruction table.

use tilery_base::Feature;

use super::Instruction;
use super::InstructionEmitter::{Accumulate, MultiplyAddPairsTwice, WarpMatmul, WidenMultiplyAddPairs};
use super::InstructionOperation::{DotProduct, Matmul};
use crate::{DType, PackedDot};

/// A CPU core is taken to have two vector multiplier pipes.
const MULTIPLIES_PER_CYCLE: f64 = 2.0;

pub const INSTRUCTIONS: &[Instruction] = &[
    // LLVM selects `pmaddwd` or `vpdpwssd` for it on x86-64, and `smull` on AArch64.
    Instruction {
        name: "pmaddwd",
        operation: DotProduct { dot: PackedDot::Halves, lane_count: 8 },
        required_features: &[],
        throughput: MULTIPLIES_PER_CYCLE,
        emitter: WidenMultiplyAddPairs,
    },
    Instruction {
        name: "vpmaddubsw_256",
        operation: DotProduct { dot: PackedDot::SaturatingBytes, lane_count: 8 },
        required_features: &[Feature::Avx2],
        throughput: MULTIPLIES_PER_CYCLE / 2.0,
        emitter: MultiplyAddPairsTwice(["llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"]),
    },
    Instruction {
        name: "vpmaddubsw_512",
        operation: DotProduct { dot: PackedDot::SaturatingBytes, lane_count: 16 },
        required_features: &[Feature::Avx512Bw],
        throughput: MULTIPLIES_PER_CYCLE / 2.0,
        emitter: MultiplyAddPairsTwice(["llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"]),
    },
    Instruction {
        name: "vpdpbusd_256_vex",
        operation: DotProduct { dot: PackedDot::Bytes, lane_count: 8 },
        required_features: &[Feature::AvxVnni],
        throughput: MULTIPLIES_PER_CYCLE,
        emitter: Accumulate("llvm.x86.avx512.vpdpbusd.256"),
    },
    Instruction {
        name: "vpdpbusd_256",
        operation: DotProduct { dot: PackedDot::Bytes, lane_count: 8 },
        required_features: &[Feature::Avx512Vnni, Feature::Avx512Vl],
        throughput: MULTIPLIES_PER_CYCLE,
        emitter: Accumulate("llvm.x86.avx512.vpdpbusd.256"),
    },
    Instruction {
        name: "vpdpbusd_512",
        operation: DotProduct { dot: PackedDot::Bytes, lane_count: 16 },
        required_features: &[Feature::Avx512Vnni],
        throughput: MULTIPLIES_PER_CYCLE,
        emitter: Accumulate("llvm.x86.avx512.vpdpbusd.512"),
    },
    Instruction {
        name: "sdot_128",
        operation: DotProduct { dot: PackedDot::SignedBytes, lane_count: 4 },
        required_features: &[Feature::DotProd],
        throughput: MULTIPLIES_PER_CYCLE,
        emitter: Accumulate("llvm.aarch64.neon.sdot"),
    },
    define_mma("mma_m16n8k16_float16", [DType::F16; 2], "llvm.nvvm.mma.m16n8k16.row.col.f32.f32"),
    define_mma("mma_m16n8k16_bfloat16", [DType::BF16; 2], "llvm.nvvm.mma.m16n8k16.row.col.bf16"),
    define_mma("mma_m16n8k8_float32", [DType::F32; 2], "llvm.nvvm.mma.m16n8k8.row.col.tf32"),
    define_mma("mma_m16n8k32_int8", [DType::I8; 2], "llvm.nvvm.mma.m16n8k32.row.col.s8"),
    define_mma("mma_m16n8k32_uint8", [DType::U8; 2], "llvm.nvvm.mma.m16n8k32.row.col.u8"),
    define_mma("mma_m16n8k32_uint8_int8", [DType::U8, DType::I8], "llvm.nvvm.mma.m16n8k32.row.col.u8.s8"),
    define_mma("mma_m16n8k32_int8_uint8", [DType::I8, DType::U8], "llvm.nvvm.mma.m16n8k32.row.col.s8.u8"),
];

const fn define_mma(name: &'static str, operand_dtypes: [DType; 2], llvm_intrinsic: &'static str) -> Instruction {
    Instruction {
        name,
        operation: Matmul { operand_dtypes },
        required_features: &[Feature::Sm80],
        // An A100 multiprocessor does 1024 float16 multiply-adds per cycle, and in inverse proportion for other widths.
        throughput: 0.5,
        emitter: WarpMatmul(llvm_intrinsic),
    }
}
