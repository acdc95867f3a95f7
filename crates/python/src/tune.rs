//! The native half of `tilery.tune`. Trials and measurements cross into Python as opaque bytes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tilery::tune::{Executor, Measurement, Settings, Subject, Trial};
use tilery::{Error, Options};

use crate::arrays::Array;
use crate::author::Func;
use crate::errors::{make_argument_error, to_python};
use crate::interrupt::run_interruptibly;
use crate::model::{extract_source, extract_static_shapes, extract_thread_count};

pub fn register_items(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Bench>()?;
    module.add_function(wrap_pyfunction!(tune, module)?)
}

/// The fields of `tilery._tune._Job`.
#[derive(FromPyObject)]
struct Job<'py> {
    subject: Bound<'py, PyAny>,
    calls: Vec<Bound<'py, PyDict>>,
    shapes: Bound<'py, PyAny>,
    sizes: Bound<'py, PyAny>,
}

impl Job<'_> {
    fn to_workload(&self, threads: Option<usize>) -> PyResult<(Subject, Options)> {
        let options = Options { shapes: extract_static_shapes(Some(&self.shapes))?, threads, ..Options::default() };
        if let Ok(func) = self.subject.cast::<Func>() {
            let sizes: BTreeMap<String, i64> =
                self.sizes.extract().map_err(|_| make_argument_error("sizes must map names to integers".into()))?;
            return Ok((Subject::Func { func: func.get().0.clone(), sizes: sizes.into_iter().collect() }, options));
        }
        let input = |(name, object): (Bound<PyAny>, Bound<PyAny>)| {
            let name = name.to_string();
            let tensor = Array::from_object(&object, &name, None)?.to_tensor()?.into_owned().map_err(to_python)?;
            Ok((name, tensor.into()))
        };
        let calls = self.calls.iter().map(|inputs| inputs.iter().map(input).collect()).collect::<PyResult<_>>()?;
        Ok((Subject::Calls { source: extract_source(&self.subject)?, calls }, options))
    }
}

/// Gives the report as JSON, and the function if one was tuned. `executor` is a function from trials and a number of
/// threads to measurements, with how many trials it takes at once.
#[pyfunction]
fn tune(
    job: Job,
    threads: Option<&Bound<PyAny>>,
    seconds: f64,
    records: Option<PathBuf>,
    progress: bool,
    executor: Option<(Py<PyAny>, usize)>,
) -> PyResult<(String, Option<Func>)> {
    let time = Duration::try_from_secs_f64(seconds);
    let time = time.map_err(|_| make_argument_error(format!("seconds is {seconds}, which is not a valid duration")))?;
    let (workload, options) = job.to_workload(extract_thread_count(threads)?)?;
    let raised = OnceLock::new();
    let outcome = run_interruptibly(job.subject.py(), None, |should_stop| {
        let remote = executor.as_ref().map(|(function, batch_size)| {
            let measure = |trials: &[Trial]| {
                measure_remotely(function, trials).map_err(|exception| {
                    raised.get_or_init(|| exception);
                    Error::new_cancelled()
                })
            };
            (measure, *batch_size)
        });
        let executor = remote.as_ref().map(|(measure, batch_size)| Executor { measure, batch_size: *batch_size });
        let settings = Settings { time, progress, executor, should_stop: Some(should_stop) };
        tilery::tune::tune(workload, &Options { records, ..options }, &settings)
    });
    let tuned = raised.into_inner().map_or(outcome, Err)?;
    Ok((serde_json::to_string(&tuned).map_err(make_encode_error)?, tuned.func.map(Func)))
}

fn measure_remotely(function: &Py<PyAny>, trials: &[Trial]) -> PyResult<Vec<Measurement>> {
    let Some(threads) = trials.first().map(Trial::get_thread_count) else { return Ok(Vec::new()) };
    let trials = trials.iter().map(postcard::to_vec).collect::<Result<Vec<_>, _>>().map_err(make_encode_error)?;
    let measurements: Vec<Vec<u8>> = Python::attach(|py| function.call1(py, (trials, threads))?.extract(py))?;
    measurements.iter().map(|bytes| postcard::from_bytes(bytes).map_err(make_decode_error)).collect()
}

/// Measures trials in a worker.
#[pyclass(frozen, module = "tilery._native")]
struct Bench(Mutex<tilery::tune::Bench>);

#[pymethods]
impl Bench {
    #[new]
    fn new(job: Job, threads: usize) -> PyResult<Bench> {
        let (workload, options) = job.to_workload(Some(threads))?;
        let bench = job.subject.py().detach(|| tilery::tune::Bench::new(workload, &options));
        Ok(Bench(Mutex::new(bench.map_err(to_python)?)))
    }

    fn measure(&self, py: Python, trial: &[u8]) -> PyResult<Vec<u8>> {
        let trial = postcard::from_bytes(trial).map_err(make_decode_error)?;
        let measurements = py.detach(|| self.0.lock().unwrap_or_else(PoisonError::into_inner).measure_trials(&[trial]));
        postcard::to_vec(&measurements.map_err(to_python)?[0]).map_err(make_encode_error)
    }
}

fn make_decode_error(cause: impl std::fmt::Display) -> PyErr {
    let error = Error::new_invalid_argument(format!("cannot decode a message between the tuner and a worker: {cause}"));
    to_python(error.with_help("install the same version of Tilery for both"))
}

fn make_encode_error(cause: impl std::fmt::Display) -> PyErr {
    to_python(Error::new_failed(format!("cannot serialize a tuning result: {cause}")))
}
