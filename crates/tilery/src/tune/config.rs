//! Sets the rules' tuning knobs during one compilation, and records which knobs there were.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tilery_ir::te::{Descriptor, Tensor, create_func};
use tilery_ir::{Func, verify_func};
use tilery_plan::{Partition, StageKnobs};
use tilery_rules::{DescribedFunc, Knob, Knobs, Rule, ScheduledKernel};
use tilery_runtime::{Result, Target};
use tilery_schedule::{Schedule, Trace};

use crate::kernels::{BuiltKernel, generate_code};

/// The value of each knob that differs from the cost model's choice.
pub type KnobValues = BTreeMap<String, i64>;
pub type SiteConfigs = BTreeMap<SiteKey, KnobValues>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// How a reduction is computed and laid out. This decides which kernels there are.
    Algorithm,
    /// How a kernel's loops run.
    Schedule,
}

/// The same for all functions that differ only in their names. It leaves out descriptors, since tuning records store
/// it and the knob values of a record are valid under any.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SiteKey {
    pub level: Level,
    pub structure: String,
}

impl SiteKey {
    pub fn from_func(level: Level, func: &Func) -> SiteKey {
        SiteKey { level, structure: blake3::hash(func.compute_fingerprint().as_bytes()).to_hex()[..32].into() }
    }
}

/// A reduction or a kernel, with the tuning knobs that the rules have for it.
#[derive(Clone)]
pub struct TuningSite {
    /// A display name.
    pub name: String,
    pub knobs: Vec<Knob>,
    /// A kernel's.
    pub trace: Option<Trace>,
    /// The nodes of all the reductions that have this key.
    pub origins: Vec<Arc<str>>,
}

impl TuningSite {
    fn new(func: &Func, knobs: Vec<Knob>, trace: Option<Trace>) -> TuningSite {
        let shapes: Vec<String> = func.params.iter().map(|param| format!("{:?}", param.shape())).collect();
        TuningSite { name: format!("{} {}", func.name, shapes.join(" ")), knobs, trace, origins: Vec::new() }
    }

    pub fn collect_knob_values(&self) -> KnobValues {
        let overridden = self.knobs.iter().filter(|knob| knob.value != knob.candidates[0]);
        overridden.map(|knob| (knob.name.clone(), knob.value)).collect()
    }
}

/// The tuning configuration. By default, it leaves every knob to the cost model.
#[derive(Default)]
pub struct TuningConfig {
    pub selection: SiteConfigs,
    traces: BTreeMap<SiteKey, Trace>,
    log: Option<Mutex<Log>>,
}

/// All that determines the code of a kernel.
type BuildKey = (SiteKey, Vec<Descriptor>, KnobValues, Target);

#[derive(Default)]
struct Log {
    sites: BTreeMap<SiteKey, TuningSite>,
    kernels: FxHashMap<BuildKey, (BuiltKernel, Option<TuningSite>)>,
}

impl TuningConfig {
    pub fn new(selection: SiteConfigs, traces: BTreeMap<SiteKey, Trace>) -> TuningConfig {
        TuningConfig { selection, traces, log: None }
    }

    /// A configuration that records its [sites](TuningConfig::collect_sites), and reuses the kernels that `earlier`
    /// built.
    pub fn new_recording(selection: SiteConfigs, earlier: Option<&TuningConfig>) -> TuningConfig {
        let kernels = earlier.and_then(TuningConfig::lock_log).map(|log| log.kernels.clone()).unwrap_or_default();
        TuningConfig { selection, log: Some(Mutex::new(Log { kernels, ..Log::default() })), ..TuningConfig::default() }
    }

    /// Everything in this configuration that affects the compiled code.
    pub fn get_cache_key(&self) -> impl std::fmt::Debug {
        (&self.selection, &self.traces)
    }

    pub fn collect_sites(&self) -> BTreeMap<SiteKey, TuningSite> {
        self.lock_log().map(|log| log.sites.clone()).unwrap_or_default()
    }

    pub fn partition_graph(&self, roots_by_segment: &[Vec<Tensor>], target: &Target) -> Partition {
        self.with_stage_choices(|choices| tilery_plan::partition_with_knobs(roots_by_segment, target, choices))
    }

    pub fn auto_schedule(&self, func: &Func, target: &Target) -> Func {
        let schedule = |kernel: DescribedFunc| self.schedule_kernel(kernel, target).schedule.into_func();
        self.with_stage_choices(|choices| tilery_plan::auto_schedule_with(func, target, choices, &schedule))
    }

