//! Any bytes give an error, or a model whose kernels pass the verifier and run without a crash.

#![no_main]

use std::time::{Duration, Instant};

use tilery::signature::{Declaration, Dimension};
use tilery::{ErrorKind, Model, Options, Result, RunOptions, Scalar, Source, Tensor, Value};

/// A `Loop` may never end.
const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_INPUT_BYTES: usize = 1 << 16;

libfuzzer_sys::fuzz_target!(
    // SAFETY: no other thread exists yet.
    init: unsafe { std::env::set_var("TILERY_VERIFY", "1") },
    |bytes: &[u8]| {
        // A panic of the compiler and a kernel that fails verification are both internal errors.
        if let Err(error) = compile_and_run(bytes) {
            assert_ne!(error.kind, ErrorKind::Internal, "{error}");
        }
    }
);

fn compile_and_run(bytes: &[u8]) -> Result<()> {
    let options = Options { threads: Some(2), cache: None, ..Options::default() };
    let model = Model::compile(Source::from(bytes.to_vec()), &options, None)?;
    let mut random = fastrand::Rng::with_seed(bytes.len() as u64);
    let declarations = model.signature().inputs.iter();
    let inputs = declarations.map(|input| Some((input.name.as_str(), generate_input(input, &mut random)?)));
    let Some(inputs) = inputs.collect::<Option<Vec<_>>>() else { return Ok(()) };
    let start = Instant::now();
    let should_stop = || start.elapsed() > TIMEOUT;
    model.run_with(&inputs, &mut RunOptions { should_stop: Some(&should_stop), ..RunOptions::default() }).map(drop)
}

/// Dynamic dimensions may be empty, and elements are small enough to be indices, in range or not.
fn generate_input(input: &Declaration, random: &mut fastrand::Rng) -> Option<Value<'static>> {
    let (dtype, dynamic_extent) = (input.kind.dtype, random.usize(0..6));
    let get_extent =
        |dimension: &Dimension| if let Dimension::Fixed(extent) = dimension { *extent } else { dynamic_extent };
    let shape: Vec<usize> = input.shape.iter().flatten().map(get_extent).collect();
    let byte_count = tilery::compute_byte_count(dtype, &shape).ok().filter(|count| *count <= MAX_INPUT_BYTES)?;
    let fill = |bytes: &mut [u8]| {
        for index in 0..byte_count / dtype.byte_width() {
            Scalar::from_int(dtype, random.i128(-2..6)).write_element(bytes, index);
        }
    };
    let tensor = Tensor::from_initializer(dtype, &shape, fill).ok()?;
    Some(if input.kind.sequence { Value::Sequence(vec![tensor]) } else { tensor.into() })
}
