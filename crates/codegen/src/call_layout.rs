//! The memory that a compiled function accesses, from which the runtime checks each direct call.

use tilery_base::abi::{CallLayout, MAX_SIZE, ParameterLayout};
use tilery_ir::{Func, Index, Var};

use crate::CompiledKernel;

impl CompiledKernel {
    /// Maps the values of `func.sizes` to the layout of a call, for the `func` that was compiled. It gives `None` if
    /// their count is wrong, one is out of range, or a byte count overflows.
    pub fn make_layout_fn(&self, func: &Func) -> impl Fn(&[i64]) -> Option<CallLayout> + Send + Sync + use<> {
        let parameters: Vec<_> = func.params.iter().map(|param| (param.clone(), func.writes_buffer(param))).collect();
        let (symbols, counts) = (func.sizes.clone(), self.launch_counts.clone());
        let (workspace_bytes, scratch_bytes) = (self.workspace_bytes.clone(), self.scratch_bytes.clone());
        move |sizes| {
            if sizes.len() != symbols.len() || !sizes.iter().all(|size| (0..=MAX_SIZE).contains(size)) {
                return None;
            }
            let get_size = |symbol: &Var| Some(sizes[symbols.iter().position(|other| other == symbol)?]);
            let evaluate_unsigned = |index: &Index| Some(index.evaluate(&get_size)?.max(0) as usize);
            let parameters = parameters.iter().map(|(param, is_written)| {
                // Saturation lets a later zero extent give an empty buffer.
                let multiply = |bytes: usize, extent| Some(bytes.saturating_mul(evaluate_unsigned(extent)?));
                let byte_count = param.shape().iter().try_fold(param.dtype().byte_width(), multiply)?;
                Some(ParameterLayout { byte_count, is_written: *is_written })
            });
            let counts = counts.iter().map(|count| count.evaluate(&get_size));
            Some(CallLayout {
                parameters: parameters.collect::<Option<_>>()?,
                sizes: sizes.iter().copied().map(Some).chain(counts).collect::<Option<_>>()?,
                workspace_bytes: evaluate_unsigned(&workspace_bytes)?,
                scratch_bytes: evaluate_unsigned(&scratch_bytes)?,
            })
        }
    }
}
