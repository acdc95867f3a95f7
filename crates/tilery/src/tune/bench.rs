//! Measures trials: builds each candidate, checks its outputs, and runs it interleaved with the baseline.
//!
//! A machine's speed drifts by more than a candidate gains, so only times of adjacent runs are compared.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;

use serde::{Deserialize, Serialize};
use tilery_runtime::{Error, ErrorKind, Result, Target, Tensor, Value, check_target, count_available_threads};

use super::config::{Level, SiteConfigs, SiteKey, TuningConfig};
use super::workload::{Build, Instance, PreparedWorkload, Subject, Times};
use crate::Options;
use crate::check::compute_value_error;

/// The relative L2 error that a candidate may add: a small part of the 1e-4 that a model's outputs are held to.
const TOLERANCE: f64 = 2e-5;
/// A pass has as many pairs of runs as fit in its seconds, within these bounds.
const PASS_SECONDS: f64 = 0.4;
const MIN_PAIRS: usize = 3;
const MAX_PAIRS: usize = 7;
/// A candidate that is this much slower at every site after [`MIN_PAIRS`] pairs is stopped early.
const EARLY_STOP_RATIO: f64 = 1.02;
/// Weights up to this size may stay in the caches from one run to the next, and several copies cost little.
const SMALL_WEIGHT_BYTES: usize = 64 << 20;

/// A candidate to compare with the baseline. It is serializable, so another process can measure it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    pub(super) target: Target,
    pub(super) baseline: SiteConfigs,
    pub(super) changes: SiteConfigs,
    /// Each pass loads both anew.
    pub(super) passes: usize,
}

impl Trial {
    /// What the options of the bench that measures it must say.
    pub fn get_thread_count(&self) -> usize {
        self.target.threads
    }
}

/// The result of a [`Trial`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Measurement(pub(super) Result<Timing, String>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Timing {
    /// The time of the baseline's run.
    pub seconds: f64,
    pub total: Ratio,
    /// Of the changes that made a difference to the code.
    pub sites: BTreeMap<SiteKey, Ratio>,
}

/// The candidate's time over the baseline's, across pairs of runs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Ratio {
    pub median: f64,
    pub upper_quartile: f64,
}

/// Measures the trials of one workload.
pub struct Bench {
    workload: PreparedWorkload,
    target: Target,
    baseline: Arc<Build>,
    /// What the default rules give.
    expected: Vec<Value<'static>>,
    arrays: Vec<Tensor<'static>>,
    pair_count: usize,
}

impl Bench {
    pub fn new(workload_spec: Subject, options: &Options) -> Result<Bench> {
        let target = options.resolve_target()?;
        check_target(&target)?;
        let (workload, build) =
            PreparedWorkload::open(workload_spec, options, TuningConfig::new_recording(SiteConfigs::new(), None))?;
        let (instance, mut arrays) = (workload.load_instance(&build, &target)?, workload.copy_initial_arrays()?);
        let expected = workload.compute_outputs(&instance)?;
        if compute_max_error(&workload.compute_outputs(&instance)?, &expected) > TOLERANCE {
            let message = "the outputs differ from run to run, so no candidate can be checked";
            return Err(Error::new(ErrorKind::Unsupported, message).with_help("give the random operators a seed"));
        }
        let pair_count =
            ((PASS_SECONDS / 2.0 / instance.measure_run(&mut arrays)?.total) as usize).clamp(MIN_PAIRS, MAX_PAIRS);
        drop(instance);
        Ok(Bench { workload, target, baseline: Arc::new(build), expected, arrays, pair_count })
    }

    /// How many trials to pass to [`Bench::measure_trials`] at once.
    pub(super) fn get_batch_size(&self) -> usize {
        if self.baseline.get_weight_bytes() <= SMALL_WEIGHT_BYTES { count_available_threads().min(8) } else { 1 }
    }

    /// Builds the candidates in parallel, and then times them sequentially.
    pub fn measure_trials(&mut self, trials: &[Trial]) -> Result<Vec<Measurement>> {
        let mut measurements = Vec::new();
        for trials in trials.chunk_by(|a, b| a.baseline == b.baseline) {
            if let Some(Trial { target, .. }) =
                trials.iter().find(|trial| !trial.target.is_tuning_compatible(&self.target))
            {
                let error = Error::new_invalid_argument(format!(
                    "a trial for {target:?} cannot be measured on {:?}",
                    self.target
                ));
                return Err(error.with_help("measure on machines like the one that tunes"));
            }
            self.set_baseline(&trials[0].baseline)?;
            let build =
                |trial: &Trial| self.build_candidate(trial.baseline.clone().into_iter().chain(trial.changes.clone()));
            let candidates: Vec<Result<Build>> = thread::scope(|scope| {
                let builders: Vec<_> = trials.iter().map(|trial| scope.spawn(|| build(trial))).collect();
                builders.into_iter().map(|builder| builder.join().expect("the compiler catches its panics")).collect()
            });
            for (trial, candidate) in trials.iter().zip(candidates) {
                let timing = candidate.and_then(|candidate| self.compare_with_baseline(trial, &candidate));
                measurements.push(Measurement(timing.map_err(|error| error.message)));
            }
        }
        Ok(measurements)
    }

