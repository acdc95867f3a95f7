//! Applies saved steps through the public methods, so that each is checked again.

use rustc_hash::FxHashMap;
use tilery_arith::Op;
use tilery_ir::{Annotation, BlockId, Buffer, Index, Scope, Thread, Var};

use super::{Arg, Step, TaggedArg, Value};
use crate::error::bail;
use crate::{BufferIndex, ErrorKind, Handle, IndexMap, Intrinsic, Result, Schedule};

pub struct Replayer {
    pub schedule: Schedule,
    handles: FxHashMap<usize, Handle>,
}

/// Calls the method that a step names.
macro_rules! dispatch_step {
    ($replay:ident, $step:ident, $schedule:ident; $($method:ident($($arg:ident: $type:ty),*) => $call:expr;)*) => {
        match (&*$step.name, &$step.args[..]) {
            $((stringify!($method), [$($arg),*]) => {
                $(let $arg: $type = Decode::decode($arg, $replay)?;)*
                let $schedule = &mut $replay.schedule;
                Value::from($call)
            })*
            (name, args) => bail!(InvalidTrace, "there is no step {name:?} with {} arguments", args.len()),
        }
    };
}

impl Replayer {
    pub fn new(schedule: Schedule) -> Replayer {
        Replayer { schedule, handles: FxHashMap::default() }
    }

    pub fn replay_step(&mut self, step: &Step) -> Result<()> {
        let output = crate::with_steps!(s, dispatch_step! { self, step, s; });
        self.record_handles(&step.result, &output)
    }

    fn record_handles(&mut self, saved: &Arg, output: &Value) -> Result<()> {
        match (saved, output) {
            (Arg::None, _) => {}
            (Arg::Named(TaggedArg::Loop(number)), Value::Loop(var)) => _ = self.handles.insert(*number, var.into()),
            (Arg::Named(TaggedArg::Block(number)), Value::Block(id)) => _ = self.handles.insert(*number, id.into()),
            (Arg::List(saved), Value::List(found)) if saved.len() == found.len() => {
                saved.iter().zip(found).try_for_each(|(saved, found)| self.record_handles(saved, found))?;
            }
            _ => bail!(
                InvalidTrace,
                "the trace expects {saved}, but this function gives {} handles",
                output.collect_handles().len()
            ),
        }
        Ok(())
    }

    fn decode_index(&self, arg: &Arg, coordinates: &[Index]) -> Option<Index> {
        let decode_all =
            |args: &[Arg]| args.iter().map(|arg| self.decode_index(arg, coordinates)).collect::<Option<Vec<Index>>>();
        let apply =
            |op: Op, operands: &[Arg; 2]| decode_all(operands).map(|operands| op.apply(&operands[0], &operands[1]));
        match arg {
            Arg::Int(number) => Some((*number).into()),
            Arg::Named(TaggedArg::Size(size_index)) => Some(self.schedule.func.sizes.get(*size_index)?.into()),
            Arg::Named(TaggedArg::Counter(number)) => {
                Some(Var::try_decode(&Arg::Named(TaggedArg::Loop(*number)), self)?.into())
            }
            Arg::Named(TaggedArg::Coordinate(axis)) => coordinates.get(*axis).cloned(),
            Arg::Named(TaggedArg::Sum(terms)) => Some(decode_all(terms)?.into_iter().sum()),
            Arg::Named(TaggedArg::Product(factors)) => {
                decode_all(factors)?.into_iter().try_fold(Index::ONE, |product, factor| {
                    (product.count_atoms().max(1) * factor.count_atoms() <= MAX_PRODUCT_COMPLEXITY)
                        .then(|| product * factor)
                })
            }
            Arg::Named(TaggedArg::Div(operands)) => apply(Op::Div, operands),
            Arg::Named(TaggedArg::Mod(operands)) => apply(Op::Mod, operands),
            Arg::Named(TaggedArg::Min(operands)) => apply(Op::Min, operands),
            Arg::Named(TaggedArg::Max(operands)) => apply(Op::Max, operands),
            _ => None,
        }
    }
}

