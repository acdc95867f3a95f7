//! Searches the rules' tuning knobs for faster values, by measuring them inside the whole model.
//!
//! Candidates are screened with a few runs. The best for each site are confirmed in a longer trial, and those that are
//! still faster are adopted and recorded. A final trial compares the result with the initial configuration, and reverts
//! it if it is slower.

mod bench;
mod config;
mod records;
mod search;
#[cfg(test)]
mod tests;
mod workload;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use bench::{Bench, Measurement, Trial};
use bench::{BuildProfile, Ratio, Timing};
pub(crate) use config::TuningConfig;
use config::{KnobValues, Level, SiteConfigs, SiteKey, TuningSite};
use indicatif::{ProgressBar, ProgressStyle};
use records::Journal;
pub(crate) use records::{Records, get_default_records_path};
use search::Search;
use serde::Serialize;
use tilery_ir::Func;
use tilery_runtime::{Error, Result, Target};
pub use workload::{Call, Subject};

use crate::Options;

/// Algorithms come first, since they decide which kernels there are. They may take this part of the time.
const ALGORITHM_TIME_FRACTION: f64 = 0.35;
/// Screening rounds between two confirmation trials.
const SCREENING_ROUNDS: usize = 3;
const CONFIRMATION_PASSES: usize = 3;
const FINAL_PASSES: usize = 5;
/// A site's time must fall below this fraction of the baseline's.
const MAX_ACCEPTED_RATIO: f64 = 0.985;

/// How to tune.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    /// Tuning ends sooner if it runs out of candidates. It makes one round of trials at least, and finishes each.
    pub time: Duration,
    /// Whether to show a bar on standard error, if that is a terminal.
    pub progress: bool,
    /// By default, trials are measured on the calling thread.
    pub executor: Option<Executor<'a>>,
    /// Asked between trials. What was found until then is in the records.
    pub should_stop: Option<&'a dyn Fn() -> bool>,
}

/// Measures trials elsewhere, each by a [`Bench`] of the same workload and options.
#[derive(Clone, Copy)]
pub struct Executor<'a> {
    pub measure: &'a dyn Fn(&[Trial]) -> Result<Vec<Measurement>>,
    /// How many trials it is given at once.
    pub batch_size: usize,
}

impl Default for Settings<'_> {
    fn default() -> Self {
        Settings { time: Duration::from_secs(60), progress: false, executor: None, should_stop: None }
    }
}

/// The result of tuning.
#[derive(Serialize)]
pub struct Tuned {
    /// The time of a run at the start, which is with any records that there were.
    pub before_ms: f64,
    pub after_ms: f64,
    /// How long tuning took.
    pub seconds: f64,
    /// How many were checked and timed.
    pub candidates: usize,
    pub changes: Vec<Change>,
    /// Records that were skipped, and candidates that failed their check.
    pub warnings: Vec<String>,
    pub records: Option<PathBuf>,
    /// If a function was tuned, that function with the best schedule.
    #[serde(skip)]
    pub func: Option<Func>,
}

/// A reduction or a kernel that tuning made faster.
#[derive(Serialize)]
pub struct Change {
    pub name: String,
    /// The knob values that now differ from the cost model's.
    pub choices: BTreeMap<String, i64>,
    /// The cost model's options for those.
    pub defaults: BTreeMap<String, i64>,
    pub speedup: f64,
}

/// Tunes a model or a function, starting from the records in [`Options::records`] and adding to them.
///
/// ```no_run
/// use tilery::Options;
/// use tilery::tune::{Settings, Subject, tune};
///
/// let subject = Subject::Model { source: "resnet18.onnx".into(), inputs: Vec::new() };
/// let tuned = tune(subject, &Options::default(), &Settings::default())?;
/// println!("{:.2} ms, from {:.2}", tuned.after_ms, tuned.before_ms);
/// let model = tilery::compile("resnet18.onnx", &Options::default())?;
/// # Ok::<(), tilery::Error>(())
/// ```
pub fn tune(workload: Subject, options: &Options, settings: &Settings) -> Result<Tuned> {
    let (start, target) = (Instant::now(), options.resolve_target()?);
    if target.as_gpu().is_some() {
        let error = Error::new(tilery_runtime::ErrorKind::Unsupported, "only kernels for a CPU can be tuned");
        return Err(error.with_help("a GPU's kernels take the default rules, or a schedule of your own"));
    }
    let path = match &workload {
        Subject::Model { source, .. } | Subject::Calls { source, .. } => {
            Some(options.records.clone().or_else(|| get_default_records_path(source)).ok_or_else(|| {
                Error::new_invalid_argument("a model given as bytes has no default path for its records")
                    .with_help("name one in `records`")
            })?)
        }
        Subject::Func { .. } => options.records.clone(),
    };
    let bar = create_progress_bar(settings);
    let mut bench = Bench::new(workload, options)?;
    let journal = path.as_deref().map(|path| Journal::open(path, &target)).transpose()?;
    let initial = journal.as_ref().map(|journal| journal.initial_records.to_config().selection).unwrap_or_default();
    let warnings = journal.as_ref().map(|journal| journal.initial_records.warnings.clone()).unwrap_or_default();
    let best = bench.profile_config(&initial)?.ok_or_else(|| {
        Error::new_failed("with the records that there are, the outputs differ from the default's")
            .with_help("delete them")
    })?;
    let mut tuner = Tuner {
        settings,
        start,
        target,
        bench,
        search: Search::new(),
        journal,
        bar,
        best,
        gains: BTreeMap::new(),
        ratio: 1.0,
        candidates: 0,
        warnings,
        max_confirmation_time: Duration::ZERO,
    };
    let seconds = tuner.best.seconds;
    tuner.search_level(Level::Algorithm, settings.time.mul_f64(ALGORITHM_TIME_FRACTION))?;
    tuner.search_level(Level::Schedule, settings.time)?;
    tuner.finish_tuning(initial, seconds, path)
}