    /// The build of `selection`, and the seconds that each of its sites takes. `None` if its outputs are wrong.
    pub(super) fn profile_config(&mut self, selection: &SiteConfigs) -> Result<Option<BuildProfile>> {
        self.set_baseline(selection)?;
        let instance = self.workload.load_instance(&self.baseline, &self.target)?;
        if compute_max_error(&self.workload.compute_outputs(&instance)?, &self.expected) > TOLERANCE {
            return Ok(None);
        }
        let runs = (0..MIN_PAIRS).map(|_| instance.measure_run(&mut self.arrays)).collect::<Result<Vec<Times>>>()?;
        let seconds = compute_quantile(runs.iter().map(|run| run.total), 0.5);
        let share = |key: &SiteKey| {
            compute_quantile(runs.iter().map(|run| self.baseline.sum_site_time(key, run) / run.total), 0.5)
        };
        let shares = self.baseline.sites.keys().map(|key| (key.clone(), share(key))).collect();
        Ok(Some(BuildProfile { build: Arc::clone(&self.baseline), seconds, shares }))
    }

    fn set_baseline(&mut self, selection: &SiteConfigs) -> Result<()> {
        if self.baseline.config.selection != *selection {
            self.baseline = Arc::new(self.build_candidate(selection.clone())?);
        }
        Ok(())
    }

    fn build_candidate(&self, selection: impl IntoIterator<Item = (SiteKey, super::KnobValues)>) -> Result<Build> {
        let config = TuningConfig::new_recording(selection.into_iter().collect(), Some(&self.baseline.config));
        self.workload.build_with_config(Arc::new(config), &self.target)
    }

    fn compare_with_baseline(&mut self, trial: &Trial, candidate: &Build) -> Result<Timing> {
        let builds = [&*self.baseline, candidate];
        let changed: Vec<&SiteKey> = trial.changes.keys().filter(|key| has_site_changed(builds, key)).collect();
        let site_ratio = |key: &SiteKey, pairs: &[[Times; 2]]| {
            Ratio::from_pairs(pairs, |side, times| builds[side].sum_site_time(key, times))
        };
        // The other build's run has evicted from the caches what a model in steady use would find there.
        let needs_warmup = (1..=SMALL_WEIGHT_BYTES).contains(&candidate.get_weight_bytes());
        let mut pairs: Vec<[Times; 2]> = Vec::new();
        for pass in 0..trial.passes {
            let load = |build| self.workload.load_instance(build, &self.target);
            let instances: [Instance; 2] = [load(builds[0])?, load(builds[1])?];
            if pass == 0 {
                let error = compute_max_error(&self.workload.compute_outputs(&instances[1])?, &self.expected);
                if error > TOLERANCE {
                    return Err(Error::new_failed(format!("its outputs differ from the default's by {error:.1e}")));
                }
            }
            for pair_index in 0..self.pair_count {
                let mut run = |side: usize| {
                    if needs_warmup || pair_index == 0 {
                        instances[side].measure_run(&mut self.arrays)?;
                    }
                    instances[side].measure_run(&mut self.arrays)
                };
                let first = pairs.len() % 2;
                let mut pair = [run(first)?, run(1 - first)?];
                pair.rotate_left(first);
                pairs.push(pair);
                let is_slower = |key: &&SiteKey| site_ratio(key, &pairs).median > EARLY_STOP_RATIO;
                if trial.passes == 1 && pairs.len() >= MIN_PAIRS && changed.iter().all(is_slower) {
                    break;
                }
            }
        }
        Ok(Timing {
            seconds: compute_quantile(pairs.iter().map(|[baseline, _]| baseline.total), 0.5),
            total: Ratio::from_pairs(&pairs, |_, times| times.total),
            sites: changed.into_iter().map(|key| (key.clone(), site_ratio(key, &pairs))).collect(),
        })
    }
}

/// A build, and its time per site.
pub(super) struct BuildProfile {
    pub build: Arc<Build>,
    pub seconds: f64,
    /// For each site, its part of a run.
    pub shares: BTreeMap<SiteKey, f64>,
}

impl Ratio {
    fn from_pairs(pairs: &[[Times; 2]], time: impl Fn(usize, &Times) -> f64) -> Ratio {
        let ratios = pairs.iter().map(|[baseline, candidate]| time(1, candidate) / time(0, baseline));
        Ratio { median: compute_quantile(ratios.clone(), 0.5), upper_quartile: compute_quantile(ratios, 0.75) }
    }
}

/// Whether both builds run the site, with different code.
fn has_site_changed(builds: [&Build; 2], key: &SiteKey) -> bool {
    let site = |build: &Build| build.sites.get(key).filter(|_| build.launches.contains_key(key)).cloned();
    match (builds.map(site), key.level) {
        ([Some(a), Some(b)], Level::Algorithm) => a.collect_knob_values() != b.collect_knob_values(),
        ([Some(a), Some(b)], Level::Schedule) => a.trace != b.trace,
        _ => false,
    }
}

fn compute_max_error(actual: &[Value], expected: &[Value]) -> f64 {
    actual.iter().zip(expected).filter(|(a, e)| a != e).map(|(a, e)| compute_value_error(a, e)).fold(0.0, f64::max)
}

fn compute_quantile(values: impl Iterator<Item = f64>, fraction: f64) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * fraction) as usize]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tune::tests::build_workload;

    #[test]
    fn candidate_with_wrong_outputs_is_rejected() {
        let mut bench = Bench::new(build_workload(24), &Options::default()).unwrap();
        let (baseline, changes) = Default::default();
        let trials = [Trial { target: bench.target.clone(), baseline, changes, passes: 1 }];
        assert!(bench.measure_trials(&trials).unwrap()[0].0.is_ok());
        bench.expected[2] = Tensor::from_initializer(crate::DType::F32, &[24, 64], |_| ()).unwrap().into();
        assert!(bench.measure_trials(&trials).unwrap()[0].0.as_ref().unwrap_err().contains("outputs differ"));
    }
}
