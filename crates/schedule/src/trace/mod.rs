//! The record of a schedule's steps: printed as Python, saved as JSON, and replayed.

mod encode;
mod python;
mod replay;
mod steps;
mod value;

use serde::{Deserialize, Serialize};

pub(crate) use value::{Record, Value, args};

use crate::error::bail;
use crate::{Result, Schedule};

/// The version of the JSON form that is written and read.
const VERSION: u64 = 1;

/// Steps that can be applied to any function of the same structure. It displays as a Python function.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    version: u64,
    steps: Vec<Step>,
}

/// A call of a method of `Schedule`. The handles among its results are numbered for later steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Step {
    name: String,
    args: Vec<Arg>,
    result: Arg,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Arg {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    List(Vec<Arg>),
    Named(TaggedArg),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum TaggedArg {
    Loop(usize),
    Block(usize),
    /// An index into the parameters followed by the temporaries.
    Buffer(usize),
    /// An infinity or NaN, for which JSON has no number.
    NonFinite(String),
    Size(usize),
    /// The variable of a numbered loop.
    Counter(usize),
    /// One of the indices that the map around it takes.
    Coordinate(usize),
    Sum(Vec<Arg>),
    Product(Vec<Arg>),
    Div(Box<[Arg; 2]>),
    Mod(Box<[Arg; 2]>),
    Min(Box<[Arg; 2]>),
    Max(Box<[Arg; 2]>),
    Map {
        coordinates: Vec<Arg>,
        indices: Vec<Arg>,
    },
    Read(usize),
    Write(usize),
    Intrinsic {
        name: String,
        description: String,
        implementation: String,
    },
}

impl Schedule {
    /// The steps accepted so far, with the queries that find their handles.
    pub fn trace(&self) -> Trace {
        Trace { version: VERSION, steps: encode::encode_steps(&self.history) }
    }
}

impl Trace {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a trace holds only what JSON can")
    }

    pub fn from_json(text: &str) -> Result<Trace> {
        #[derive(Deserialize)]
        struct Header {
            version: u64,
        }
        let malformed =
            |error| crate::ErrorKind::InvalidTrace.with_message(format!("this is not a saved trace: {error}"));
        let Header { version } = serde_json::from_str(text).map_err(malformed)?;
        if version != VERSION {
            bail!(InvalidTrace, "the trace has version {version}, but this Tilery reads version {VERSION}");
        }
        serde_json::from_str(text).map_err(malformed)
    }

    /// Applies all the steps, each checked as usual, or else none of them.
    pub fn apply(&self, schedule: &mut Schedule) -> Result<()> {
        let mut replay = replay::Replayer::new(schedule.clone());
        for (step_index, step) in self.steps.iter().enumerate() {
            replay.replay_step(step).map_err(|mut error| {
                error.message = format!("{} (step {} of the trace)", error.message, step_index + 1);
                error
            })?;
        }
        *schedule = replay.schedule;
        Ok(())
    }
}
