//! The assumptions that a graph makes about sizes.
//!
//! A condition on the inputs' sizes is checked before a call starts, and a failure only selects another variant. A
//! condition on data-dependent sizes is checked by a host step.

use rustc_hash::FxHashMap;
use tilery_ir::{Cond, Index, Var};
use tilery_ops::SizeAnalyzer;

use super::{Builder, Depth};
use crate::{Action, Assumption};

/// The dynamic dimensions of a graph's inputs, and the constraints that building the graph has put on them.
#[derive(Clone, Default)]
pub struct InputSizes {
    sizes: FxHashMap<Var, InputSize>,
    /// Sizes that equal an earlier size or a constant.
    aliases: FxHashMap<Var, Index>,
    assumptions: Vec<Assumption>,
    learned_equality: bool,
    has_speculated_constant: bool,
}

#[derive(Clone)]
struct InputSize {
    /// The input and axis of this size.
    location: String,
    /// Its value in the call that the graph is specialized for.
    sample_value: Option<i64>,
}

impl InputSizes {
    pub fn declare_size(&mut self, name: &str, location: String, sample_value: Option<i64>) -> Index {
        let var = Var::size(name);
        self.sizes.insert(var.clone(), InputSize { location, sample_value });
        var.into()
    }

    /// `index` with each aliased size replaced by its representative.
    pub fn resolve_aliases(&self, index: &Index) -> Index {
        index.substitute(&|var| self.aliases.get(var).cloned())
    }

    pub fn assumptions(&self) -> &[Assumption] {
        &self.assumptions
    }

    /// Whether a size was speculated to be a constant with no sample call, so that the speculation may have caused an
    /// error.
    pub fn has_speculated_constant(&self) -> bool {
        self.has_speculated_constant
    }

    /// The state from which to rebuild the graph with the inputs' shapes resolved, if that would give simpler shapes.
    pub fn prepare_next_pass(&self) -> Option<InputSizes> {
        let resolved = |Assumption { cond, message }: &Assumption| {
            let cond = cond.map_indices(&mut |index| self.resolve_aliases(index));
            (!cond.is_true()).then(|| Assumption { cond, message: message.clone() })
        };
        let assumptions = self.assumptions.iter().filter_map(resolved).collect();
        self.learned_equality.then(|| InputSizes { assumptions, learned_equality: false, ..self.clone() })
    }

    pub(super) fn get_sample_value(&self, var: &Var) -> Option<i64> {
        self.sizes.get(var)?.sample_value
    }

    /// Records `cond` if it equates one size with another or with a constant. Returns whether it does.
    fn try_record_alias(&mut self, cond: &Cond) -> bool {
        let Cond::Zero(difference) = cond else { return false };
        let Some(newest_var) = difference.get_vars().into_iter().max() else { return false };
        let Some((sign, rest)) = difference.decompose_linear(&newest_var) else { return false };
        let value = -rest * &sign;
        let is_alias =
            (sign.is_const(1) || sign.is_const(-1)) && (value.as_var().is_some() || value.as_const() >= Some(0));
        if is_alias {
            self.aliases.values_mut().for_each(|known| *known = known.replace_var(&newest_var, &value));
            self.aliases.insert(newest_var, value);
        }
        is_alias
    }

    /// Describes the values, in the sample call, of the sizes that `cond` uses.
    fn describe_sizes(&self, cond: &Cond) -> String {
        let mut vars = Vec::new();
        cond.collect_vars(&mut vars);
        vars.sort();
        let describe =
            |var: &Var| Some(format!("{var:?} ({}) is {}", self.sizes[var].location, self.get_sample_value(var)?));
        vars.iter().filter_map(describe).collect::<Vec<_>>().join(" and ")
    }
}

/// What is known of a condition before anything is assumed.
enum CondStatus {
    Holds,
    Fails,
    /// It depends only on the inputs. It holds in the sample call, or there is no such call.
    DependsOnInputs,
    FailsInCall,
    DependsOnData,
}

