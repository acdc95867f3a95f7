//! The workloads that can be tuned, and how one configuration of them is built and run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashSet;
use tilery_codegen::CompiledKernel;
use tilery_ir::{Func, Var};
use tilery_runtime::{Buffer, Device, Error, Function, Model, Program, Result, RunOptions, Target, Tensor, Value};

use super::config::{Level, SiteKey, TuningConfig, TuningSite};
use crate::compiler::{Compiler, VariantRequest};
use crate::kernels::{generate_code, load_function};
use crate::pipeline::{Record, Strategy};
use crate::{Argument, Options, Parameters, Source, author, background, samples};

/// The inputs of one run of a model.
pub type Call = Vec<(String, Value<'static>)>;

/// What to tune, with the call to tune it for.
pub enum Subject {
    /// Missing inputs are generated.
    Model { source: Source, inputs: Call },
    /// A model, tuned for the sum of these calls' times. With dynamic dimensions, the best configuration may differ
    /// between calls.
    Calls { source: Source, calls: Vec<Call> },
    /// `sizes` gives each symbolic size a value.
    Func { func: Func, sizes: Vec<(String, i64)> },
}

/// A workload that is ready to be built many times.
pub enum PreparedWorkload {
    Model { compiler: Arc<Compiler>, request: VariantRequest, calls: Vec<Call> },
    Func { func: Func, sizes: Vec<i64>, arrays: Vec<Tensor<'static>> },
}

/// The workload compiled with one tuning configuration.
pub struct Build {
    pub config: Arc<TuningConfig>,
    pub sites: BTreeMap<SiteKey, TuningSite>,
    /// For each site, the launches that its knobs affect. A function is one launch.
    pub launches: BTreeMap<SiteKey, Vec<usize>>,
    code: Code,
}

#[allow(clippy::large_enum_variant, reason = "only a few exist at a time")]
enum Code {
    Program(Program),
    Kernel(Func, CompiledKernel),
}

/// A loaded build with its own memory, whose addresses affect its speed.
#[allow(clippy::large_enum_variant, reason = "only a few exist at a time")]
pub enum Instance<'a> {
    Model(Model, Vec<Vec<(&'a str, Value<'a>)>>),
    Kernel { native: Function, sizes: &'a [i64], is_written: Vec<bool>, threads: usize },
}

/// The seconds of one run, which makes each call once.
pub struct Times {
    pub total: f64,
    pub launches: Vec<f64>,
}

impl PreparedWorkload {
    /// Also returns the build for `config`.
    pub fn open(workload_spec: Subject, options: &Options, config: TuningConfig) -> Result<(PreparedWorkload, Build)> {
        let target = options.resolve_target()?;
        match workload_spec {
            Subject::Model { source, inputs } => {
                Self::open(Subject::Calls { source, calls: vec![inputs] }, options, config)
            }
            Subject::Calls { calls, .. } if calls.is_empty() => {
                Err(Error::new_invalid_argument("there is no call to tune for"))
            }
            Subject::Calls { source, mut calls } => {
                let (compiler, _) = Compiler::open(source, &Options { records: None, ..options.clone() }, None)?;
                let complete = |inputs| samples::generate_missing_inputs(inputs, &compiler.signature, &options.shapes);
                let advice = calls.iter_mut().map(complete).collect::<Result<Vec<_>>>()?;
                let config = Arc::new(config);
                VariantRequest::try_until_accepted(&borrow_inputs(&calls[0]), |request| {
                    let workload =
                        PreparedWorkload::Model { compiler: Arc::clone(&compiler), request, calls: calls.clone() };
                    let build = workload.build_with_config(Arc::clone(&config), &target)?;
                    workload.load_instance(&build, &target)?.measure_run(&mut [])?;
                    Ok((workload, build))
                })
                .map_err(|error| advice[0].annotate_error(error))
            }
            Subject::Func { func, sizes } => {
                let checked = func.clone();
                background::run_on_compiler_pool(None, move |_| author::check_func(&checked))?;
                let (sizes, arrays) = generate_call(&func, &sizes)?;
                let workload = PreparedWorkload::Func { func, sizes, arrays };
                workload.build_with_config(Arc::new(config), &target).map(|build| (workload, build))
            }
        }
    }

    pub fn build_with_config(&self, config: Arc<TuningConfig>, target: &Target) -> Result<Build> {
        match self {
            PreparedWorkload::Model { compiler, request, .. } => {
                let strategy = Strategy::Optimized(Arc::clone(&config));
                let compilation =
                    compiler.compile_transformed_variant(None, request.clone(), strategy, |_| (), None)?;
                let sites = config.collect_sites();
                let launches = background::run_on_compiler_pool(None, {
                    let sites = sites.clone();
                    move |_| Ok(group_launches_by_site(&sites, &compilation.record))
                })?;
                Ok(Build { config, sites, launches, code: Code::Program(compilation.program) })
            }
            PreparedWorkload::Func { func, .. } => {
                let (func, target) = (func.clone(), target.clone());
                background::run_on_compiler_pool(None, move |_| {
                    let scheduled = config.auto_schedule(&func, &target);
                    let (compiled, sites) = (generate_code(&scheduled, &target)?, config.collect_sites());
                    let launches = sites.keys().map(|key| (key.clone(), vec![0])).collect();
                    Ok(Build { config, sites, launches, code: Code::Kernel(scheduled, compiled) })
                })
            }
        }
    }

    pub fn load_instance(&self, build: &Build, target: &Target) -> Result<Instance<'_>> {
        match (self, &build.code) {
            (PreparedWorkload::Model { calls, .. }, Code::Program(program)) => {
                let model = Model::new(program.clone())?.with_threads(target.threads)?;
                Ok(Instance::Model(model, calls.iter().map(borrow_inputs).collect()))
            }
            (PreparedWorkload::Func { sizes, .. }, Code::Kernel(func, compiled)) => Ok(Instance::Kernel {
                native: load_function(func, compiled, target, Device::from_target(target))?,
                sizes,
                is_written: func.params.iter().map(|param| func.writes_buffer(param)).collect(),
                threads: target.threads,
            }),
            _ => unreachable!("a workload loads only its own builds"),
        }
    }

    /// A function's arguments as they are before any call. A model needs none.
    pub fn copy_initial_arrays(&self) -> Result<Vec<Tensor<'static>>> {
        let copy =
            |x: &Tensor| Tensor::from_initializer(x.dtype(), x.shape(), |bytes| bytes.copy_from_slice(x.bytes()));
        match self {
            PreparedWorkload::Model { .. } => Ok(Vec::new()),
            PreparedWorkload::Func { arrays, .. } => arrays.iter().map(copy).collect(),
        }
    }

    pub fn compute_outputs(&self, instance: &Instance) -> Result<Vec<Value<'static>>> {
        match instance {
            Instance::Model(model, calls) => {
                Ok(calls.iter().map(|inputs| model.run(inputs)).collect::<Result<Vec<_>>>()?.concat())
            }
            Instance::Kernel { .. } => {
                let mut arrays = self.copy_initial_arrays()?;
                instance.measure_run(&mut arrays)?;
                Ok(arrays.into_iter().map(Value::from).collect())
            }
        }
    }
}

