//! Hardware instructions that ordinary arithmetic does not reach. Each is one row of a table.

mod description;
mod table;

use tilery_base::{Feature, Target};

use crate::{Annotation, Block, DType, PackedDot};

#[derive(Debug, PartialEq)]
pub struct Instruction {
    /// Traces and scheduled functions store it, so it never changes.
    pub name: &'static str,
    pub operation: InstructionOperation,
    pub required_features: &'static [Feature],
    /// Issues per cycle on a typical CPU core or GPU multiprocessor.
    pub throughput: f64,
    pub emitter: InstructionEmitter,
}

/// What an instruction computes. [`Instruction::build_description`] states it as loops.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InstructionOperation {
    /// `C[i] += A[i, k] * B[i, k]`, where the `k` elements of a lane fill 32 bits.
    DotProduct { dot: PackedDot, lane_count: u32 },
    /// A warp's `C[16, 8] += A[16, k] * B[8, k]`, where `k` elements are 32 bytes.
    Matmul { operand_dtypes: [DType; 2] },
}

/// The LLVM IR of an instruction. It is data, since only the code generator links LLVM.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InstructionEmitter {
    /// This LLVM intrinsic, called on the accumulator and the two operands.
    Accumulate(&'static str),
    /// Two LLVM intrinsics that multiply and add adjacent pairs: the operands' bytes, and then that result by ones.
    MultiplyAddPairsTwice([&'static str; 2]),
    /// Target-independent IR for any lane count: sign extension, multiplication, and addition of adjacent lanes.
    WidenMultiplyAddPairs,
    /// This LLVM intrinsic, called on each lane's registers of the two fragments and the accumulator.
    WarpMatmul(&'static str),
}

impl Instruction {
    pub const ALL: &[Instruction] = table::INSTRUCTIONS;

    pub fn find_by_name(name: &str) -> Option<&'static Instruction> {
        Instruction::ALL.iter().find(|instruction| instruction.name == name)
    }

    /// The tensor-core instruction whose operands both have `dtype`.
    pub fn find_matmul(dtype: DType) -> Option<&'static Instruction> {
        let operation = InstructionOperation::Matmul { operand_dtypes: [dtype; 2] };
        Instruction::ALL.iter().find(|instruction| instruction.operation == operation)
    }

    /// The supported instruction with the most multiply-adds per cycle among those that `is_candidate` accepts.
    pub fn select_fastest(
        target: &Target,
        is_candidate: impl Fn(&Instruction) -> bool,
    ) -> Option<&'static Instruction> {
        let candidates = Instruction::ALL.iter().filter(|row| is_candidate(row) && row.is_supported(target));
        candidates.max_by(|a, b| a.get_multiply_adds_per_cycle().total_cmp(&b.get_multiply_adds_per_cycle()))
    }

    /// Which of `candidates` the target computes fastest. `None` if it has an instruction for none.
    pub fn select_dot(target: &Target, candidates: &[PackedDot]) -> Option<PackedDot> {
        Instruction::select_fastest(target, |row| row.as_dot().is_some_and(|dot| candidates.contains(&dot)))?.as_dot()
    }

    pub fn is_supported(&self, target: &Target) -> bool {
        self.required_features.iter().all(|feature| target.is_enabled(*feature))
    }

    pub fn as_dot(&self) -> Option<PackedDot> {
        if let InstructionOperation::DotProduct { dot, .. } = self.operation { Some(dot) } else { None }
    }

    /// Whether this computes `dot` on vectors of `lane_count` lanes.
    pub fn implements_dot(&self, dot: PackedDot, lane_count: u32) -> bool {
        match self.emitter {
            InstructionEmitter::WidenMultiplyAddPairs => self.as_dot() == Some(dot),
            _ => self.operation == InstructionOperation::DotProduct { dot, lane_count },
        }
    }

    pub fn get_multiply_adds_per_cycle(&self) -> f64 {
        self.throughput * self.operation.get_extents().iter().product::<i64>() as f64
    }
}

impl Block {
    /// The key under which `tensorize` records the name of the intrinsic.
    pub const INTRINSIC_ANNOTATION: &str = "intrinsic";

    /// The tensor-core instruction that this block was tensorized with.
    pub fn get_matmul_instruction(&self) -> Option<&'static Instruction> {
        let Annotation::Text(name) = self.annotations.get(Block::INTRINSIC_ANNOTATION)? else { return None };
        Instruction::find_by_name(name).filter(|row| matches!(row.operation, InstructionOperation::Matmul { .. }))
    }
}

impl InstructionOperation {
    /// The extents of the spatial axes, and last of the reduction axis.
    pub fn get_extents(self) -> Vec<i64> {
        match self {
            InstructionOperation::DotProduct { dot, lane_count } => vec![lane_count.into(), dot.get_element_count()],
            InstructionOperation::Matmul { operand_dtypes } => vec![16, 8, 32 / operand_dtypes[0].byte_width() as i64],
        }
    }

    /// Of `A`, `B` and the accumulator `C`.
    pub fn get_dtypes(self) -> [DType; 3] {
        let [left, right] = match self {
            InstructionOperation::DotProduct { dot: PackedDot::Halves, .. } => [DType::I16; 2],
            InstructionOperation::DotProduct { dot, .. } if dot.is_left_unsigned() => [DType::U8, DType::I8],
            InstructionOperation::DotProduct { .. } => [DType::I8; 2],
            InstructionOperation::Matmul { operand_dtypes } => operand_dtypes,
        };
        [left, right, if left.is_float() { DType::F32 } else { DType::I32 }]
    }
}
