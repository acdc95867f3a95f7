//! The last step of compiling, which a model found in the cache repeats: packing the weights.

use bytes::Bytes;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use tilery_base::abi::CallLayout;
use tilery_plan::{PrepackContext, PrepackPlan};
use tilery_runtime::os::shrink_footprint;
use tilery_runtime::{Buffer, Function, Program, Result, Target, count_available_threads, program};

use crate::background::Cancellation;

/// Source weights are copied and released in chunks of this size.
const COPY_BYTES: usize = 2 << 20;
/// With this many bytes of weights, a model's peak memory use comes after compilation.
const LARGE_MODEL_BYTES: usize = 2 << 20;

/// A program that is yet to be given its weights.
#[derive(Serialize, Deserialize)]
pub struct UnpackedProgram {
    pub program: Program,
    pub prepack_plan: PrepackPlan,
    /// For this machine, whatever the program is for.
    pub packers: Vec<(program::Kernel, CallLayout)>,
    /// The index into `packers` for each step of the prepacking plan.
    pub packer_indices: Vec<usize>,
    /// The model's constants that the prepacking plan reads.
    #[serde(skip)]
    pub source_weights: Vec<Bytes>,
}

/// What the kernels that pack weights are compiled for.
pub fn get_host_target() -> Target {
    Target::detect_native().with_threads(count_available_threads())
}

impl UnpackedProgram {
    /// `release` is called with each source weight's bytes once they are no longer needed.
    pub fn pack_weights(self, release: &(dyn Fn(&[u8]) + Sync), cancellation: &Cancellation) -> Result<Program> {
        if self.source_weights.iter().map(Bytes::len).sum::<usize>() >= LARGE_MODEL_BYTES {
            shrink_footprint();
        }
        let host = get_host_target();
        let load = |(kernel, layout): (_, CallLayout)| Function::load(kernel, move |_| Some(layout.clone()), &host);
        let packers = self.packers.into_iter().map(load).collect::<Result<Vec<_>>>()?;
        let run = |step: usize, buffers: &mut [Buffer]| {
            cancellation.check_cancelled()?;
            packers[self.packer_indices[step]].call(buffers, &[], host.threads)
        };
        let copy = |from: &[u8], to: &mut [u8]| {
            from.par_chunks(COPY_BYTES).zip(to.par_chunks_mut(COPY_BYTES)).for_each(|(from, to)| {
                to.copy_from_slice(from);
                release(from);
            })
        };
        let weights = self
            .prepack_plan
            .prepack_weights(self.source_weights, &PrepackContext { run: &run, copy: &copy, release })?;
        Ok(Program { weights, ..self.program })
    }
}
