//! Generated inputs, for benchmarking.

use std::collections::BTreeMap;

use tilery_runtime::signature::{Declaration, Dimension, Signature};
use tilery_runtime::{DType, Error, ErrorKind, Result, Scalar, Tensor, Value};

/// The extent that a generated input has for a dynamic dimension other than its batch.
const DEFAULT_DYNAMIC_EXTENT: usize = 128;

/// The generated inputs whose dynamic dimensions were given arbitrary sizes.
#[derive(Default)]
pub struct ShapeAdvice {
    /// Such as `x=1x3x128x128`.
    generated: Vec<String>,
    /// Such as `--shape x=<batch>x3x<height>x<width>`.
    flags: Vec<String>,
}

impl ShapeAdvice {
    fn add_input(&mut self, name: &str, declared: &[Dimension], shape: &[usize]) {
        let format_dimension = |(axis, dimension): (usize, &Dimension)| match dimension {
            Dimension::Fixed(extent) => extent.to_string(),
            Dimension::Named(symbol) => format!("<{symbol}>"),
            Dimension::Unknown => format!("<axis {axis}>"),
        };
        let template: Vec<String> = declared.iter().enumerate().map(format_dimension).collect();
        let extents: Vec<String> = shape.iter().map(usize::to_string).collect();
        if template != extents {
            self.generated.push(format!("{name}={}", extents.join("x")));
            self.flags.push(format!("--shape {name}={}", template.join("x")));
        }
    }

    /// Says which `--shape` to pass, if the generated sizes may have caused `error`.
    pub fn annotate_error(&self, error: Error) -> Error {
        use ErrorKind::{Failed, InvalidArgument, InvalidModel, NeedsCompiler, WrongGuess};
        let may_be_caused = matches!(error.kind, Failed | InvalidArgument | InvalidModel | NeedsCompiler | WrongGuess);
        if self.flags.is_empty() || !may_be_caused {
            return error;
        }
        let (generated, flags) = (self.generated.join(", "), self.flags.join(" "));
        let advice =
            format!("the generated sizes ({generated}) may not fit the model; pass {flags} with sizes that do");
        let help = error.help.iter().fold(advice, |advice, earlier| format!("{advice}\nhelp: {earlier}"));
        error.with_help(help)
    }
}

/// Adds each missing input, with its shape from `static_shapes` if it has one.
pub fn generate_missing_inputs(
    feeds: &mut Vec<(String, Value<'static>)>,
    signature: &Signature,
    static_shapes: &BTreeMap<String, Vec<usize>>,
) -> Result<ShapeAdvice> {
    let (mut rng, mut advice) = (fastrand::Rng::with_seed(0), ShapeAdvice::default());
    for input in &signature.inputs {
        if feeds.iter().all(|(name, _)| *name != input.name) {
            let shape =
                static_shapes.get(&input.name).cloned().map_or_else(|| choose_default_shape(input, &mut advice), Ok)?;
            let tensor =
                generate_tensor(input.kind.dtype, &shape, &mut rng).map_err(|error| advice.annotate_error(error))?;
            let value = if input.kind.sequence { Value::Sequence(vec![tensor]) } else { tensor.into() };
            feeds.push((input.name.clone(), value));
        }
    }
    Ok(advice)
}

fn choose_default_shape(input: &Declaration, advice: &mut ShapeAdvice) -> Result<Vec<usize>> {
    let name = &input.name;
    let declared = input.shape.as_ref().ok_or_else(|| {
        let error = Error::new_invalid_argument(format!("the model does not declare the shape of input {name:?}"));
        error.with_help(format!("pass --shape {name}=<shape>, as in {name}=1x3x224x224, or --input {name}=<file.npy>"))
    })?;
    // The state of a recurrent layer has its batch second.
    let batch = usize::from(matches!(declared[..], [Dimension::Fixed(2..), _, Dimension::Fixed(_)]));
    let extent = |(axis, dimension): (usize, &Dimension)| match dimension {
        Dimension::Fixed(extent) => *extent,
        _ if axis == batch => 1,
        _ => DEFAULT_DYNAMIC_EXTENT,
    };
    let shape: Vec<usize> = declared.iter().enumerate().map(extent).collect();
    advice.add_input(name, declared, &shape);
    Ok(shape)
}

/// Floats lie between minus one and one, and bytes are random. Other integers are one, which serves as an index, a
/// length and a mask alike.
pub fn generate_tensor(dtype: DType, shape: &[usize], rng: &mut fastrand::Rng) -> Result<Tensor<'static>> {
    Tensor::from_initializer(dtype, shape, |bytes| {
        if dtype.is_integer() && dtype.byte_width() == 1 {
            return rng.fill(bytes);
        }
        for element in bytes.chunks_mut(dtype.byte_width()) {
            Scalar::from_f64(dtype, if dtype.is_float() { rng.f64() * 2.0 - 1.0 } else { 1.0 })
                .write_element(element, 0);
        }
    })
}
