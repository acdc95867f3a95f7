//! Arguments and results of the functions that Python calls by name.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyList, PyString, PyTuple};
use tilery::ir::script::Value;
use tilery::ir::te::Tensor;
use tilery::ir::{Annotation, BlockId, Buffer, DType, Expr, Func, Index, Scalar, Scope, Thread, Var};
use tilery::{Intrinsic, ScheduleError};

use super::func;
use super::handle::{Handle, Object};
use crate::errors::{create_exception, make_argument_error};

/// Annotations may hold lists of lists, and Python's may hold themselves.
const MAX_LIST_DEPTH: usize = 32;

pub enum CallError {
    Argument(String),
    Python(PyErr),
}

pub type CallResult<T> = Result<T, CallError>;

impl From<String> for CallError {
    fn from(message: String) -> CallError {
        CallError::Argument(message)
    }
}

impl From<PyErr> for CallError {
    fn from(error: PyErr) -> CallError {
        CallError::Python(error)
    }
}

impl From<tilery::ops::Error> for CallError {
    fn from(error: tilery::ops::Error) -> CallError {
        CallError::Argument(error.0)
    }
}

impl From<ScheduleError> for CallError {
    fn from(error: ScheduleError) -> CallError {
        create_exception("ScheduleError", (error.to_string(), error.kind.as_str())).into()
    }
}

impl From<CallError> for PyErr {
    fn from(failure: CallError) -> PyErr {
        match failure {
            CallError::Argument(message) => make_argument_error(message),
            CallError::Python(error) => error,
        }
    }
}

impl CallError {
    pub fn with_function_name(self, function: &str) -> CallError {
        match self {
            CallError::Argument(message) => CallError::Argument(format!("{function}: {message}")),
            other => other,
        }
    }
}

/// Calls the function that `$name` names, with its arguments decoded and its result encoded.
macro_rules! dispatch {
    ($name:ident, $arguments:ident; $($function:ident($($argument:ident: $type:ty),*) => $call:expr;)*) => {
        match ($name, &$arguments.iter().collect::<Vec<_>>()[..]) {
            $((stringify!($function), [$($argument),*]) => {
                $(let $argument: $type = $crate::author::convert::decode_argument($argument)?;)*
                Ok($crate::author::convert::Encode::encode($call, $arguments.py())?)
            })*
            _ => Err(format!("no such function of {} arguments", $arguments.len()).into()),
        }
    };
}
pub(super) use dispatch;

pub trait Decode: Sized {
    fn decode(object: &Bound<PyAny>) -> Result<Self, String>;
}

pub fn decode_argument<T: Decode>(object: &Bound<PyAny>) -> Result<T, String> {
    T::decode(object)
}

pub fn format_type_error(what: &str, object: &Bound<PyAny>) -> String {
    let shown: String = format!("{object:?}").chars().take(80).collect();
    format!("expected {what}, not {shown}")
}

fn unwrap_handle(object: &Bound<PyAny>) -> Option<Object> {
    Some(object.getattr("_handle").ok()?.cast::<Handle>().ok()?.get().0.clone())
}

/// Implements `Decode` from an expression that gives an `Option`.
macro_rules! impl_decode {
    ($($type:ty, $what:literal: |$object:ident| $value:expr;)*) => {$(
        impl Decode for $type {
            fn decode($object: &Bound<PyAny>) -> Result<$type, String> {
                let attempt = |$object: &Bound<PyAny>| $value;
                attempt($object).ok_or_else(|| format_type_error($what, $object))
            }
        }
    )*};
}

impl_decode! {
    bool, "True or False": |x| x.extract().ok();
    i64, "an integer": |x| x.extract().ok();
    u16, "an integer from 0 to 65535": |x| x.extract().ok();
    u64, "an integer that is not negative": |x| x.extract().ok();
    usize, "an integer that is not negative": |x| x.extract().ok();
    f64, "a number": |x| x.extract().ok();
    String, "a string": |x| x.extract().ok();
    Func, "a Func": |x| Some(x.cast::<func::Func>().ok()?.get().0.clone());
    Index, "an integer, or an expression of sizes and indices": |x| Value::decode(x).ok()?.as_index();
    Annotation, "a number, a string or a list of them": |x| decode_annotation(x, MAX_LIST_DEPTH);
    Tensor, "a tensor": |x| if let Object::Tensor(tensor) = unwrap_handle(x)? { Some(tensor) } else { None };
    Var, "a loop": |x| if let Object::Loop(var) = unwrap_handle(x)? { Some(var) } else { None };
    BlockId, "a block": |x| if let Object::Block(id) = unwrap_handle(x)? { Some(id) } else { None };
    Intrinsic, "an Intrinsic": |x| if let Object::Intrinsic(found) = unwrap_handle(x)? { Some(found) } else { None };
    tilery::Handle, "a loop or a block": |x| match unwrap_handle(x)? {
        Object::Loop(var) => Some((&var).into()),
        Object::Block(id) => Some((&id).into()),
        _ => None,
    };
    Buffer, "a buffer": |x| match unwrap_handle(x)? {
        Object::Buffer(buffer) => Some(buffer),
        Object::Tensor(tensor) => Some(Buffer::clone(&tensor)),
        _ => None,
    };
    Value, "a number or one element's value": |x| match unwrap_handle(x) {
        Some(Object::Expr(value)) => Some(value),
        _ if let Ok(flag) = x.extract::<bool>() => Some(Expr::from(Scalar::from(flag)).into()),
        _ => x.extract().map(Value::Int).or_else(|_| x.extract().map(Value::Float)).ok(),
    };
}

