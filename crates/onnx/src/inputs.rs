//! A variant's inputs, from the model's declarations and the variant's specialization.

use bytes::Bytes;
use rustc_hash::FxHashSet;
use tilery_base::signature::{Declaration, Dimension, Signature, Type};
use tilery_graph::{Argument, Container, Error, ErrorKind, Input, InputSizes, Result, Specialization, Value};
use tilery_ir::Index;
use tilery_ir::te::{Source, Tensor};

pub struct Inputs<'a>(Vec<InputSlot<'a>>);

struct InputSlot<'a> {
    name: &'a str,
    kind: Type,
    /// Set for a tensor input. Each dynamic dimension has its own size variable, regardless of its declared name.
    shape: Option<Vec<Index>>,
    argument: Option<&'a Argument<'a>>,
    is_specialized: bool,
}

fn make_argument_error(message: String) -> Error {
    Error::new(ErrorKind::Argument, message)
}

impl<'a> Inputs<'a> {
    pub fn new(signature: &'a Signature, specialization: &'a Specialization) -> Result<(Inputs<'a>, InputSizes)> {
        let Specialization { shapes, call, .. } = specialization;
        let declared = || signature.inputs.iter().chain(&signature.overridable_inputs);
        let known: FxHashSet<&String> = declared().map(|input| &input.name).collect();
        let required: Vec<&String> = signature.inputs.iter().map(|input| &input.name).collect();
        if let Some(unknown) =
            shapes.keys().chain(call.iter().flat_map(|call| call.keys())).find(|name| !known.contains(name))
        {
            return Err(make_argument_error(format!("the model has no input {unknown:?}; it takes {required:?}")));
        }
        let argument = |input: &Declaration| call.as_ref()?.get(&input.name);
        if let Some(missing) =
            signature.inputs.iter().find(|input| call.is_some() && !input.kind.optional && argument(input).is_none())
        {
            return Err(make_argument_error(format!(
                "input {:?} is missing; the model takes {required:?}",
                missing.name
            )));
        }
        let overridden = signature.overridable_inputs.iter().filter(|input| argument(input).is_some());
        let mut sizes = InputSizes::default();
        let slot = |input: &'a Declaration| InputSlot::new(input, shapes.get(&input.name), argument(input), &mut sizes);
        let slots = signature.inputs.iter().chain(overridden).map(slot).collect::<Result<_>>()?;
        Ok((Inputs(slots), sizes))
    }

    /// Specializes the variant on the contents of the inputs `names` in the call. Returns whether anything changed.
    pub fn specialize_contents(&mut self, names: &[String]) -> bool {
        let mut changed = false;
        for slot in self.0.iter_mut().filter(|slot| names.iter().any(|name| name == slot.name)) {
            if let Some(Argument::Tensor { shape, .. }) = slot.argument {
                changed |= !slot.is_specialized;
                slot.is_specialized = true;
                slot.shape = Some(shape.iter().map(|&extent| extent.into()).collect());
            }
        }
        changed
    }

    pub fn build_placeholders(&self, sizes: &InputSizes) -> Vec<Input> {
        let input = |slot: &InputSlot| {
            let value = match &slot.shape {
                Some(shape) => {
                    let shape: Vec<Index> = shape.iter().map(|extent| sizes.resolve_aliases(extent)).collect();
                    Tensor::placeholder(slot.name, slot.kind.dtype, &shape).into()
                }
                None => Container::new(slot.name, slot.kind).into(),
            };
            let fixed = match slot.argument {
                Some(Argument::Tensor { data, .. }) if slot.is_specialized => Some(Bytes::copy_from_slice(data)),
                _ => None,
            };
            Input { name: slot.name.into(), value, specialized_contents: fixed }
        };
        self.0.iter().map(input).collect()
    }

    /// The value that the model's nodes read for `input`.
    pub fn to_graph_value(input: &Input) -> Value {
        match (&input.value, &input.specialized_contents) {
            (Value::Tensor(x), Some(contents)) => {
                Tensor::new(x.name(), x.dtype(), x.shape().to_vec(), Source::Constant(contents.clone())).into()
            }
            (value, _) => value.clone(),
        }
    }
}

