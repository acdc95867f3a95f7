//! An importer's view of an ONNX node. An input or attribute that it does not read is an error.

use std::cell::Cell;
use std::fmt::Debug;
use std::ops::Deref;

use tilery_graph::{Builder, Error, Result, Value};
use tilery_ir::te::Tensor;
use tilery_ir::{Cond, DType, Expr, Index};
use tilery_ops::{SizeAnalyzer, bail, shape};

use crate::import::{Attribute, Frame, Importer};
use crate::proto::{AttributeProto, AttributeType, GraphProto, SparseTensorProto, TensorProto, TypeProto};
use crate::types;

pub struct Node<'a> {
    pub importer: &'a Importer<'a>,
    frame: &'a Frame<'a>,
    /// The version of the standard domain.
    pub opset: i64,
    output_names: &'a [String],
    pub output_count: usize,
    inputs: Vec<(Option<Value>, Cell<bool>)>,
    attributes: Vec<(Attribute<'a>, Cell<bool>)>,
}

/// A type that an attribute can have.
pub trait AttributeValue<'a>: Sized {
    const KIND: i32;
    const DESCRIPTION: &'static str;
    fn from_attribute(attribute: &'a AttributeProto) -> Option<Self>;
}

macro_rules! attribute_values {
    ($($value:ty, $kind:ident, $description:literal, |$attribute:ident| $extract:expr;)*) => {$(
        impl<'a> AttributeValue<'a> for $value {
            const KIND: i32 = AttributeType::$kind as i32;
            const DESCRIPTION: &'static str = $description;
            fn from_attribute($attribute: &'a AttributeProto) -> Option<Self> {
                $extract
            }
        }
    )*};
}

attribute_values! {
    i64, Int, "an integer", |a| Some(a.i);
    bool, Int, "an integer", |a| Some(a.i != 0);
    f64, Float, "a float", |a| Some(a.f.into());
    &'a str, String, "a string", |a| str::from_utf8(&a.s).ok();
    Vec<i64>, Ints, "a list of integers", |a| Some(a.ints.clone());
    Vec<f64>, Floats, "a list of floats", |a| Some(a.floats.iter().map(|&x| x.into()).collect());
    Vec<&'a str>, Strings, "a list of strings", |a| a.strings.iter().map(|s| str::from_utf8(s).ok()).collect();
    &'a TensorProto, Tensor, "a tensor", |a| a.t.as_deref();
    &'a SparseTensorProto, SparseTensor, "a sparse tensor", |a| a.sparse_tensor.as_deref();
    &'a GraphProto, Graph, "a graph", |a| a.g.as_deref();
    &'a TypeProto, TypeProto, "a type", |a| a.tp.as_deref();
}

fn attach_read_flags<T>(items: Vec<T>) -> Vec<(T, Cell<bool>)> {
    items.into_iter().map(|item| (item, Cell::new(false))).collect()
}

