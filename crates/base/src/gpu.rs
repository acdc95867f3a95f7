//! NVIDIA GPUs: their target description, and the calling convention of their kernels.
//!
//! A GPU kernel is a [`Module`]. Its buffers are dense, row-major and aligned to [`ALIGNMENT`] bytes, and one that it
//! writes overlaps no other. A caller supplies *sizes*: the function's own, followed by the counts that steps refer to.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The alignment of every buffer and of the workspace, in bytes.
pub const ALIGNMENT: usize = 16;

/// The number of threads in a warp.
pub const WARP_SIZE: usize = 32;

pub const MAX_BLOCK_THREADS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gpu {
    /// The compute capability as in `sm_80`. Code also runs on later ones.
    pub capability: u32,
    /// The multiprocessor count that kernels are partitioned for. They are correct on any count.
    pub multiprocessors: usize,
    /// The maximum shared memory of one thread block.
    pub shared_bytes: usize,
    pub precision: Precision,
}

/// The precision that float32 matmul operands are rounded to. Accumulators stay float32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Precision {
    #[default]
    Fp32,
    Tf32,
    Fp16,
    Bf16,
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(name: &str) -> Result<Precision, String> {
        match name {
            "fp32" => Ok(Precision::Fp32),
            "tf32" => Ok(Precision::Tf32),
            "fp16" => Ok(Precision::Fp16),
            "bf16" => Ok(Precision::Bf16),
            _ => Err(format!("precision {name:?} is not supported; use fp32, tf32, fp16 or bf16")),
        }
    }
}

impl Gpu {
    /// An A100, with no more shared memory than every later GPU has.
    pub const SM_80: Gpu =
        Gpu { capability: 80, multiprocessors: 108, shared_bytes: 99 << 10, precision: Precision::Fp32 };
    /// An H100.
    pub const SM_90: Gpu = Gpu { capability: 90, multiprocessors: 132, shared_bytes: 227 << 10, ..Gpu::SM_80 };
}

/// Stored in postcard's encoding, where a CPU kernel has its object file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Module {
    pub ptx: String,
    /// Executed in order: each step starts after the previous one has completed.
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Launch(Launch),
    /// Runs `body` as many times as the size at index `count`.
    Repeat {
        count: u32,
        body: Vec<Step>,
    },
}

/// The grid and its blocks have one dimension.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    /// A `.entry` of the PTX.
    pub entry: String,
    /// The index of the size that holds the block count. If that is not positive, nothing runs.
    pub block_count_index: u32,
    pub threads_per_block: u32,
    /// Dynamic shared memory. An entry has no other.
    pub shared_bytes: u32,
    /// Each parameter has 64 bits.
    pub parameters: Vec<Parameter>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Parameter {
    /// The address of the function's parameter at this index.
    Buffer(u32),
    Size(u32),
    Workspace,
    /// The address of a 32-bit status word, initially zero. A failed runtime check stores one plus its index in the
    /// kernel's list of check failures there, skips the access, and continues.
    Status,
    /// The iteration of an enclosing [`Step::Repeat`], by its depth from the outermost.
    LoopCounter(u32),
}