/// Expanding products of sums grows exponentially, so this limits the complexity of a saved index.
const MAX_PRODUCT_COMPLEXITY: usize = 1024;

trait Decode: Sized {
    fn try_decode(arg: &Arg, replay: &Replayer) -> Option<Self>;

    fn decode(arg: &Arg, replay: &Replayer) -> Result<Self> {
        Self::try_decode(arg, replay)
            .ok_or_else(|| ErrorKind::InvalidTrace.with_message(format!("the argument {arg} does not fit")))
    }
}

/// Implements `Decode` from the pattern that each type is saved as.
macro_rules! impl_decode {
    ($($type:ty: |$pattern:pat_param, $replay:pat_param| $value:expr;)*) => {$(
        impl Decode for $type {
            fn try_decode(arg: &Arg, $replay: &Replayer) -> Option<$type> {
                match arg {
                    $pattern => $value,
                    #[allow(unreachable_patterns, reason = "some types are saved in several ways")]
                    _ => None,
                }
            }
        }
    )*};
}

impl_decode! {
    bool: |Arg::Bool(flag), _| Some(*flag);
    i64: |Arg::Int(number), _| Some(*number);
    usize: |Arg::Int(number), _| usize::try_from(*number).ok();
    String: |Arg::Text(text), _| Some(text.clone());
    Scope: |Arg::Text(text), _| text.parse().ok();
    Thread: |Arg::Text(text), _| text.parse().ok();
    Index: |arg, replay| replay.decode_index(arg, &[]);
    Handle: |Arg::Named(TaggedArg::Loop(number) | TaggedArg::Block(number)), replay| replay.handles.get(number).cloned();
    Var: |arg, replay| if let Handle::Loop(var) = Handle::try_decode(arg, replay)? { Some(var) } else { None };
    BlockId: |arg, replay| if let Handle::Block(id) = Handle::try_decode(arg, replay)? { Some(id) } else { None };
    Buffer: |Arg::Named(TaggedArg::Buffer(index)), replay| replay.schedule.buffers().get(*index).cloned();
    f64: |arg, _| match arg {
        Arg::Float(number) => Some(*number),
        Arg::Int(number) => Some(*number as f64),
        Arg::Named(TaggedArg::NonFinite(text)) => text.parse().ok(),
        _ => None,
    };
    BufferIndex: |arg, _| match arg {
        Arg::Named(TaggedArg::Read(index)) => Some(BufferIndex::Read(*index)),
        Arg::Named(TaggedArg::Write(index)) => Some(BufferIndex::Write(*index)),
        _ => None,
    };
    Annotation: |arg, replay| match arg {
        Arg::Bool(flag) => Some(Annotation::Bool(*flag)),
        Arg::Int(number) => Some(Annotation::Int(*number)),
        Arg::Text(text) => Some(Annotation::Text(text.clone())),
        Arg::List(_) => Vec::try_decode(arg, replay).map(Annotation::List),
        _ => f64::try_decode(arg, replay).map(Annotation::Float),
    };
    IndexMap: |Arg::Named(TaggedArg::Map { coordinates, indices }), replay| {
        let mut map = IndexMap::new(coordinates.len(), <[Index]>::to_vec);
        map.to = indices.iter().map(|index| replay.decode_index(index, &map.to)).collect::<Option<_>>()?;
        Some(map)
    };
    Intrinsic: |Arg::Named(TaggedArg::Intrinsic { name, description, implementation }), _| {
        Intrinsic::new(name, tilery_ir::parse(description).ok()?, tilery_ir::parse(implementation).ok()?).ok()
    };
}

impl<T: Decode> Decode for Vec<T> {
    fn try_decode(arg: &Arg, replay: &Replayer) -> Option<Vec<T>> {
        let Arg::List(items) = arg else { return None };
        items.iter().map(|item| T::try_decode(item, replay)).collect()
    }
}

impl<T: Decode> Decode for Option<T> {
    fn try_decode(arg: &Arg, replay: &Replayer) -> Option<Option<T>> {
        if *arg == Arg::None { Some(None) } else { T::try_decode(arg, replay).map(Some) }
    }
}
