//! Candidate generation: local search from the best configuration so far, in the order of the cost model's ranking.

use std::collections::{BTreeMap, BTreeSet};

use tilery_rules::Knob;

use super::bench::BuildProfile;
use super::config::{KnobValues, Level, SiteConfigs, SiteKey};

/// A site with this share of the run is changed in every trial, and a lesser one in proportion.
const FULL_SHARE: f64 = 0.05;
/// The ratio of times expected of an option that has not been tried, and its rise with the cost model's rank.
const PRIOR_RATIO: f64 = 0.97;
const PRIOR_RATIO_PER_RANK: f64 = 0.005;
/// A site is exhausted once this many consecutive random mutations have all been tried before.
const MAX_MUTATION_ATTEMPTS: usize = 64;

pub struct Search {
    histories: BTreeMap<SiteKey, History>,
    rng: fastrand::Rng,
}

#[derive(Default)]
struct History {
    tried: BTreeSet<KnobValues>,
    /// The ratio of times when a single knob was last changed to a value.
    effects: BTreeMap<(String, i64), f64>,
    /// The step that led to each candidate that is one step away.
    steps: BTreeMap<KnobValues, (String, i64)>,
}

impl Search {
    pub fn new() -> Search {
        Search { histories: BTreeMap::new(), rng: fastrand::Rng::new() }
    }

    /// New knob values for sites that share no launch, so that one run times them all. Empty once the search space is
    /// exhausted.
    pub fn propose_candidate(&mut self, profile: &BuildProfile, level: Level) -> SiteConfigs {
        let sites = profile.shares.iter().filter(|(key, share)| key.level == level && **share > 0.0);
        let mut weighted_sites: Vec<(f64, &SiteKey)> =
            sites.map(|(key, share)| (self.rng.f64() / share, key)).collect();
        weighted_sites.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut changes, mut taken) = (SiteConfigs::new(), BTreeSet::<&usize>::new());
        for (priority, key) in weighted_sites {
            let (site, launches) = (&profile.build.sites[key], &profile.build.launches[key]);
            let is_due = changes.is_empty() || priority * FULL_SHARE < 1.0;
            if is_due && !launches.iter().any(|launch| taken.contains(launch)) {
                let history = self.histories.entry(key.clone()).or_default();
                if let Some(knob_values) =
                    history.generate_candidate(&site.knobs, &site.collect_knob_values(), &mut self.rng)
                {
                    changes.insert(key.clone(), knob_values);
                    taken.extend(launches);
                }
            }
        }
        changes
    }

    pub fn record_ratio(&mut self, key: &SiteKey, knob_values: &KnobValues, ratio: f64) {
        let history = self.histories.entry(key.clone()).or_default();
        history.effects.extend(history.steps.remove(knob_values).map(|step| (step, ratio)));
    }
}

impl History {
    fn generate_candidate(
        &mut self,
        knobs: &[Knob],
        current: &KnobValues,
        rng: &mut fastrand::Rng,
    ) -> Option<KnobValues> {
        self.tried.insert(current.clone());
        let mut steps: Vec<(f64, &Knob, i64)> = Vec::new();
        for knob in knobs {
            for (rank, &option) in knob.candidates.iter().enumerate().filter(|(_, option)| **option != knob.value) {
                let known = self.effects.get(&(knob.name.clone(), option)).copied();
                steps.push((known.unwrap_or(PRIOR_RATIO + PRIOR_RATIO_PER_RANK * rank as f64), knob, option));
            }
        }
        steps.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (_, knob, option) in &steps {
            let knob_values = with_knob_value(current.clone(), knob, *option);
            if self.tried.insert(knob_values.clone()) {
                self.steps.insert(knob_values.clone(), (knob.name.clone(), *option));
                return Some(knob_values);
            }
        }
        // Some gains need several changes at once. Steps that did well alone are drawn most often.
        (0..MAX_MUTATION_ATTEMPTS).filter(|_| !steps.is_empty()).find_map(|_| {
            let mutation = (0..rng.usize(2..=4)).map(|_| steps[(rng.f64().powi(2) * steps.len() as f64) as usize]);
            let knob_values = mutation
                .fold(current.clone(), |knob_values, (_, knob, option)| with_knob_value(knob_values, knob, option));
            self.tried.insert(knob_values.clone()).then_some(knob_values)
        })
    }
}

fn with_knob_value(mut knob_values: KnobValues, knob: &Knob, option: i64) -> KnobValues {
    knob_values.remove(&knob.name);
    knob_values.extend((option != knob.candidates[0]).then(|| (knob.name.clone(), option)));
    knob_values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn candidates_follow_the_cost_model_and_never_repeat() {
        let knob =
            |name: &str, options: &[i64]| Knob { name: name.into(), value: options[0], candidates: options.into() };
        let knobs = [knob("unroll", &[2, 4, 1]), knob("prefetch", &[1, 0])];
        let (mut history, mut rng) = (History::default(), fastrand::Rng::with_seed(0));
        let all: Vec<KnobValues> =
            std::iter::from_fn(|| history.generate_candidate(&knobs, &KnobValues::new(), &mut rng)).collect();
        let step = |name: &str, option| KnobValues::from([(name.into(), option)]);
        assert_eq!(all[..3], [step("unroll", 4), step("prefetch", 0), step("unroll", 1)]);
        assert_eq!((all.len(), all.iter().collect::<BTreeSet<_>>().len()), (5, 5));
    }
}
