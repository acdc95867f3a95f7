//! Runs a function as machine code, with guard bytes that detect an out-of-bounds write.

use tilery_ir::Func;
use tilery_runtime::{Buffer, Function, Target, program};

const GUARD_BYTES: [u8; 64] = [0xA5; 64];

pub struct NativeKernel {
    function: Function,
}

impl NativeKernel {
    pub fn compile(func: &Func) -> Result<NativeKernel, String> {
        let target = Target::detect_native().with_threads(2);
        let compiled =
            tilery_codegen::compile_kernel(func, &target).map_err(|error| format!("codegen fails: {error}"))?;
        let (object, check_messages) = (compiled.object.clone(), compiled.check_messages.clone());
        let kernel = program::Kernel::new(object, check_messages);
        let function = Function::load(kernel, compiled.make_layout_fn(func), &target);
        Ok(NativeKernel { function: function.map_err(|error| format!("loading fails: {error}"))? })
    }

    /// The parameters after a run that starts from `inputs`.
    pub fn run(&self, inputs: &[Vec<u8>], sizes: &[i64]) -> Result<Vec<Vec<u8>>, String> {
        let mut padded: Vec<Vec<u8>> =
            inputs.iter().map(|array| [&GUARD_BYTES[..], array, &GUARD_BYTES].concat()).collect();
        let inner = |array: &[u8]| GUARD_BYTES.len()..array.len() - GUARD_BYTES.len();
        let mut buffers = Vec::new();
        for array in &mut padded {
            let range = inner(array);
            buffers.push(Buffer::Write(&mut array[range]));
        }
        self.function.call(&mut buffers, sizes, 2).map_err(|error| format!("native code fails: {error}"))?;
        if !padded.iter().all(|array| array.starts_with(&GUARD_BYTES) && array.ends_with(&GUARD_BYTES)) {
            return Err(format!("at sizes {sizes:?}, native code writes outside a parameter"));
        }
        Ok(padded.iter().map(|array| array[inner(array)].to_vec()).collect())
    }
}
