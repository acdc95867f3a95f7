//! The file of tuning records: a JSON object on each line. Of several for one key and target, the last counts.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tilery_base::TargetV1;
use tilery_runtime::{Error, Result, Target, os};
use tilery_schedule::Trace;

use super::config::{KnobValues, SiteKey, TuningConfig, TuningSite};
use crate::Source;

const VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Record<StoredTarget = Target> {
    version: u32,
    #[serde(flatten)]
    key: SiteKey,
    name: String,
    choices: KnobValues,
    target: StoredTarget,
    /// Kept as it is written, since a trace has a version of its own.
    trace: Option<serde_json::Value>,
}

type Line = Vec<u8>;

/// What a file holds for one target.
#[derive(Default)]
pub struct Records {
    records: Vec<(Record, Line)>,
    /// One for each line that was skipped.
    pub warnings: Vec<String>,
    /// The whole file, with the records of every target.
    pub contents: Vec<u8>,
}

/// Where a model's records are unless the options say otherwise.
pub fn get_default_records_path(source: &Source) -> Option<PathBuf> {
    match source {
        Source::Path(path) => Some(path.with_extension("tuning.jsonl")),
        Source::Bytes(_) => None,
    }
}

impl Records {
    pub fn from_file(path: Option<&Path>, target: &Target) -> Result<Records> {
        let Some(path) = path else { return Ok(Records::default()) };
        let contents = fs::read(path).map_err(|cause| Error::new_io("read the tuning records in", path, cause))?;
        Ok(Records::from_contents(contents, path, target))
    }

    /// `path` names the file in warnings.
    pub fn from_contents(contents: Vec<u8>, path: &Path, target: &Target) -> Records {
        let mut found = Records::default();
        for (number, line) in (1..).zip(split_lines(&contents)).filter(|(_, line)| !line.is_empty()) {
            match parse_record(line) {
                Ok(record) if record.target.is_tuning_compatible(target) => found.records.push((record, line.to_vec())),
                Ok(_) => {}
                Err(reason) => found.warnings.push(format!("{}:{number}: skipped {reason}", path.display())),
            }
        }
        Records { contents, ..found }
    }

    pub fn to_config(&self) -> TuningConfig {
        let latest: BTreeMap<&SiteKey, &Record> =
            self.records.iter().map(|(record, _)| (&record.key, record)).collect();
        let trace = |record: &Record| Trace::from_json(&record.trace.as_ref()?.to_string()).ok();
        TuningConfig::new(
            latest.values().map(|record| (record.key.clone(), record.choices.clone())).collect(),
            latest.values().filter_map(|record| Some((record.key.clone(), trace(record)?))).collect(),
        )
    }
}

fn split_lines(contents: &[u8]) -> impl Iterator<Item = &[u8]> {
    contents.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii)
}

fn parse_record(line: &[u8]) -> Result<Record, String> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let corrupt = |_| "a corrupt tuning record; delete the line".to_string();
    match serde_json::from_slice::<Versioned>(line).map_err(corrupt)?.version {
        VERSION => serde_json::from_slice(line).map_err(corrupt),
        1 => {
            let Record::<TargetV1> { key, name, choices, target, trace, .. } =
                serde_json::from_slice(line).map_err(corrupt)?;
            Ok(Record { version: VERSION, key, name, choices, target: target.into(), trace })
        }
        other => Err(format!("a tuning record of version {other}, as this Tilery reads 1 to {VERSION}; tune again")),
    }
}

/// One tuner's lines in a file that others may be writing too. It leaves theirs alone, and those it cannot read.
pub struct Journal {
    path: PathBuf,
    target: Target,
    /// What the file held at the start.
    pub initial_records: Records,
    own_lines: BTreeMap<SiteKey, Line>,
}

impl Journal {
    /// Creates the file, so that an unwritable path is detected before any time is spent.
    pub fn open(path: &Path, target: &Target) -> Result<Journal> {
        let create = || File::options().append(true).create(true).open(path).and_then(|_| path.canonicalize());
        let resolved = create().map_err(|cause| Error::new_io("write", path, cause))?;
        if !resolved.is_file() {
            return Err(Error::new_io("write", path, "it is not a regular file"));
        }
        let earlier = Records::from_file(Some(path), target)?;
        // A mistaken name must not put records at the end of the model, say.
        let contents = fs::read(path).map_err(|cause| Error::new_io("read", path, cause))?;
        let is_record = |line: &[u8]| line.starts_with(br#"{"version""#) || parse_record(line).is_ok();
        if !contents.trim_ascii().is_empty() && !split_lines(&contents).any(is_record) {
            let error = Error::new_invalid_argument(format!("{} is not a file of tuning records", path.display()));
            return Err(error.with_help("name another file, or delete this one"));
        }
        Ok(Journal { path: resolved, target: target.clone(), initial_records: earlier, own_lines: BTreeMap::new() })
    }

    /// Replaces the records that this tuner wrote before with those for `sites`.
    pub fn write_records(&mut self, sites: &BTreeMap<SiteKey, TuningSite>) -> Result<()> {
        let line = |(key, site): (&SiteKey, &TuningSite)| {
            let record = Record {
                version: VERSION,
                key: key.clone(),
                name: site.name.clone(),
                choices: site.collect_knob_values(),
                target: self.target.clone(),
                trace: site.trace.as_ref().map(|trace| serde_json::json!(trace)),
            };
            (key.clone(), serde_json::to_vec(&record).expect("a record has only names as keys"))
        };
        let before = std::mem::replace(&mut self.own_lines, sites.iter().map(line).collect());
        self.edit_file(before.values(), self.own_lines.values())
    }

    /// Removes the earlier records that the tuner's own have made obsolete.
    pub fn close_journal(self) -> Result<()> {
        let obsolete =
            self.initial_records.records.iter().filter(|(record, _)| self.own_lines.contains_key(&record.key));
        self.edit_file(obsolete.map(|(_, line)| line), [])
    }

    /// The file is replaced in one step, so a reader or an interrupt sees the old one or the new.
    fn edit_file<'a>(
        &self,
        removed: impl IntoIterator<Item = &'a Line>,
        added: impl IntoIterator<Item = &'a Line>,
    ) -> Result<()> {
        let directory = self.path.parent().expect("a file is in a directory");
        let edit = || -> io::Result<()> {
            // A child process would inherit the lock, and never release it.
            let _guard = os::ForkGuard::acquire();
            // A lock on the file itself would go when the file is replaced.
            let lock = File::open(directory)?;
            lock.lock()?;
            let contents = fs::read(&self.path)?;
            let mut kept: Vec<&[u8]> = split_lines(&contents).filter(|line| !line.is_empty()).collect();
            for line in removed {
                // Only one copy goes: another tuner may have found the same.
                if let Some(index) = kept.iter().position(|other| other == line) {
                    kept.remove(index);
                }
            }
            added.into_iter().for_each(|line| kept.push(line));
            os::write_atomically(&self.path, |file| {
                kept.iter().try_for_each(|line| file.write_all(&[line, &b"\n"[..]].concat()))?;
                file.sync_all()
            })
        };
        edit().map_err(|cause| Error::new_io("write", &self.path, cause))
    }
}