impl<'a> InputSlot<'a> {
    fn new(
        declared: &'a Declaration,
        static_shape: Option<&Vec<usize>>,
        argument: Option<&'a Argument<'a>>,
        sizes: &mut InputSizes,
    ) -> Result<InputSlot<'a>> {
        let Declaration { name, kind, .. } = declared;
        let shapes = argument.map_or(Ok(Vec::new()), |argument| check_type(declared, argument))?;
        let mut slot = InputSlot { name, kind: *kind, shape: None, argument, is_specialized: false };
        if kind.sequence || kind.optional {
            if let Some(first) = shapes.first() {
                slot.kind.rank = Some(first.len()).filter(|rank| shapes.iter().all(|shape| shape.len() == *rank));
            }
            return Ok(slot);
        }
        let (actual, mut dimensions) = (shapes.first().copied(), declared.shape.clone());
        if let Some(static_shape) = static_shape {
            check_shape(name, "is specialized to", static_shape, dimensions.as_deref(), "takes")?;
            dimensions = Some(static_shape.iter().copied().map(Dimension::Fixed).collect());
        }
        // As in ONNX Runtime, a declared scalar takes any shape. Real clients feed one as `[1]`.
        dimensions.take_if(|declared| declared.is_empty() && static_shape.is_none() && actual.is_some());
        if let Some(actual) = actual {
            check_shape(
                name,
                "has",
                actual,
                dimensions.as_deref(),
                if static_shape.is_some() { "was compiled for" } else { "takes" },
            )?;
        }
        let Some(dimensions) = dimensions.or_else(|| Some(vec![Dimension::Unknown; actual?.len()])) else {
            return Err(Error::new_needs_call(format!("the rank of input {name:?} is not declared")));
        };
        let extent = |(axis, dimension): (usize, &Dimension)| {
            let symbol = match dimension {
                Dimension::Fixed(extent) => return Index::from(*extent),
                Dimension::Named(symbol) if symbol.starts_with(char::is_alphabetic) => symbol.clone(),
                _ => format!("{name}_{axis}"),
            };
            sizes.declare_size(
                &symbol,
                format!("axis {axis} of input {name:?}"),
                actual.map(|shape| shape[axis] as i64),
            )
        };
        slot.shape = Some(dimensions.iter().enumerate().map(extent).collect());
        Ok(slot)
    }
}

/// Returns the shapes of the tensors in `argument`.
fn check_type<'a>(declared: &Declaration, argument: &'a Argument) -> Result<Vec<&'a [usize]>> {
    let Declaration { name, kind, .. } = declared;
    let mismatch =
        |actual: &str| make_argument_error(format!("input {name:?} is {actual}, but the model takes a {kind}"));
    let tensors = match argument {
        Argument::Tensor { .. } if !kind.sequence => std::slice::from_ref(argument),
        Argument::Sequence(tensors) if kind.sequence => tensors,
        Argument::Absent if kind.optional => &[],
        Argument::Tensor { .. } => return Err(mismatch("a tensor")),
        Argument::Sequence(_) => return Err(mismatch("a sequence")),
        Argument::Absent => return Err(mismatch("absent")),
    };
    let shape = |tensor: &'a Argument| match tensor {
        Argument::Tensor { dtype, shape, .. } if *dtype == kind.dtype => Ok(shape.as_slice()),
        Argument::Tensor { dtype, .. } => {
            let Error { message, .. } = mismatch(dtype.as_str());
            Err(make_argument_error(format!("{message}\nhelp: convert it to {}", kind.dtype)))
        }
        _ => Err(mismatch("not made of tensors")),
    };
    tensors.iter().map(shape).collect()
}

fn check_shape(
    name: &str,
    actual_verb: &str,
    shape: &[usize],
    expected: Option<&[Dimension]>,
    expected_verb: &str,
) -> Result<()> {
    let fits = |expected: &[Dimension]| {
        let agrees =
            |(extent, expected): (&usize, &Dimension)| !matches!(expected, Dimension::Fixed(fixed) if fixed != extent);
        shape.len() == expected.len() && shape.iter().zip(expected).all(agrees)
    };
    let Some(expected) = expected.filter(|expected| !fits(expected)) else { return Ok(()) };
    let help = if expected.get(1..).is_some_and(fits) { "\nhelp: add a leading batch axis" } else { "" };
    let expected = expected.iter().map(Dimension::to_string).collect::<Vec<_>>().join(", ");
    Err(make_argument_error(format!(
        "input {name:?} {actual_verb} shape {shape:?}, but the model {expected_verb} [{expected}]{help}"
    )))
}
