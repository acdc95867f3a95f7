use rustc_hash::FxHashMap;
use tilery_base::gpu::{Gpu, Precision};
use tilery_base::{Isa, Target};
use tilery_ir::te::{self, Source, Tensor};
use tilery_ir::{DType, Func, Index, Scalar, Var};
use tilery_plan::{Kernel, StageKnobs, partition_with_knobs};
use tilery_rules::Refusal;
use tilery_runtime::{Buffer, Function, program};

use crate::emulator::EmulatedKernel;
use crate::simulator::SimulatedKernel;

pub type Sizes<'a> = &'a [(&'a Var, i64)];

#[macro_export]
macro_rules! shape {
    ($($extent:expr),*) => { &[$(tilery_ir::Index::from($extent)),*] };
}

pub fn create_input(shape: &[Index]) -> Tensor {
    Tensor::placeholder("x", DType::F32, shape)
}

pub fn create_weights(shape: &[usize]) -> Tensor {
    create_constant(DType::F32, shape)
}

pub fn create_constant(dtype: DType, shape: &[usize]) -> Tensor {
    let count = shape.iter().product();
    Tensor::constant("w", dtype, shape, generate_random_bytes(dtype, count, count as u64 + 1).into())
}

fn generate_random_bytes(dtype: DType, count: usize, seed: u64) -> Vec<u8> {
    let (mut rng, mut bytes) = (fastrand::Rng::with_seed(seed), vec![0; count * dtype.byte_width()]);
    for index in 0..count {
        let value = if dtype.is_float() {
            Scalar::from_f64(dtype, rng.f64() - 0.5)
        } else {
            Scalar::from_bits(dtype, rng.u64(..))
        };
        value.write_element(&mut bytes, index);
    }
    bytes
}

/// Each target's registers, with this machine's instructions: LLVM runs any vector width anywhere.
pub fn list_cpu_targets() -> [Target; 3] {
    let Target { isa, features, .. } = Target::detect_native();
    [(Isa::Avx2, 2), (Isa::Avx512, 1), (Isa::Neon, 3)].map(|(modeled_isa, threads)| Target {
        isa,
        features: features.clone(),
        threads,
        ..Target::from_isa(modeled_isa)
    })
}

pub fn create_gpu_target(precision: Precision) -> Target {
    Target::from_isa(Isa::Cuda(Gpu { precision, ..Gpu::SM_90 }))
}

/// Checks `output` at each set of sizes, on the CPU targets and a GPU, and returns its kernel names for the first
/// target.
pub fn check_kernels(output: &Tensor, size_cases: &[Sizes]) -> Vec<String> {
    let [a, b, c] = list_cpu_targets();
    check_on_targets([a, b, c, create_gpu_target(Precision::Fp32)], output, size_cases)
}

pub fn check_on_targets<const N: usize>(targets: [Target; N], output: &Tensor, size_cases: &[Sizes]) -> Vec<String> {
    check_against_reference(targets, output, output, size_cases)
}

/// As `check_on_targets`, with the interpreter evaluating `reference`, another expression of the same inputs.
pub fn check_against_reference<const N: usize>(
    targets: [Target; N],
    output: &Tensor,
    reference: &Tensor,
    size_cases: &[Sizes],
) -> Vec<String> {
    check_with_knobs(targets, output, reference, size_cases, &|_| Default::default())
}

pub fn check_with_knobs<const N: usize>(
    targets: [Target; N],
    output: &Tensor,
    reference: &Tensor,
    size_cases: &[Sizes],
    knobs: StageKnobs,
) -> Vec<String> {
    let outputs = std::slice::from_ref(output);
    let plans = targets.map(|target| {
        let mut plan = partition_with_knobs(&[outputs.to_vec()], &target, knobs);
        let segment = plan.segments.remove(0);
        let names: Vec<String> = segment.kernels.iter().map(|kernel| kernel.func.name.clone()).collect();
        let host = if target.as_gpu().is_some() { Target::detect_native() } else { target.clone() };
        let constants = plan.constants.into_iter().map(|kernel| LoadedKernel::new(kernel, &host));
        let kernels = constants.chain(segment.kernels.into_iter().map(|kernel| LoadedKernel::new(kernel, &target)));
        (kernels.collect::<Vec<_>>(), segment.roots, names, target)
    });
    for sizes in size_cases {
        let get_size = |var: &Var| sizes.iter().find(|(size, _)| *size == var).map(|(_, value)| *value);
        let count = |tensor: &Tensor| tensor.count_elements().evaluate(&get_size).unwrap() as usize;
        let mut leaves = te::sort_topologically(outputs, |_| false);
        leaves.retain(|tensor| matches!(tensor.source(), Source::Placeholder));
        let feeds: Vec<_> = leaves
            .iter()
            .zip(0..)
            .map(|(x, seed)| (x.clone(), generate_random_bytes(x.dtype(), count(x), seed)))
            .collect();
        let values: Vec<(Var, i64)> = sizes.iter().map(|(var, value)| ((*var).clone(), *value)).collect();
        let expected = te::evaluate_tensors(std::slice::from_ref(reference), &feeds, &values).unwrap().remove(0);
        for (kernels, roots, _, target) in &plans {
            let mut memory: FxHashMap<Tensor, Vec<u8>> = feeds.iter().cloned().collect();
            for built in kernels {
                let output = &built.kernel.outputs[0];
                let result = built.run(&memory, count(output) * output.dtype().byte_width(), &get_size, target.threads);
                memory.insert(output.clone(), result.unwrap());
            }
            assert_close(output.dtype(), &memory[&roots[0]], &expected, &format!("{target:?} at {sizes:?}"));
        }
    }
    plans[0].2.clone()
}

pub fn assert_close(dtype: DType, actual: &[u8], expected: &[u8], case: &str) {
    if !dtype.is_float() {
        return assert!(actual == expected, "{case}");
    }
    let values = |bytes| {
        (0..expected.len() / dtype.byte_width()).map(move |index| Scalar::read_element(dtype, bytes, index).to_f64())
    };
    let error: f64 = values(actual).zip(values(expected)).map(|(a, e)| (a - e).powi(2)).sum();
    let norm: f64 = values(expected).map(|e| e * e).sum();
    assert!(error.sqrt() <= 2e-5 * norm.sqrt(), "relative error {:e} on {case}", (error / norm).sqrt());
}

enum Code {
    Native(Box<Function>),
    Emulated(EmulatedKernel),
    Simulated(SimulatedKernel),
}

pub struct LoadedKernel {
    kernel: Kernel,
    code: Code,
    compiled: tilery_codegen::CompiledKernel,
}

impl LoadedKernel {
    pub fn new(mut kernel: Kernel, target: &Target) -> LoadedKernel {
        kernel.func = build_scheduled_func(&kernel, target);
        let compiled = tilery_codegen::compile_kernel(&kernel.func, target).unwrap();
        let (object, check_messages) = (compiled.object.clone(), compiled.check_messages.clone());
        let code = program::Kernel::new(object, check_messages);
        let code = match target.isa {
            Isa::Cuda(_) => Code::Simulated(SimulatedKernel::load(code, compiled.launch_counts.clone())),
            Isa::Neon if tilery_runtime::check_target(target).is_err() => Code::Emulated(EmulatedKernel::load(code)),
            _ => Code::Native(Box::new(Function::load(code, compiled.make_layout_fn(&kernel.func), target).unwrap())),
        };
        LoadedKernel { kernel, code, compiled }
    }

    /// The output, or the message of a failed check.
    pub fn run(
        &self,
        memory: &FxHashMap<Tensor, Vec<u8>>,
        bytes: usize,
        get_size: &impl Fn(&Var) -> Option<i64>,
        threads: usize,
    ) -> Result<Vec<u8>, String> {
        const MARGIN: usize = 256;
        let data = |input| match Tensor::source(input) {
            Source::Constant(data) => Buffer::Read(data),
            _ => Buffer::Read(&memory[input]),
        };
        let mut result = vec![0xff; bytes + 2 * MARGIN];
        let mut buffers: Vec<Buffer> = self.kernel.inputs.iter().map(data).collect();
        buffers.push(Buffer::Write(&mut result[MARGIN..MARGIN + bytes]));
        let sizes: Vec<i64> = self.kernel.func.sizes.iter().map(|size| get_size(size).unwrap()).collect();
        let layout = self.compiled.make_layout_fn(&self.kernel.func)(&sizes).unwrap();
        match &self.code {
            Code::Native(code) => code.call(&mut buffers, &sizes, threads).map_err(|error| error.to_string())?,
            Code::Emulated(code) => code.call(&mut buffers, &sizes, &layout)?,
            Code::Simulated(code) => code.call(&mut buffers, &sizes, get_size, layout.workspace_bytes)?,
        }
        assert!(
            result[..MARGIN].iter().chain(&result[MARGIN + bytes..]).all(|byte| *byte == 0xff),
            "the kernel wrote outside its output buffer"
        );
        Ok(result[MARGIN..MARGIN + bytes].to_vec())
    }
}

/// Outside tests, a refused rule falls back to a naive schedule. Here it fails the test.
pub fn build_scheduled_func(kernel: &Kernel, target: &Target) -> Func {
    match tilery_rules::apply_rule(kernel.as_described_func(), target, &Default::default()) {
        Ok(scheduled) => scheduled.schedule.into_func(),
        Err(Refusal(reason)) => panic!("{reason}\n{}", kernel.func),
    }
}
