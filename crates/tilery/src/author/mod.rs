//! Building and calling kernels that users write themselves.

mod arguments;
mod network;
mod zero_fill;

use tilery_ir::{Func, verify_func};
use tilery_runtime::{Buffer, Device, Error, ErrorKind, Function, Result};

use crate::tune::Records;
use crate::{Options, background, kernels};
pub use arguments::{Argument, Parameters};
pub use network::compile_tensors;
use zero_fill::zero_fill_temporaries;

/// A function as native code. Any number of threads may call it at once.
pub struct Kernel {
    parameters: Parameters,
    native: Function,
    device: Device,
    threads: usize,
}

/// Compiles `func` exactly as it is scheduled, once it is proved to stay in bounds and not to race.
///
/// ```
/// use tilery::te::{Reducer, Tensor, create_func};
/// use tilery::{Argument, DType, Options, Schedule, ir::Var};
///
/// let rows = Var::size("rows");
/// let a = Tensor::placeholder("A", DType::F32, &[(&rows).into(), 3.into()]);
/// let sums = Tensor::reduce("sums", &[rows.into()], Reducer::Sum, &[3.into()], |i, k| a.at([&i[0], &k[0]]));
/// let mut s = Schedule::new(create_func("row_sums", &[a], &[sums])?);
/// s.parallel(&s.get_loops(&s.get_block("sums")?)?[0])?;
///
/// let (elements, mut totals) = ([1f32, 2., 3., 4., 5., 6.], [0f32; 2]);
/// let kernel = tilery::build(s.func(), &Options::default())?;
/// kernel.call(vec![Argument::input(&[2, 3], &elements), Argument::output(&[2], &mut totals)], &[])?;
/// assert_eq!(totals, [6., 15.]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn build(func: &Func, options: &Options) -> Result<Kernel> {
    let (func, target) = (func.clone(), options.resolve_target()?);
    let device = options.select_device(&target);
    background::run_on_compiler_pool(None, move |_| {
        check_func(&func)?;
        let func = zero_fill_temporaries(func)?;
        let native = kernels::load_function(&func, &kernels::generate_code(&func, &target)?, &target, device)?;
        Ok(Kernel { parameters: Parameters::from_func(&func), native, device, threads: target.threads })
    })
}

/// The same function, scheduled by the target's default rules and any [`Options::records`].
pub fn auto_schedule(func: &Func, options: &Options) -> Result<Func> {
    Ok(auto_schedule_with_warnings(func, options)?.0)
}

/// As [`auto_schedule`], with a warning for each record that was skipped.
pub fn auto_schedule_with_warnings(func: &Func, options: &Options) -> Result<(Func, Vec<String>)> {
    let (func, target) = (func.clone(), options.resolve_target()?);
    let records = Records::from_file(options.records.as_deref(), &target)?;
    background::run_on_compiler_pool(None, move |_| {
        check_func(&func).map(|()| (records.to_config().auto_schedule(&func, &target), records.warnings))
    })
}

/// The LLVM IR or the assembly that [`build`] makes of `func`.
pub fn listing(func: &Func, form: tilery_codegen::ListingFormat, options: &Options) -> Result<String> {
    let (func, target) = (func.clone(), options.resolve_target()?);
    background::run_on_compiler_pool(None, move |_| {
        check_func(&func)?;
        let func = zero_fill_temporaries(func)?;
        tilery_codegen::generate_listing(&func, &target, form)
            .map_err(|cause| kernels::convert_codegen_error(&func, &cause))
    })
}

pub(crate) fn check_func(func: &Func) -> Result<()> {
    verify_func(func).map_err(|invalid| Error::new(ErrorKind::InvalidModel, invalid.to_string()))
}

impl Kernel {
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// Sizes follow from the arguments' shapes; `sizes` names any that do not.
    pub fn call(&self, arguments: Vec<Argument>, sizes: &[(&str, i64)]) -> Result<()> {
        let (mut buffers, sizes) = self.parameters.bind_arguments(arguments, sizes, self.device)?;
        self.native.call(&mut buffers, &sizes, self.threads)
    }
}

/// Interprets `func` with the semantics of [`Kernel::call`], trapping out-of-bounds accesses, uninitialized reads and
/// races.
pub fn interpret(func: &Func, arguments: Vec<Argument>, sizes: &[(&str, i64)]) -> Result<()> {
    interpret_until(func, arguments, sizes, &|| false)
}

/// As [`interpret`], but cancels once `should_stop` returns true, leaving the outputs unchanged.
pub fn interpret_until(
    func: &Func,
    arguments: Vec<Argument>,
    sizes: &[(&str, i64)],
    should_stop: &dyn Fn() -> bool,
) -> Result<()> {
    let (buffers, sizes) = Parameters::from_func(func).bind_arguments(arguments, sizes, Device::Cpu)?;
    let contents = |buffer: &Buffer| match buffer {
        Buffer::Read(bytes) => bytes.to_vec(),
        Buffer::Write(bytes) => bytes.to_vec(),
        Buffer::Device { .. } => unreachable!("device buffers are rejected on the CPU"),
    };
    let mut copies: Vec<Vec<u8>> = buffers.iter().map(contents).collect();
    tilery_ir::interpret_until(func, &mut copies, &sizes, should_stop)
        .map_err(|trap| Error::new_failed(trap.to_string()))?;
    for (buffer, copy) in buffers.into_iter().zip(copies) {
        if let Buffer::Write(bytes) = buffer {
            bytes.copy_from_slice(&copy);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tilery_ir::Var;
    use tilery_ir::te::{Tensor, create_func};

    use super::*;
    use crate::DType;

    #[test]
    fn direct_call_rejects_mismatched_arguments() {
        let input = Tensor::placeholder("input", DType::U8, &[Var::size("length").into()]);
        let output = Tensor::compute("output", input.shape(), |indices| input.at(indices));
        let func = create_func("copy", &[input], &[output]).unwrap();
        let function = build(&func, &Options::default()).unwrap().native;
        let mut copied = [0; 4];
        let mut call =
            |sizes: &[i64]| function.call(&mut [Buffer::Read(&[7; 4]), Buffer::Write(&mut copied)], sizes, 1);
        for sizes in [&[5][..], &[-1], &[i64::MAX], &[], &[4, 4]] {
            assert_eq!(call(sizes).unwrap_err().kind, ErrorKind::InvalidArgument);
        }
        call(&[4]).unwrap();
        assert_eq!(copied, [7; 4]);
        for buffers in [&mut [Buffer::Read(&[7; 4])][..], &mut [Buffer::Read(&[7; 4]), Buffer::Read(&[0; 4])]] {
            assert_eq!(function.call(buffers, &[4], 1).unwrap_err().kind, ErrorKind::InvalidArgument);
        }
    }
}