impl Build {
    /// `None` for a model.
    pub fn get_func(&self) -> Option<&Func> {
        match &self.code {
            Code::Program(_) => None,
            Code::Kernel(func, _) => Some(func),
        }
    }

    pub fn get_weight_bytes(&self) -> usize {
        match &self.code {
            Code::Program(program) => program.weights.len(),
            Code::Kernel(..) => 0,
        }
    }

    /// The time that a run spends in the launches of the site `key`.
    pub fn sum_site_time(&self, key: &SiteKey, times: &Times) -> f64 {
        self.launches.get(key).into_iter().flatten().map(|launch| times.launches[*launch]).sum()
    }
}

impl Instance<'_> {
    /// `arrays` are from [`PreparedWorkload::copy_initial_arrays`].
    pub fn measure_run(&self, arrays: &mut [Tensor]) -> Result<Times> {
        match self {
            Instance::Model(model, calls) => {
                let (mut records, start) = (Vec::new(), Instant::now());
                for inputs in calls {
                    model.run_with(inputs, &mut RunOptions { profile: Some(&mut records), ..RunOptions::default() })?;
                }
                let total = start.elapsed().as_secs_f64();
                let mut launches = vec![0.0; model.program().launches.len()];
                records.iter().for_each(|record| launches[record.launch] += record.time.as_secs_f64());
                Ok(Times { total, launches })
            }
            Instance::Kernel { native, sizes, is_written, threads } => {
                let mut buffers: Vec<Buffer> =
                    arrays.iter_mut().zip(is_written).map(|(x, is)| borrow_buffer(x, *is)).collect();
                let start = Instant::now();
                native.call(&mut buffers, sizes, *threads)?;
                let total = start.elapsed().as_secs_f64();
                Ok(Times { total, launches: vec![total] })
            }
        }
    }
}