impl Builder {
    fn resolve_cond(&self, cond: &Cond) -> Cond {
        cond.map_indices(&mut |index| self.input_sizes.borrow().resolve_aliases(index))
    }

    pub(super) fn is_data_size(&self, var: &Var) -> bool {
        self.data_sizes.borrow().contains_key(var)
    }

    fn is_signed_part(&self, var: &Var) -> bool {
        self.data_sizes.borrow().get(var).is_some_and(|size| size.is_signed_part)
    }

    fn classify_cond(&self, cond: &Cond) -> CondStatus {
        if self.get_current_scope().constraints.can_prove(cond) {
            return CondStatus::Holds;
        }
        let value_in_call = cond.evaluate(&|var| self.input_sizes.borrow().get_sample_value(var));
        match value_in_call {
            _ if cond.has_var_where(&mut |var| !var.is_size())
                || self.get_current_scope().constraints.can_refute(cond) =>
            {
                CondStatus::Fails
            }
            _ if cond.has_var_where(&mut |var| self.is_data_size(var)) => CondStatus::DependsOnData,
            Some(false) => CondStatus::FailsInCall,
            _ => CondStatus::DependsOnInputs,
        }
    }

    /// The conjuncts of `cond` that are not already proved. An equation may reduce to one inequality: `min(n, 8) == n`
    /// is `n <= 8`.
    fn get_unproved_conjuncts(&self, cond: &Cond) -> Cond {
        let constraints = &self.get_current_scope().constraints;
        let inequality = |part: &Cond| {
            let Cond::Zero(difference) = part else { return None };
            let sides = [difference.greater_equal(0), difference.less_equal(0)];
            let known =
                sides.iter().position(|side| constraints.can_prove(side)).filter(|_| difference.as_var().is_none())?;
            Some(sides[1 - known].clone())
        };
        let unknown = |part: &&Cond| !constraints.can_prove(part);
        let parts =
            Cond::all(cond.get_conjuncts().iter().filter(unknown).map(|part| inequality(part).unwrap_or(part.clone())));
        Cond::all(parts.get_conjuncts().iter().filter(unknown).cloned())
    }

    fn add_input_assumption(&self, cond: &Cond, message: &str) {
        let unknown = self.get_unproved_conjuncts(cond);
        let mut input_sizes = self.input_sizes.borrow_mut();
        input_sizes.learned_equality |= cond.get_conjuncts().iter().any(|part| matches!(part, Cond::Zero(_)));
        for part in unknown.get_conjuncts() {
            let resolved = part.map_indices(&mut |index| input_sizes.resolve_aliases(index));
            if !input_sizes.try_record_alias(&resolved) {
                self.scopes.borrow_mut().iter_mut().for_each(|scope| scope.constraints.assume(&resolved));
            }
        }
        let message = format!("{}: {message}", self.origin.borrow());
        input_sizes.assumptions.push(Assumption { cond: unknown, message });
    }

    /// Whether to impose a requirement on the whole call. One from a subgraph may apply only to the calls that run it.
    fn is_likely_in_every_call(&self, cond: &Cond) -> bool {
        let equates_sizes = |part: &Cond| matches!(part, Cond::Zero(difference) if difference.get_vars().len() > 1);
        let holds_in_call = cond.evaluate(&|var| self.input_sizes.borrow().get_sample_value(var)).is_some();
        self.get_depth() == Depth(0) || holds_in_call || cond.get_conjuncts().iter().all(equates_sizes)
    }

    fn emit_runtime_check(&self, cond: &Cond, message: String, is_speculation: bool) {
        let cond = self.get_unproved_conjuncts(cond);
        self.get_current_scope().constraints.assume(&cond);
        self.add_step(Action::Require { cond, message, is_speculation }, Vec::new(), Vec::new());
    }

