//! The arguments and results of steps, as a schedule records them.

use std::sync::Arc;

use tilery_ir::{Annotation, BlockId, Buffer, Func, Index, Scope, Thread, Var};

use crate::{BufferIndex, Handle, IndexMap, Intrinsic};

/// One accepted step.
pub struct Record {
    pub name: &'static str,
    pub args: Vec<Value>,
    pub output: Value,
    pub before: Arc<Func>,
}

#[derive(Clone, Debug)]
pub enum Value {
    None,
    Bool(bool),
    Float(f64),
    Text(String),
    Index(Index),
    Loop(Var),
    Block(BlockId),
    Buffer(Buffer),
    BufferIndex(BufferIndex),
    Map(IndexMap),
    Intrinsic(Intrinsic),
    List(Vec<Value>),
}

/// The arguments of a step.
macro_rules! args {
    ($($arg:expr),*) => { vec![$($crate::trace::Value::from($arg)),*] };
}
pub(crate) use args;

impl Value {
    pub fn collect_handles(&self) -> Vec<Handle> {
        match self {
            Value::Loop(var) => vec![var.into()],
            Value::Block(id) => vec![id.into()],
            Value::List(items) => items.iter().flat_map(Value::collect_handles).collect(),
            _ => Vec::new(),
        }
    }
}

macro_rules! impl_into_value {
    ($($from:ty => $convert:expr),* $(,)?) => {$(
        impl From<$from> for Value {
            fn from(value: $from) -> Value {
                $convert(value)
            }
        }
    )*};
}

impl_into_value! {
    () => |()| Value::None,
    bool => Value::Bool,
    f64 => Value::Float,
    i64 => |number: i64| Value::Index(number.into()),
    usize => |number: usize| Value::Index(number.into()),
    &str => |text: &str| Value::Text(text.into()),
    Index => Value::Index,
    Var => Value::Loop,
    BlockId => Value::Block,
    Buffer => Value::Buffer,
    BufferIndex => Value::BufferIndex,
    IndexMap => Value::Map,
    Intrinsic => Value::Intrinsic,
    Scope => |scope: Scope| Value::Text(scope.to_string()),
    Thread => |thread: Thread| Value::Text(thread.to_string()),
    Handle => |handle| match handle {
        Handle::Loop(var) => Value::Loop(var),
        Handle::Block(id) => Value::Block(id),
    },
    Annotation => |annotation| match annotation {
        Annotation::Bool(flag) => Value::Bool(flag),
        Annotation::Int(number) => number.into(),
        Annotation::Float(number) => Value::Float(number),
        Annotation::Text(text) => Value::Text(text),
        Annotation::List(items) => items.into(),
    },
}

impl<T: Clone + Into<Value>> From<&T> for Value {
    fn from(value: &T) -> Value {
        value.clone().into()
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Value {
        value.map_or(Value::None, Into::into)
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Value {
        Value::List(items.into_iter().map(Into::into).collect())
    }
}

impl<T: Clone + Into<Value>> From<&[T]> for Value {
    fn from(items: &[T]) -> Value {
        items.to_vec().into()
    }
}