    pub fn build_kernel(&self, kernel: DescribedFunc, target: &Target) -> Result<BuiltKernel> {
        let build = || BuiltKernel::new(kernel.func, || self.schedule_kernel(kernel, target), target);
        if self.log.is_none() {
            return build();
        }
        let key = SiteKey::from_func(Level::Schedule, kernel.func);
        let cache_key = (key.clone(), kernel.descriptors.to_vec(), self.get_knob_values(&key), target.clone());
        let known = self.lock_log().and_then(|log| log.kernels.get(&cache_key).cloned());
        let (built, site) = match known {
            Some(known) => known,
            None => (build()?, self.lock_log().and_then(|log| log.sites.get(&key).cloned())),
        };
        if let Some(mut log) = self.lock_log() {
            log.sites.extend(site.clone().map(|site| (key, site)));
            log.kernels.insert(cache_key, (built.clone(), site));
        }
        Ok(built)
    }

    /// The rule with the kernel's knob values. If it no longer has those, the recorded trace; or else the defaults.
    fn schedule_kernel(&self, kernel: DescribedFunc, target: &Target) -> ScheduledKernel {
        if self.is_inactive() {
            return tilery_rules::schedule_kernel(kernel, target, &Knobs::default());
        }
        let (func, key) = (kernel.func, SiteKey::from_func(Level::Schedule, kernel.func));
        let knob_values = self.get_knob_values(&key);
        let mut knobs = Knobs::new(knob_values.clone());
        let mut scheduled = tilery_rules::apply_rule(kernel, target, &knobs).ok();
        let decided = knobs.list_decided();
        let is_applied = |(name, value): (&String, &i64)| decided.iter().any(|x| x.name == *name && x.value == *value);
        if scheduled.is_none() || !knob_values.iter().all(is_applied) {
            let replayed = self.traces.get(&key).and_then(|trace| replay_trace(trace, func, target));
            let uses_trace = replayed.is_some();
            tracing::info!(kernel = %func.name, ?knob_values, uses_trace, "the rule does not take these knob values");
            let replayed = replayed.map(|schedule| ScheduledKernel { schedule, rule: Rule::Trace, fallback: None });
            scheduled = replayed.or(scheduled);
        }
        let scheduled = scheduled.unwrap_or_else(|| {
            knobs = Knobs::default();
            tilery_rules::schedule_kernel(kernel, target, &knobs)
        });
        if let Some(mut log) = self.lock_log() {
            log.sites.insert(key, TuningSite::new(func, knobs.list_decided(), Some(scheduled.schedule.trace())));
        }
        scheduled
    }

    fn with_stage_choices<T>(&self, plan: impl FnOnce(StageKnobs) -> T) -> T {
        let queried_stages = RefCell::new(Vec::new());
        let result = plan(&|stage: &Tensor| {
            if self.is_inactive() || !tilery_rules::is_reduction(stage) {
                return Rc::default();
            }
            let func = create_func(stage.name(), &stage.inputs(), std::slice::from_ref(stage));
            let func = func.expect("every input is listed");
            let key = SiteKey::from_func(Level::Algorithm, &func);
            let choices = Rc::new(Knobs::new(self.get_knob_values(&key)));
            queried_stages.borrow_mut().push((key, func, stage.origins().to_vec(), Rc::clone(&choices)));
            choices
        });
        if let Some(mut log) = self.lock_log() {
            for (key, func, origins, choices) in queried_stages.into_inner() {
                log.sites
                    .entry(key)
                    .or_insert_with(|| TuningSite::new(&func, choices.list_decided(), None))
                    .origins
                    .extend(origins);
            }
        }
        result
    }

    /// In that case no site key is needed, and compilation skips computing them.
    fn is_inactive(&self) -> bool {
        self.selection.is_empty() && self.log.is_none()
    }

    fn get_knob_values(&self, key: &SiteKey) -> KnobValues {
        self.selection.get(key).cloned().unwrap_or_default()
    }

    fn lock_log(&self) -> Option<MutexGuard<'_, Log>> {
        Some(self.log.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// A trace comes from a file, so it is trusted no more than a user's schedule.
fn replay_trace(trace: &Trace, func: &Func, target: &Target) -> Option<Schedule> {
    let mut schedule = Schedule::new(func.clone());
    trace.apply(&mut schedule).ok()?;
    (verify_func(schedule.func()).is_ok() && generate_code(schedule.func(), target).is_ok()).then_some(schedule)
}
