//! The script keyword for each scope, thread, loop kind, axis kind and operation.

use std::fmt;
use std::str::FromStr;

use crate::{AxisKind, Dimension, LoopKind, PackedDot, Scope, Thread, UnaryOp};

pub const SCOPES: [(&str, Scope); 6] = [
    ("global", Scope::Global),
    ("shared", Scope::Shared),
    ("shared.dyn", Scope::Shared),
    ("local", Scope::Local),
    ("fragment", Scope::Fragment),
    ("accumulator", Scope::Accumulator),
];

pub const THREADS: [(&str, Thread); 10] = [
    ("blockIdx.x", Thread::Block(Dimension::X)),
    ("blockIdx.y", Thread::Block(Dimension::Y)),
    ("blockIdx.z", Thread::Block(Dimension::Z)),
    ("threadIdx.x", Thread::Thread(Dimension::X)),
    ("threadIdx.y", Thread::Thread(Dimension::Y)),
    ("threadIdx.z", Thread::Thread(Dimension::Z)),
    ("vthread.x", Thread::Virtual(Dimension::X)),
    ("vthread.y", Thread::Virtual(Dimension::Y)),
    ("vthread.z", Thread::Virtual(Dimension::Z)),
    ("vthread", Thread::Virtual(Dimension::X)),
];

pub const LOOPS: [(&str, LoopKind); 4] = [
    ("serial", LoopKind::Serial),
    ("parallel", LoopKind::Parallel),
    ("vectorized", LoopKind::Vectorized),
    ("unroll", LoopKind::Unrolled),
];

pub const AXES: [(&str, AxisKind); 6] = [
    ("spatial", AxisKind::Spatial),
    ("reduce", AxisKind::Reduce),
    ("scan", AxisKind::Ordered),
    ("opaque", AxisKind::Ordered),
    ("S", AxisKind::Spatial),
    ("R", AxisKind::Reduce),
];

pub const FUNCTIONS: [(&str, UnaryOp); 18] = [
    ("abs", UnaryOp::Abs),
    ("fabs", UnaryOp::Abs),
    ("sqrt", UnaryOp::Sqrt),
    ("floor", UnaryOp::Floor),
    ("ceil", UnaryOp::Ceil),
    ("nearbyint", UnaryOp::Round),
    ("round", UnaryOp::Round),
    ("trunc", UnaryOp::Trunc),
    ("exp", UnaryOp::Exp),
    ("expm1", UnaryOp::Expm1),
    ("log", UnaryOp::Log),
    ("log1p", UnaryOp::Log1p),
    ("tanh", UnaryOp::Tanh),
    ("sigmoid", UnaryOp::Sigmoid),
    ("erf", UnaryOp::Erf),
    ("sin", UnaryOp::Sin),
    ("cos", UnaryOp::Cos),
    ("atan", UnaryOp::Atan),
];

pub const DOT_PRODUCTS: [(&str, PackedDot); 4] = [
    ("dot2_i16", PackedDot::Halves),
    ("dot4_u8_i8", PackedDot::Bytes),
    ("dot4_u8_i8_saturating", PackedDot::SaturatingBytes),
    ("dot4_i8", PackedDot::SignedBytes),
];

/// The first keyword for `value` in `table`, which must list it.
pub fn get_keyword<T: PartialEq>(table: &[(&'static str, T)], value: T) -> &'static str {
    table.iter().find(|(_, other)| *other == value).expect("the table is complete").0
}

pub fn lookup_keyword<T: Copy>(table: &[(&str, T)], name: &str) -> Option<T> {
    table.iter().find(|(other, _)| *other == name).map(|(_, value)| *value)
}

macro_rules! impl_keyword_conversions {
    ($type:ty, $table:ident, $what:literal) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(get_keyword(&$table, *self))
            }
        }

        impl FromStr for $type {
            type Err = String;

            fn from_str(name: &str) -> Result<Self, String> {
                let known = || $table.map(|(name, _)| name).join(", ");
                lookup_keyword(&$table, name)
                    .ok_or_else(|| format!("unknown {} {name:?}; expected one of {}", $what, known()))
            }
        }
    };
}

impl_keyword_conversions!(Scope, SCOPES, "storage scope");
impl_keyword_conversions!(Thread, THREADS, "thread axis");