impl<'a> Node<'a> {
    pub fn new(
        importer: &'a Importer<'a>,
        frame: &'a Frame<'a>,
        opset: i64,
        inputs: Vec<Option<Value>>,
        attributes: Vec<Attribute<'a>>,
        output_names: &'a [String],
    ) -> Node<'a> {
        let (inputs, attributes) = (attach_read_flags(inputs), attach_read_flags(attributes));
        Node { importer, frame, opset, output_names, output_count: output_names.len(), inputs, attributes }
    }

    /// Whether the optional output at `index` is requested. An empty name omits it.
    pub fn has_output(&self, index: usize) -> bool {
        self.output_names.get(index).is_some_and(|name| !name.is_empty())
    }

    pub fn check_all_consumed(&self) -> Result<()> {
        if let Some(((name, _), _)) = self.attributes.iter().find(|(_, was_read)| !was_read.get()) {
            return Err(Error::new_invalid_model(format!(
                "attribute {name:?} has no meaning here in opset {}",
                self.opset
            )));
        }
        match self.inputs.iter().position(|(value, was_read)| value.is_some() && !was_read.get()) {
            Some(index) => {
                Err(Error::new_invalid_model(format!("input {index} has no meaning here in opset {}", self.opset)))
            }
            None => Ok(()),
        }
    }

    pub fn get_attribute<T: AttributeValue<'a>>(&self, name: &str) -> Result<Option<T>> {
        let Some(((_, proto), was_read)) =
            self.attributes.iter().find(|((attribute_name, _), _)| *attribute_name == name)
        else {
            return Ok(None);
        };
        was_read.set(true);
        match T::from_attribute(proto).filter(|_| proto.r#type == T::KIND) {
            Some(value) => Ok(Some(value)),
            None => Err(Error::new_invalid_model(format!("attribute {name:?} must be {}", T::DESCRIPTION))),
        }
    }

    pub fn require_attribute<T: AttributeValue<'a>>(&self, name: &str) -> Result<T> {
        self.get_attribute(name)?.ok_or_else(|| Error::new_invalid_model(format!("attribute {name:?} is missing")))
    }

    pub fn get_attribute_or<T: AttributeValue<'a>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.get_attribute(name)?.unwrap_or(default))
    }

    /// Accepts an attribute whose other values select a feature that is not implemented.
    pub fn ensure_default<T: AttributeValue<'a> + PartialEq + Debug>(&self, name: &str, default: T) -> Result<()> {
        match self.get_attribute::<T>(name)? {
            Some(value) if value != default => Err(Error::new_unsupported(format!(
                "attribute {name:?} is {value:?}, but only {default:?} is supported"
            ))),
            _ => Ok(()),
        }
    }

    /// An attribute introduced in opset `since`.
    pub fn get_attribute_since<T: AttributeValue<'a>>(&self, since: i64, name: &str, default: T) -> Result<T> {
        if self.opset >= since { self.get_attribute_or(name, default) } else { Ok(default) }
    }

    /// A positive integer attribute. Without `default` it is required.
    pub fn get_positive_attribute(&self, name: &str, default: Option<i64>) -> Result<i64> {
        match default.map_or_else(|| self.require_attribute(name), |default| self.get_attribute_or(name, default))? {
            value if (1..=i32::MAX.into()).contains(&value) => Ok(value),
            value => Err(Error::new_invalid_model(format!(
                "attribute {name:?} must be from 1 to {}, but is {value}",
                i32::MAX
            ))),
        }
    }

    /// Looks up a string attribute in `variants`, whose first entry is the default.
    pub fn get_enum_attribute<T: Clone>(&self, name: &str, variants: &[(&str, T)]) -> Result<T> {
        let text = self.get_attribute_or(name, "")?;
        let chosen =
            variants.iter().find(|(known, _)| *known == text || text.is_empty()).map(|(_, variant)| variant.clone());
        chosen.ok_or_else(|| {
            let allowed: Vec<&str> = variants.iter().map(|(text, _)| *text).collect();
            Error::new_invalid_model(format!("attribute {name:?} is {text:?}, but must be one of {allowed:?}"))
        })
    }

    /// An attribute that names an element type. Zero names none.
    pub fn get_dtype_attribute(&self, name: &str) -> Result<Option<DType>> {
        self.get_attribute(name)?.filter(|code| *code != 0).map(types::import_dtype).transpose()
    }

    /// The `axis` attribute, normalized for the rank of `x`.
    pub fn get_axis_attribute(&self, default: i64, x: &Tensor) -> Result<usize> {
        Ok(shape::normalize_axis(self.get_attribute_or("axis", default)?, x.rank())?)
    }

    pub fn count_inputs(&self) -> usize {
        self.inputs.len()
    }

    pub fn get_optional_value(&self, index: usize) -> Option<&Value> {
        let (value, was_read) = self.inputs.get(index)?;
        was_read.set(true);
        value.as_ref()
    }

    pub fn get_value(&self, index: usize) -> Result<&Value> {
        self.get_optional_value(index).ok_or_else(|| Error::new_invalid_model(format!("input {index} is missing")))
    }

    pub fn get_optional_input(&self, index: usize) -> Result<Option<&Tensor>> {
        self.get_optional_value(index).map(|_| self.get_input(index)).transpose()
    }

    pub fn get_input(&self, index: usize) -> Result<&Tensor> {
        match self.get_value(index)? {
            Value::Tensor(tensor) => Ok(tensor),
            other => bail!("input {index} must be a tensor, but is a {}", other.get_type()),
        }
    }

    /// The first `N` inputs.
    pub fn get_inputs<const N: usize>(&self) -> Result<[&Tensor; N]> {
        let inputs = (0..N).map(|index| self.get_input(index)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| inputs[index]))
    }

    /// The inputs from `first` on.
    pub fn get_inputs_from(&self, first: usize) -> Result<Vec<Tensor>> {
        (first..self.inputs.len()).map(|index| self.get_input(index).cloned()).collect()
    }

    /// An input whose last extent, named `role`, must be known to compile.
    pub fn fix_last_extent(&self, index: usize, role: &str) -> Result<Tensor> {
        let x = self.get_input(index)?;
        let last_axis = shape::normalize_axis(-1, x.rank())?;
        let extent = self.specialize_index(role, &x.shape()[last_axis])?;
        Ok(tilery_ops::reshape(self, x, &shape::replace_axis(x.shape(), last_axis, extent))?)
    }

    /// The only element of an input.
    pub fn read_scalar(&self, index: usize, role: &str) -> Result<Expr> {
        let single = tilery_ops::reshape(self, self.get_input(index)?, &[]);
        let not_single = || format!("{role} must be a single value");
        Ok(self.fold_elements(role, &single.map_err(|_| tilery_ops::Error(not_single()))?)?.remove(0))
    }

    pub fn read_optional_scalar(&self, index: usize, role: &str) -> Result<Option<Expr>> {
        self.get_optional_input(index)?.map(|_| self.read_scalar(index, role)).transpose()
    }

    /// A scalar input that is a non-negative integer.
    pub fn read_count(&self, index: usize, role: &str) -> Result<Index> {
        Ok(self.read_counts(role, &[self.read_scalar(index, role)?])?.remove(0))
    }

    /// The elements of an input that lists integers.
    pub fn read_integer_list(&self, index: usize, role: &str) -> Result<Vec<Expr>> {
        let list = self.get_input(index)?;
        shape::ensure_integer(&format!("the elements of {role}"), list)?;
        Ok(self.fold_elements(role, list)?.iter().map(|element| element.cast(DType::I64)).collect())
    }

    /// An input that lists integers, none negative.
    pub fn read_extents(&self, index: usize, role: &str) -> Result<Vec<Index>> {
        self.read_counts(role, &self.read_integer_list(index, role)?)
    }

    /// An optional integer list input, which must be known at compile time.
    pub fn read_static_list(&self, index: usize, role: &str) -> Result<Option<Vec<i64>>> {
        let Some(list) = self.get_optional_input(index)? else { return Ok(None) };
        shape::ensure_integer(&format!("the elements of {role}"), list)?;
        Ok(Some(self.require_constants(role, list)?.iter().map(|value| value.to_int() as i64).collect()))
    }

    /// An optional integer scalar input, which must be known at compile time.
    pub fn read_static_integer(&self, index: usize, role: &str) -> Result<Option<i64>> {
        match self.read_static_list(index, role)?.as_deref() {
            None => Ok(None),
            Some(&[value]) => Ok(Some(value)),
            Some(values) => bail!("{role} must be a single value, but is {values:?}"),
        }
    }

    /// The optional list `name`: an attribute before opset `input_since`, and from then on input `index`.
    pub fn read_attribute_or_input_list(&self, name: &str, input_since: i64, index: usize) -> Result<Option<Vec<i64>>> {
        if self.opset < input_since { self.get_attribute(name) } else { self.read_static_list(index, name) }
    }

    /// Builds the subgraph in attribute `name` on these inputs.
    pub fn import_subgraph(&self, name: &str, inputs: &[Value]) -> Result<Vec<Value>> {
        self.importer.import_subgraph(self.frame, self.require_attribute(name)?, inputs)
    }
}

impl Deref for Node<'_> {
    type Target = Builder;
    fn deref(&self) -> &Builder {
        self.importer.builder
    }
}

impl SizeAnalyzer for Node<'_> {
    fn can_prove(&self, cond: &Cond) -> bool {
        self.importer.builder.can_prove(cond)
    }

    fn simplify(&self, index: &Index) -> Index {
        self.importer.builder.simplify(index)
    }

    fn simplify_extent(&self, index: &Index) -> Index {
        self.importer.builder.simplify_extent(index)
    }

    fn try_assume_condition(&self, cond: &Cond) -> bool {
        self.importer.builder.try_assume_condition(cond)
    }

    fn require(&self, cond: &Cond, message: &dyn Fn() -> String) -> tilery_ops::Result<()> {
        self.importer.builder.require(cond, message)
    }
}
