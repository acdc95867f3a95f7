use std::ops::{Deref, DerefMut};
use std::rc::Rc;

use tilery_base::signature::Type;

use crate::{Device, Error, Result, Tensor};

/// A model input or output. A present optional is represented by its content.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value<'a> {
    Tensor(Tensor<'a>),
    Sequence(Vec<Tensor<'a>>),
    #[default]
    Absent,
}

impl<'a> Value<'a> {
    pub fn tensor(&self) -> Result<&Tensor<'a>> {
        match self {
            Value::Tensor(tensor) => Ok(tensor),
            _ => Err(Error::new_failed(format!("expected a tensor, but found {}", self.describe_type()))),
        }
    }

    /// The tensor, or the elements of the sequence.
    pub fn as_tensors(&self) -> &[Tensor<'a>] {
        match self {
            Value::Tensor(tensor) => std::slice::from_ref(tensor),
            Value::Sequence(tensors) => tensors,
            Value::Absent => &[],
        }
    }

    pub(crate) fn as_tensors_mut(&mut self) -> &mut [Tensor<'a>] {
        match self {
            Value::Tensor(tensor) => std::slice::from_mut(tensor),
            Value::Sequence(tensors) => tensors,
            Value::Absent => &mut [],
        }
    }

    /// The value with its tensors on `device`. See [`Tensor::to_device`].
    pub fn to_device(&self, device: Device) -> Result<Value<'a>> {
        let mut value = self.clone();
        for tensor in value.as_tensors_mut() {
            *tensor = tensor.to_device(device)?;
        }
        Ok(value)
    }

    /// A value that shares its elements with nothing.
    pub fn into_owned(self) -> Result<Value<'static>> {
        Ok(match self {
            Value::Tensor(tensor) => Value::Tensor(tensor.into_owned()?),
            Value::Sequence(items) => {
                Value::Sequence(items.into_iter().map(Tensor::into_owned).collect::<Result<_>>()?)
            }
            Value::Absent => Value::Absent,
        })
    }

    /// Checks only the first `max_checked_count` tensors of a sequence.
    pub(crate) fn has_type(&self, value_type: Type, max_checked_count: usize) -> bool {
        let is_same_container = match self {
            Value::Tensor(_) => !value_type.sequence,
            Value::Sequence(_) => value_type.sequence,
            Value::Absent => value_type.optional,
        };
        let is_same_type = |tensor: &Tensor| {
            tensor.dtype() == value_type.dtype && value_type.rank.is_none_or(|rank| rank == tensor.shape().len())
        };
        is_same_container && self.as_tensors().iter().take(max_checked_count).all(is_same_type)
    }

    pub(crate) fn describe_type(&self) -> String {
        match self {
            Value::Tensor(tensor) => format!("{tensor:?}"),
            Value::Sequence(items) if items.is_empty() => "an empty sequence".into(),
            Value::Sequence(items) => format!("a sequence that starts with {:?}", items[0]),
            Value::Absent => "no value".into(),
        }
    }
}

impl<'a> From<Tensor<'a>> for Value<'a> {
    fn from(tensor: Tensor<'a>) -> Value<'a> {
        Value::Tensor(tensor)
    }
}

/// A value inside a run. It clones in constant time: a sequence is copied on write.
#[derive(Clone)]
pub(crate) enum Operand<'a> {
    Inline(Value<'a>),
    Sequence(Rc<Value<'a>>),
}

impl<'a> Operand<'a> {
    pub fn into_value(self) -> Value<'a> {
        match self {
            Operand::Inline(value) => value,
            Operand::Sequence(shared) => Rc::unwrap_or_clone(shared),
        }
    }
}

impl Default for Operand<'_> {
    fn default() -> Self {
        Operand::Inline(Value::Absent)
    }
}

impl<'a> From<Value<'a>> for Operand<'a> {
    fn from(value: Value<'a>) -> Operand<'a> {
        if matches!(value, Value::Sequence(_)) { Operand::Sequence(Rc::new(value)) } else { Operand::Inline(value) }
    }
}

impl<'a> From<Tensor<'a>> for Operand<'a> {
    fn from(tensor: Tensor<'a>) -> Operand<'a> {
        Operand::Inline(tensor.into())
    }
}

impl<'a> Deref for Operand<'a> {
    type Target = Value<'a>;
    fn deref(&self) -> &Value<'a> {
        match self {
            Operand::Inline(value) => value,
            Operand::Sequence(shared) => shared,
        }
    }
}

impl DerefMut for Operand<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Operand::Inline(value) => value,
            Operand::Sequence(shared) => Rc::make_mut(shared),
        }
    }
}
