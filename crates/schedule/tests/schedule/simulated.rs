//! Runs a function as PTX, in the simulator that traps races and out-of-bounds accesses.

use tilery_base::gpu::{Gpu, Module};
use tilery_base::{Isa, Target};
use tilery_codegen::{CompiledKernel, Error};
use tilery_ir::{Func, Index, Var};
use tilery_simulator::{Buffer, Device, Options, PerformanceCounters};

pub struct SimulatedKernel<'a> {
    func: &'a Func,
    compiled: CompiledKernel,
    module: Module,
}

impl SimulatedKernel<'_> {
    pub fn compile(func: &Func) -> Result<SimulatedKernel<'_>, Error> {
        let compiled = tilery_codegen::compile_kernel(func, &Target::from_isa(Isa::Cuda(Gpu::SM_80)))?;
        Ok(SimulatedKernel { func, module: postcard::from_bytes(&compiled.object).unwrap(), compiled })
    }

    /// The parameters after a run that starts from `inputs`.
    pub fn run(&self, inputs: &[Vec<u8>], sizes: &[i64]) -> Result<(Vec<Vec<u8>>, PerformanceCounters), String> {
        let size = |var: &Var| Some(sizes[self.func.sizes.iter().position(|known| known == var)?]);
        let value = |amount: &Index| amount.evaluate(&size).ok_or_else(|| format!("{amount} has no value"));
        let counts = self.compiled.launch_counts.iter().map(value).collect::<Result<Vec<_>, _>>()?;
        let (sizes, workspace) =
            ([&sizes[..self.func.sizes.len()], &counts].concat(), value(&self.compiled.workspace_bytes)?);
        let mut arrays = inputs.to_vec();
        let mut buffers: Vec<Buffer> = arrays.iter_mut().map(|array| Buffer::InOut(array)).collect();
        // LLVM may read an accumulator before its init, to keep it in a register. Uninitialized memory then reads as
        // NaN.
        let mut device = Device::new(Options { check_uninitialized: false, ..Options::default() });
        let outcome = device.run_module(&self.module, &mut buffers, &sizes, workspace.max(0) as usize);
        let outcome = outcome.map_err(|trap| trap.to_string())?;
        match outcome.status.checked_sub(1) {
            Some(check_index) => Err(self.compiled.check_messages[check_index as usize].clone()),
            None => Ok((arrays, outcome.counters)),
        }
    }
}