fn decode_annotation(object: &Bound<PyAny>, depth: usize) -> Option<Annotation> {
    if let Ok(flag) = object.cast::<PyBool>() {
        return Some(Annotation::Bool(flag.is_true()));
    }
    if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        let items = object.try_iter().ok()?.map(|item| decode_annotation(&item.ok()?, depth.checked_sub(1)?));
        return items.collect::<Option<_>>().map(Annotation::List);
    }
    let number = object.extract().map(Annotation::Int).or_else(|_| object.extract().map(Annotation::Float));
    number.or_else(|_| object.extract().map(Annotation::Text)).ok()
}

macro_rules! impl_decode_from_str {
    ($($type:ty),*) => {$(
        impl Decode for $type {
            fn decode(object: &Bound<PyAny>) -> Result<$type, String> {
                String::decode(object)?.parse()
            }
        }
    )*};
}

impl_decode_from_str!(DType, Scope, Thread, tilery::Target);

impl<T: Decode> Decode for Option<T> {
    fn decode(object: &Bound<PyAny>) -> Result<Option<T>, String> {
        (!object.is_none()).then(|| T::decode(object)).transpose()
    }
}

fn collect_items<'py>(object: &Bound<'py, PyAny>) -> Result<Vec<Bound<'py, PyAny>>, String> {
    let items = (!object.is_instance_of::<PyString>() && object.len().is_ok()).then(|| object.try_iter()?.collect());
    items.and_then(PyResult::ok).ok_or_else(|| format_type_error("a list", object))
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(object: &Bound<PyAny>) -> Result<Vec<T>, String> {
        collect_items(object)?.iter().map(T::decode).collect()
    }
}

impl<T: Decode> Decode for [T; 2] {
    fn decode(object: &Bound<PyAny>) -> Result<[T; 2], String> {
        Vec::decode(object)?.try_into().map_err(|_| format_type_error("a pair", object))
    }
}

macro_rules! impl_decode_tuples {
    ($(($($type:ident $item:ident),*))*) => {$(
        impl<$($type: Decode),*> Decode for ($($type),*) {
            fn decode(object: &Bound<PyAny>) -> Result<Self, String> {
                let [$($item),*] = &collect_items(object)?[..] else { return Err(format_type_error("a tuple of another length", object)) };
                Ok(($($type::decode($item)?),*))
            }
        }
    )*};
}

impl_decode_tuples!((A a, B b) (A a, B b, C c, D d));

/// The value that `options` maps `text` to.
pub fn lookup_option<T: Clone>(text: &str, options: &[(&str, T)]) -> Result<T, String> {
    let found = options.iter().find(|(name, _)| *name == text).map(|(_, value)| value.clone());
    found.ok_or_else(|| format!("expected one of {:?}, not {text:?}", options.iter().map(|x| x.0).collect::<Vec<_>>()))
}

pub trait Encode {
    fn encode(self, py: Python) -> PyResult<Py<PyAny>>;
}

/// Implements `Encode` by way of something that PyO3 converts.
macro_rules! impl_encode {
    ($($type:ty: |$this:pat_param| $value:expr;)*) => {$(
        impl Encode for $type {
            fn encode(self, py: Python) -> PyResult<Py<PyAny>> {
                let $this = self;
                $value.into_py_any(py)
            }
        }
    )*};
}

impl_encode! {
    (): |()| None::<bool>;
    bool: |x| x;
    i64: |x| x;
    String: |x| x;
    &str: |x| x;
    Func: |x| func::Func(x);
    Value: |x| Handle(Object::Expr(x));
    Expr: |x| Handle(Object::Expr(x.into()));
    Tensor: |x| Handle(Object::Tensor(x));
    Buffer: |x| Handle(Object::Buffer(x));
    Var: |x| Handle(Object::Loop(x));
    BlockId: |x| Handle(Object::Block(x));
}

/// An int if it is constant.
impl Encode for Index {
    fn encode(self, py: Python) -> PyResult<Py<PyAny>> {
        self.as_const().map_or_else(|| Expr::from(&self).encode(py), |constant| constant.encode(py))
    }
}

impl<T: Encode> Encode for Vec<T> {
    fn encode(self, py: Python) -> PyResult<Py<PyAny>> {
        self.into_iter().map(|item| item.encode(py)).collect::<PyResult<Vec<_>>>()?.into_py_any(py)
    }
}