struct Tuner<'a> {
    settings: &'a Settings<'a>,
    start: Instant,
    target: Target,
    bench: Bench,
    search: Search,
    journal: Option<Journal>,
    bar: ProgressBar,
    best: BuildProfile,
    /// For each site that has changed, its time over its time at the start.
    gains: BTreeMap<SiteKey, f64>,
    /// The same for the whole run.
    ratio: f64,
    candidates: usize,
    warnings: Vec<String>,
    max_confirmation_time: Duration,
}

impl Tuner<'_> {
    fn search_level(&mut self, level: Level, deadline: Duration) -> Result<()> {
        let batch_size =
            self.settings.executor.map_or(self.bench.get_batch_size(), |executor| executor.batch_size.max(1));
        let mut shortlist: BTreeMap<SiteKey, (f64, KnobValues)> = BTreeMap::new();
        let mut last_round = Duration::ZERO;
        for round in 1.. {
            // After this round come a confirmation trial and the final trial, which take at least as long.
            let round_start = self.start.elapsed();
            let end = round_start + last_round + self.max_confirmation_time.max(last_round) * 2;
            let is_required = level == Level::Schedule && round == 1;
            let count = if is_required || round_start < deadline && end < self.settings.time { batch_size } else { 0 };
            let proposals =
                (0..count).map(|_| self.search.propose_candidate(&self.best, level)).filter(|x| !x.is_empty());
            let proposals: Vec<SiteConfigs> = proposals.collect();
            let timings = self.measure_candidates(self.get_best_config(), &proposals, 1)?;
            last_round = self.start.elapsed() - round_start;
            for (changes, timing) in proposals.iter().zip(timings) {
                for (key, Ratio { median, .. }) in timing.map(|timing| timing.sites).unwrap_or_default() {
                    self.candidates += 1;
                    self.search.record_ratio(&key, &changes[&key], median);
                    if median < shortlist.get(&key).map_or(MAX_ACCEPTED_RATIO, |(best, _)| *best) {
                        shortlist.insert(key.clone(), (median, changes[&key].clone()));
                    }
                }
            }
            if proposals.is_empty() || round % SCREENING_ROUNDS == 0 {
                while !shortlist.is_empty() {
                    self.confirm_candidates(&mut shortlist)?;
                    if self.start.elapsed() + self.max_confirmation_time * 2 > self.settings.time {
                        return Ok(());
                    }
                }
            }
            if proposals.is_empty() {
                break;
            }
        }
        Ok(())
    }

    /// Removes shortlisted candidates that share no launch, and adopts those that are faster again if the whole run is
    /// no slower.
    fn confirm_candidates(&mut self, shortlist: &mut BTreeMap<SiteKey, (f64, KnobValues)>) -> Result<()> {
        let (start, mut changes, mut taken) = (Instant::now(), SiteConfigs::new(), Vec::<usize>::new());
        shortlist.retain(|key, (_, knob_values)| {
            let Some(launches) = self.best.build.launches.get(key) else { return false };
            let must_wait = launches.iter().any(|launch| taken.contains(launch));
            if !must_wait {
                taken.extend(launches);
                changes.insert(key.clone(), knob_values.clone());
            }
            must_wait
        });
        let timing = self
            .measure_candidates(self.get_best_config(), std::slice::from_ref(&changes), CONFIRMATION_PASSES)?
            .pop()
            .flatten();
        if let Some(Timing { total, mut sites, .. }) = timing {
            sites.retain(|_, ratio| ratio.median < MAX_ACCEPTED_RATIO && ratio.upper_quartile < 1.0);
            let has_rejected = sites.len() < changes.len();
            changes.retain(|key, _| sites.contains_key(key));
            if total.median > 1.0 {
                // The rejected candidates may be the cause, so the confirmed ones are measured again without them.
                let confirmed = changes.into_iter().filter(|_| has_rejected);
                shortlist.extend(confirmed.map(|(key, knob_values)| (key.clone(), (sites[&key].median, knob_values))));
            } else if !changes.is_empty()
                && let Some(profile) =
                    self.bench.profile_config(&self.get_best_config().into_iter().chain(changes).collect())?
            {
                (self.best, self.ratio) = (profile, self.ratio * total.median);
                sites.into_iter().for_each(|(key, ratio)| *self.gains.entry(key).or_insert(1.0) *= ratio.median);
                self.save_records()?;
            }
        }
        self.max_confirmation_time = self.max_confirmation_time.max(start.elapsed());
        Ok(())
    }

    fn finish_tuning(mut self, initial: SiteConfigs, mut seconds: f64, records: Option<PathBuf>) -> Result<Tuned> {
        if !self.gains.is_empty() {
            // The confirmation trials' ratios have selection bias, since only good ones were kept.
            match self.measure_candidates(initial.clone(), &[self.get_best_config()], FINAL_PASSES)?.pop().flatten() {
                Some(timing) if timing.total.median < 1.0 => {
                    (seconds, self.ratio) = (timing.seconds, timing.total.median)
                }
                _ => {
                    (self.gains, self.ratio) = (BTreeMap::new(), 1.0);
                    self.save_records()?;
                    self.best = self
                        .bench
                        .profile_config(&initial)?
                        .ok_or_else(|| Error::new_failed("the outputs are not reproducible"))?;
                }
            }
        }
        let change = |(key, site): (SiteKey, TuningSite)| {
            let choices = site.collect_knob_values();
            let overridden = site.knobs.into_iter().filter(|knob| choices.contains_key(&knob.name));
            let defaults = overridden.map(|knob| (knob.name, knob.candidates[0])).collect();
            Change { name: site.name, choices, defaults, speedup: 1.0 / self.gains[&key] }
        };
        let changes = self.collect_changed_sites().into_iter().map(change).collect();
        self.journal.map(Journal::close_journal).transpose()?;
        Ok(Tuned {
            before_ms: seconds * 1e3,
            after_ms: seconds * 1e3 * self.ratio,
            seconds: self.start.elapsed().as_secs_f64(),
            candidates: self.candidates,
            changes,
            warnings: self.warnings,
            records,
            func: self.best.build.get_func().cloned(),
        })
    }

    /// `None` for each candidate that was rejected.
    fn measure_candidates(
        &mut self,
        baseline: SiteConfigs,
        changes: &[SiteConfigs],
        passes: usize,
    ) -> Result<Vec<Option<Timing>>> {
        if self.settings.should_stop.is_some_and(|should_stop| should_stop()) {
            return Err(Error::new_cancelled());
        }
        self.bar.set_position(self.start.elapsed().as_millis() as u64);
        self.bar.set_message(format!("{:.3}x so far, {} candidates", 1.0 / self.ratio, self.candidates));
        let trial = |changes: &SiteConfigs| Trial {
            target: self.target.clone(),
            baseline: baseline.clone(),
            changes: changes.clone(),
            passes,
        };
        let trials: Vec<Trial> = changes.iter().map(trial).collect();
        let measurements = match self.settings.executor {
            Some(executor) => (executor.measure)(&trials)?,
            None => self.bench.measure_trials(&trials)?,
        };
        let rejections = measurements.iter().filter_map(|Measurement(timing)| timing.as_ref().err());
        self.warnings.extend(rejections.map(|reason| format!("rejected a candidate: {reason}")));
        Ok(measurements.into_iter().map(|Measurement(timing)| timing.ok()).collect())
    }

    fn get_best_config(&self) -> SiteConfigs {
        self.best.build.config.selection.clone()
    }

    fn collect_changed_sites(&self) -> BTreeMap<SiteKey, TuningSite> {
        let sites = self.best.build.sites.iter().filter(|(key, _)| self.gains.contains_key(key));
        sites.map(|(key, site)| (key.clone(), site.clone())).collect()
    }

    fn save_records(&mut self) -> Result<()> {
        let sites = self.collect_changed_sites();
        self.journal.as_mut().map_or(Ok(()), |journal| journal.write_records(&sites))
    }
}

/// It clears itself when it is dropped.
fn create_progress_bar(settings: &Settings) -> ProgressBar {
    let style = ProgressStyle::with_template("tuning {bar:30} {elapsed} {msg}").expect("the template is valid");
    let bar =
        if settings.progress { ProgressBar::new(settings.time.as_millis() as u64) } else { ProgressBar::hidden() };
    let bar = bar.with_style(style).with_finish(indicatif::ProgressFinish::AndClear);
    bar.set_message("compiling");
    bar
}