fn borrow_buffer<'a>(array: &'a mut Tensor, is_written: bool) -> Buffer<'a> {
    match is_written {
        true => Buffer::Write(array.bytes_mut().expect("a copied array is not shared")),
        false => Buffer::Read(array.bytes()),
    }
}

fn borrow_inputs(inputs: &Call) -> Vec<(&str, Value<'_>)> {
    inputs.iter().map(|(name, value)| (name.as_str(), value.clone())).collect()
}

/// The function's sizes in order, and generated arguments that have been checked against its parameters.
fn generate_call(func: &Func, named: &[(String, i64)]) -> Result<(Vec<i64>, Vec<Tensor<'static>>)> {
    let value = |size: &Var| named.iter().find(|(name, _)| name == size.name()).map(|(_, value)| *value);
    if let Some(size) = func.sizes.iter().find(|size| value(size).is_none()) {
        let error = Error::new_invalid_argument(format!("{} has the symbolic size {size:?}", func.name));
        return Err(error.with_help("give the value to tune for in `sizes`"));
    }
    let (mut shapes, mut arrays, mut rng) = (Vec::new(), Vec::new(), fastrand::Rng::with_seed(0));
    for param in &func.params {
        let extents = param.shape().iter().map(|extent| Some(extent.evaluate(&value)?.max(0) as usize));
        let shape: Option<Vec<usize>> = extents.collect();
        let shape =
            shape.ok_or_else(|| Error::new_invalid_argument(format!("the shape of {} overflows", param.name())))?;
        arrays.push(samples::generate_tensor(param.dtype(), &shape, &mut rng)?);
        shapes.push(shape);
    }
    let arguments = arrays.iter_mut().zip(&shapes).map(|(x, shape)| Argument {
        dtype: x.dtype(),
        shape,
        data: borrow_buffer(x, true),
    });
    let named: Vec<(&str, i64)> = named.iter().map(|(name, value)| (name.as_str(), *value)).collect();
    let (_, sizes) = Parameters::from_func(func).bind_arguments(arguments.collect(), &named, Device::Cpu)?;
    Ok((sizes, arrays))
}

fn group_launches_by_site(sites: &BTreeMap<SiteKey, TuningSite>, record: &Record) -> BTreeMap<SiteKey, Vec<usize>> {
    let mut keys: Vec<Option<SiteKey>> = vec![None; record.kernels.distinct.len()];
    let mut found: BTreeMap<SiteKey, Vec<usize>> = BTreeMap::new();
    for (launch, (source, &kernel)) in record.launches.iter().zip(&record.kernels.distinct_indices).enumerate() {
        let key = keys[kernel].get_or_insert_with(|| SiteKey::from_func(Level::Schedule, &source.func));
        found.entry(key.clone()).or_default().push(launch);
    }
    for (key, site) in sites.iter().filter(|(key, _)| key.level == Level::Algorithm) {
        let (nodes, mut belongs_to_site): (FxHashSet<_>, _) = (site.origins.iter().collect(), false);
        for (launch, source) in record.launches.iter().enumerate().rev() {
            // A launch of no node, such as a transform that an algorithm adds, prepares for the one after it.
            belongs_to_site =
                source.origins.iter().any(|node| nodes.contains(node)) || belongs_to_site && source.origins.is_empty();
            if belongs_to_site {
                found.entry(key.clone()).or_default().push(launch);
            }
        }
    }
    found
}
