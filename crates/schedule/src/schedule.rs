use std::sync::Arc;

use tilery_ir::{BlockId, Func, Var};

use crate::candidate::CandidateFunc;
use crate::trace::{Record, Value};
use crate::{Result, legality};

/// A function, and the steps that have transformed it so far. A rejected step changes nothing. Clones are cheap.
#[derive(Clone)]
pub struct Schedule {
    pub(crate) func: Arc<Func>,
    pub(crate) history: Vec<Arc<Record>>,
    pub(crate) rng: fastrand::Rng,
}

/// A loop or a block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Handle {
    Loop(Var),
    Block(BlockId),
}

impl From<&Var> for Handle {
    fn from(var: &Var) -> Handle {
        Handle::Loop(var.clone())
    }
}

impl From<&BlockId> for Handle {
    fn from(id: &BlockId) -> Handle {
        Handle::Block(id.clone())
    }
}

impl Schedule {
    pub fn new(func: Func) -> Schedule {
        Schedule::with_seed(func, 0)
    }

    /// The seed decides what the sampling primitives draw.
    pub fn with_seed(func: Func, seed: u64) -> Schedule {
        Schedule { func: Arc::new(func), history: Vec::new(), rng: fastrand::Rng::with_seed(seed) }
    }

    /// A schedule with no history, for queries.
    pub(crate) fn new_view(func: &Arc<Func>) -> Schedule {
        Schedule { func: func.clone(), history: Vec::new(), rng: fastrand::Rng::with_seed(0) }
    }

    pub fn func(&self) -> &Func {
        &self.func
    }

    pub fn into_func(self) -> Func {
        Arc::unwrap_or_clone(self.func)
    }

    /// Runs one primitive on a candidate function, and commits it if the primitive and the final checks accept it.
    pub(crate) fn apply_primitive<T: Clone + Into<Value>>(
        &mut self,
        name: &'static str,
        args: Vec<Value>,
        edit: impl FnOnce(&mut CandidateFunc) -> Result<T>,
    ) -> Result<T> {
        let mut candidate = CandidateFunc { func: Func::clone(&self.func), moves_accesses: true };
        let checked =
            edit(&mut candidate).and_then(|output| legality::check_candidate(&self.func, &candidate).map(|()| output));
        let output = checked.map_err(|error| {
            error.with_step(name, &self.func).with_default_location(args.iter().flat_map(Value::collect_handles).next())
        })?;
        let before = std::mem::replace(&mut self.func, Arc::new(candidate.func));
        self.history.push(Arc::new(Record { name, args, output: output.clone().into(), before }));
        Ok(output)
    }
}
