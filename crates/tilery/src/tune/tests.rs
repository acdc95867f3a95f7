//! Real builds and checks, with mock times, so that no outcome depends on the machine's speed.

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::Path;

use tilery_ir::te::{Reducer, Tensor, create_func};
use tilery_ir::{DType, structural_equal};
use tilery_runtime::ErrorKind;

use super::*;

fn build_matmul(rows: i64) -> Func {
    let a = Tensor::placeholder("A", DType::F32, &[rows.into(), 32.into()]);
    let b = Tensor::placeholder("B", DType::F32, &[32.into(), 64.into()]);
    let c = Tensor::reduce("C", &[rows.into(), 64.into()], Reducer::Sum, &[32.into()], |i, k| {
        a.at([&i[0], &k[0]]) * b.at([&k[0], &i[1]])
    });
    create_func("matmul", &[a, b], &[c]).unwrap()
}

pub fn build_workload(rows: i64) -> Subject {
    Subject::Func { func: build_matmul(rows), sizes: Vec::new() }
}

fn build_options(records: &Path) -> Options {
    Options { records: Some(records.into()), threads: Some(1), ..Options::default() }
}

fn schedule_with_records(rows: i64, records: &Path) -> Func {
    crate::auto_schedule(&build_matmul(rows), &build_options(records)).unwrap()
}

fn is_default(func: &Func, rows: i64) -> bool {
    structural_equal(func, &schedule_with_records(rows, Path::new("/dev/null")))
}

/// Tunes where only a loop that is not unrolled is faster, and the final trial's ratio is `final_ratio`.
fn tune_with_mock_times(rows: i64, records: &Path, final_ratio: f64, stops_at_first_record: bool) -> Result<Tuned> {
    let (bench, is_over) = (RefCell::new(Bench::new(build_workload(rows), &build_options(records))?), Cell::new(false));
    let measure_one = |trial: &Trial| {
        let is_good = |knob_values: &KnobValues| *knob_values == KnobValues::from([("unroll".into(), 1)]);
        let median = if trial.passes == FINAL_PASSES { final_ratio } else { 0.5 };
        let ratio = Ratio { median, upper_quartile: median };
        if trial.changes.values().any(is_good) {
            let timing = bench.borrow_mut().measure_trials(std::slice::from_ref(trial))?.remove(0).0.unwrap();
            let sites = timing.sites.keys().map(|key| (key.clone(), ratio)).collect();
            return Ok(Measurement(Ok(Timing { total: ratio, sites, ..timing })));
        }
        Ok(Measurement(Ok(Timing { seconds: 1.0, total: ratio, sites: BTreeMap::new() })))
    };
    let measure = |trials: &[Trial]| {
        is_over.set(stops_at_first_record && fs::metadata(records).unwrap().len() > 0);
        trials.iter().map(measure_one).collect()
    };
    let settings = Settings {
        time: Duration::from_secs(600),
        executor: Some(Executor { measure: &measure, batch_size: 4 }),
        should_stop: Some(&|| is_over.get()),
        progress: false,
    };
    tune(build_workload(rows), &build_options(records), &settings)
}

#[test]
fn speedup_is_recorded_and_reused() {
    let records = tempfile::NamedTempFile::new().unwrap();
    let tuned = tune_with_mock_times(24, records.path(), 0.8, false).unwrap();
    assert_eq!(tuned.after_ms, tuned.before_ms * 0.8);
    assert_eq!(tuned.changes.iter().map(|change| change.choices["unroll"]).collect::<Vec<_>>(), [1]);
    let func = tuned.func.unwrap();
    assert!(!is_default(&func, 24));
    assert!(structural_equal(&func, &schedule_with_records(24, records.path())));
    assert!(is_default(&schedule_with_records(25, records.path()), 25));
}

#[test]
fn changes_are_reverted_if_final_trial_is_slower() {
    let records = tempfile::NamedTempFile::new().unwrap();
    let tuned = tune_with_mock_times(24, records.path(), 1.01, false).unwrap();
    assert_eq!((tuned.after_ms, tuned.changes.len()), (tuned.before_ms, 0));
    assert!(is_default(&tuned.func.unwrap(), 24));
    assert_eq!(fs::read(records.path()).unwrap(), b"");
}

#[test]
fn interrupt_keeps_records() {
    let records = tempfile::NamedTempFile::new().unwrap();
    assert_eq!(tune_with_mock_times(24, records.path(), 0.8, true).err().unwrap().kind, ErrorKind::Cancelled);
    assert!(!is_default(&schedule_with_records(24, records.path()), 24));
}

#[test]
fn concurrent_tuners_keep_all_records() {
    let records = tempfile::NamedTempFile::new().unwrap();
    fs::write(records.path(), "{\"version\": 1, \"cut sh").unwrap();
    let (path, sizes) = (records.path(), [24, 30, 36]);
    std::thread::scope(|scope| {
        for rows in sizes {
            scope.spawn(move || {
                assert!(tune_with_mock_times(rows, path, 0.8, false).unwrap().warnings[0].contains("corrupt"))
            });
        }
    });
    assert!(sizes.iter().all(|&rows| !is_default(&schedule_with_records(rows, path), rows)));
    assert_eq!(fs::read_to_string(path).unwrap().lines().count(), 4);
}

#[test]
fn version_1_record_applies_to_its_original_host() {
    let records = tempfile::NamedTempFile::new().unwrap();
    let tuned = tune_with_mock_times(24, records.path(), 0.8, false).unwrap().func.unwrap();
    let mut record: serde_json::Value = serde_json::from_slice(&fs::read(records.path()).unwrap()).unwrap();
    let host: crate::Target = serde_json::from_value(record["target"].clone()).unwrap();
    record["version"] = 1.into();
    record["target"] = serde_json::json!({
        "isa": host.isa,
        "byte_dot_product": host.get_enabled_extensions().count() > 0,
        "vector_bytes": host.vector_bytes,
        "vector_registers": host.vector_registers,
        "fma_in_flight": if cfg!(target_arch = "aarch64") { 16 } else { 8 },
        "l1_bytes": host.l1_bytes,
        "l2_bytes": host.l2_bytes,
        "threads": host.threads,
    });
    fs::write(records.path(), record.to_string()).unwrap();
    assert!(structural_equal(&schedule_with_records(24, records.path()), &tuned) && !is_default(&tuned, 24));
}

#[test]
fn outdated_record_falls_back_to_trace_then_default() {
    let records = tempfile::NamedTempFile::new().unwrap();
    let tuned = tune_with_mock_times(24, records.path(), 0.8, false).unwrap().func.unwrap();
    let mut record: serde_json::Value = serde_json::from_slice(&fs::read(records.path()).unwrap()).unwrap();
    record["choices"] = serde_json::json!({ "no_such_decision": 3 });
    fs::write(records.path(), record.to_string()).unwrap();
    assert!(structural_equal(&schedule_with_records(24, records.path()), &tuned));
    record["trace"]["steps"].as_array_mut().unwrap().reverse();
    fs::write(records.path(), record.to_string()).unwrap();
    assert!(is_default(&schedule_with_records(24, records.path()), 24));
}