    /// The value of `cond` if it is known, or is determined for this variant by its sample call.
    pub(super) fn decide_cond(&self, cond: &Cond) -> Option<bool> {
        let cond = self.resolve_cond(cond);
        let value_in_call = cond.evaluate(&|var| self.input_sizes.borrow().get_sample_value(var));
        match self.classify_cond(&cond) {
            CondStatus::Holds => Some(true),
            CondStatus::Fails => Some(false),
            CondStatus::DependsOnData => None,
            CondStatus::DependsOnInputs | CondStatus::FailsInCall => {
                value_in_call.filter(|&holds| self.try_assume_condition(&if holds { cond.clone() } else { !&cond }))
            }
        }
    }
}

impl SizeAnalyzer for Builder {
    fn can_prove(&self, cond: &Cond) -> bool {
        let Cond::Const(holds) = cond else {
            return self.get_current_scope().constraints.can_prove(&self.resolve_cond(cond));
        };
        *holds
    }

    fn simplify(&self, index: &Index) -> Index {
        self.get_current_scope().constraints.simplify_index(&self.input_sizes.borrow().resolve_aliases(index))
    }

    /// An index computed from integers of unknown sign has many cases, which would slow every later proof.
    fn simplify_extent(&self, index: &Index) -> Index {
        let index = self.simplify(index);
        if index.has_var_where(&mut |var| self.is_signed_part(var)) { self.bind_extent_to_size(&index) } else { index }
    }

    fn try_assume_condition(&self, cond: &Cond) -> bool {
        if let Cond::Const(holds) = cond {
            return *holds;
        }
        let cond = self.resolve_cond(cond);
        let message = || format!("this program was compiled for sizes where {cond}");
        match self.classify_cond(&cond) {
            CondStatus::Holds => true,
            CondStatus::Fails | CondStatus::FailsInCall => false,
            CondStatus::DependsOnInputs => {
                if let Cond::Zero(difference) = &cond
                    && let [only_var] = &difference.get_vars()[..]
                {
                    let mut input_sizes = self.input_sizes.borrow_mut();
                    input_sizes.has_speculated_constant |= input_sizes.get_sample_value(only_var).is_none();
                }
                self.add_input_assumption(&cond, &message());
                true
            }
            CondStatus::DependsOnData => {
                let is_likely =
                    matches!(cond, Cond::Zero(_)) || !cond.has_var_where(&mut |var| self.is_signed_part(var));
                if is_likely && !self.disable_speculation {
                    self.emit_runtime_check(&cond, message(), true);
                }
                is_likely && !self.disable_speculation
            }
        }
    }

    fn require(&self, cond: &Cond, message: &dyn Fn() -> String) -> tilery_ops::Result<()> {
        if cond.is_true() {
            return Ok(());
        }
        let resolved = self.resolve_cond(cond);
        match self.classify_cond(&resolved) {
            CondStatus::Holds => {}
            CondStatus::DependsOnInputs if self.is_likely_in_every_call(&resolved) => {
                self.add_input_assumption(&resolved, &message())
            }
            CondStatus::DependsOnInputs | CondStatus::DependsOnData => {
                self.emit_runtime_check(&resolved, message(), false)
            }
            failure @ (CondStatus::Fails | CondStatus::FailsInCall) => {
                // A branch that fails for this reason must not be kept for calls in which it would not.
                if matches!(failure, CondStatus::FailsInCall) {
                    self.try_assume_condition(&!resolved);
                }
                let on_inputs = !cond.has_var_where(&mut |var| !var.is_size() || self.is_data_size(var));
                let values = if on_inputs { self.input_sizes.borrow().describe_sizes(cond) } else { String::new() };
                let separator = if values.is_empty() { "" } else { ", where " };
                return Err(tilery_ops::Error(format!("{}{separator}{values}", message())));
            }
        }
        Ok(())
    }
}
