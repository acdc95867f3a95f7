//! Tuning knobs: the decisions that rules make by a cost model, and that a tuner may override.

use std::cell::RefCell;
use std::collections::BTreeMap;

/// Overrides for the knobs of one stage or one kernel. Running a rule with it also lists those knobs, so the default
/// rules are a tuner's whole search space. Every candidate gives a correct result.
///
/// Tuning records store the names and values of knobs, so neither may change its meaning.
#[derive(Clone, Debug, Default)]
pub struct Knobs {
    overrides: BTreeMap<String, i64>,
    decided: RefCell<Vec<Knob>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Knob {
    pub name: String,
    pub value: i64,
    /// The cost model's default first, then the others in the order of their estimated cost.
    pub candidates: Vec<i64>,
}

impl Knobs {
    pub fn new(overrides: BTreeMap<String, i64>) -> Knobs {
        Knobs { overrides, decided: RefCell::default() }
    }

    /// The knobs decided so far, in order.
    pub fn list_decided(&self) -> Vec<Knob> {
        self.decided.borrow().clone()
    }

    /// An override that is not among the candidates is ignored. A repeated `name` gets a numeric suffix.
    pub(crate) fn select_value(&self, name: &str, default: i64, alternatives: impl IntoIterator<Item = i64>) -> i64 {
        let mut decided = self.decided.borrow_mut();
        let repeat_count = decided.iter().filter(|knob| knob.name.split('#').next() == Some(name)).count();
        let name = if repeat_count == 0 { name.into() } else { format!("{name}#{repeat_count}") };
        let mut candidates = vec![default];
        for alternative in alternatives {
            candidates.extend((!candidates.contains(&alternative)).then_some(alternative));
        }
        let value = self.overrides.get(&name).copied().filter(|value| candidates.contains(value)).unwrap_or(default);
        decided.push(Knob { name, value, candidates });
        value
    }

    pub(crate) fn select_flag(&self, name: &str, default: bool) -> bool {
        self.select_value(name, default.into(), [0, 1]) == 1
    }

    /// `default`, or a positive multiple of `granularity` near it.
    pub(crate) fn select_size(&self, name: &str, default: i64, granularity: i64) -> i64 {
        let count = crate::cost::div_ceil(default, granularity);
        let counts = [count * 2, count / 2, count * 3 / 2, count * 4, count / 4];
        self.select_value(name, default, counts.map(|count| count.max(1) * granularity))
    }
}
