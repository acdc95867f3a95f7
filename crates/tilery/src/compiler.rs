//! Compiles the variants of one ONNX model.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tilery_graph::{Argument, Graph, Specialization};
use tilery_runtime::signature::Signature;
use tilery_runtime::{Device, Error, ErrorKind, Model, Program, Result, Target, Tensor, Value};

use crate::background::{self, Cancellation};
use crate::cache::Cache;
use crate::input_files::InputFiles;
use crate::model::is_call_rejection;
use crate::pipeline::{self, Phases, Record, Strategy};
use crate::source::{self, OpenSource, ParsedModel};
use crate::tune::{self, Records, TuningConfig};
use crate::verification::LaunchVerifier;
use crate::{Options, Source, VERSION, weights};

const SMALL_MODEL_BYTES: usize = 8 << 20;

/// A model and the options to compile it with. It holds neither the model's graph nor its weights.
pub struct Compiler {
    pub source: OpenSource,
    pub options: Options,
    pub target: Target,
    pub signature: Signature,
    pub external_data_paths: Vec<PathBuf>,
    records_path: Option<PathBuf>,
    /// The contents of the file of tuning records.
    pub records: Vec<u8>,
    /// About tuning records that were skipped.
    pub warnings: Vec<String>,
    pub verifier: LaunchVerifier,
    tuning_config: Arc<TuningConfig>,
    content_hash: blake3::Hash,
    file_bytes: usize,
    /// Whether compiling has had to wait for the shapes of a call.
    needs_shapes: AtomicBool,
}

pub struct Compilation {
    pub program: Program,
    pub record: Record,
}

/// What a variant is specialized for.
#[derive(Clone, Default)]
pub struct VariantRequest {
    pub call: Option<Vec<(String, Value<'static>)>>,
    /// Do not speculate on data-dependent sizes.
    pub disable_speculation: bool,
    /// Specialize on the input shapes of the call.
    pub has_static_shapes: bool,
    /// The index under which to store it in the cache.
    pub cache_index: Option<usize>,
}

impl VariantRequest {
    pub fn from_call(inputs: &[(&str, Value)], disable_speculation: bool) -> Result<VariantRequest> {
        let call = inputs.iter().map(|(name, value)| {
            let value = value.to_device(Device::Cpu)?.into_owned()?;
            // The importer reads a dense copy of a KV cache, and cannot report that memory ran out.
            value.as_tensors().iter().try_for_each(|tensor| tensor.try_bytes().map(drop))?;
            Ok((name.to_string(), value))
        });
        Ok(VariantRequest {
            call: Some(call.collect::<Result<_>>()?),
            disable_speculation,
            ..VariantRequest::default()
        })
    }

    /// Passes `attempt` the requests that a model would make for this call, until a variant does not reject it.
    pub fn try_until_accepted<T>(
        inputs: &[(&str, Value)],
        mut attempt: impl FnMut(VariantRequest) -> Result<T>,
    ) -> Result<T> {
        let mut result = attempt(VariantRequest::default());
        for disable_speculation in [false, true] {
            if result.as_ref().is_err_and(is_call_rejection) {
                result = attempt(VariantRequest::from_call(inputs, disable_speculation)?);
            }
        }
        result
    }
}

impl Compiler {
    /// Also returns the parsed model, so that the first variant need not read it again.
    pub fn open(
        source: Source,
        options: &Options,
        should_stop: Option<&dyn Fn() -> bool>,
    ) -> Result<(Arc<Compiler>, ParsedModel)> {
        Compiler::open_with_records(source, options, None, should_stop)
    }

    /// As [`Compiler::open`]. `record_contents` replaces any file of tuning records.
    pub fn open_with_records(
        source: Source,
        options: &Options,
        record_contents: Option<Vec<u8>>,
        should_stop: Option<&dyn Fn() -> bool>,
    ) -> Result<(Arc<Compiler>, ParsedModel)> {
        let records_path =
            options.records.clone().or_else(|| tune::get_default_records_path(&source).filter(|path| path.is_file()));
        let (source, target, options) = (OpenSource::new(source)?, options.resolve_target()?, options.clone());
        background::run_on_compiler_pool(should_stop, move |_| {
            let parsed = source.parse_model()?;
            let (signature, content_hash) = (parsed.model.signature().clone(), parsed.compute_content_hash());
            let external_data_paths = parsed.list_external_paths();
            let (file_bytes, needs_shapes) = (parsed.collect_files().iter().map(|file| file.len()).sum(), false.into());
            let records = match record_contents {
                Some(contents) => Records::from_contents(contents, Path::new("<records>"), &target),
                None => Records::from_file(records_path.as_deref(), &target)?,
            };
            let (tuning_config, warnings) = (Arc::new(records.to_config()), records.warnings);
            let compiler = Compiler {
                source,
                options,
                target,
                signature,
                external_data_paths,
                records_path,
                records: records.contents,
                file_bytes,
                needs_shapes,
                warnings,
                verifier: LaunchVerifier::default(),
                tuning_config,
                content_hash,
            };
            Ok((Arc::new(compiler), parsed))
        })
    }

    /// Whether to specialize the first variant on its call's shapes. For a small model, dynamic dimensions are costly
    /// and compilation is cheap, and one whose structure depends on its sizes is seldom called with other sizes.
    pub fn should_specialize_first_call(&self) -> bool {
        let has_ranks = self.signature.inputs.iter().all(|input| input.shape.is_some());
        has_ranks && self.file_bytes <= SMALL_MODEL_BYTES && self.needs_shapes.load(Ordering::Relaxed)
    }

    /// The default rules, overridden by the tuning records.
    pub fn get_strategy(&self) -> Strategy {
        Strategy::Optimized(Arc::clone(&self.tuning_config))
    }

    pub fn get_device(&self) -> Device {
        self.options.select_device(&self.target)
    }

    pub fn list_input_files(&self) -> InputFiles {
        let mut files = InputFiles::default();
        if let OpenSource::File { path, .. } = &self.source {
            files.add_model(path, &self.external_data_paths);
        }
        files.add_records(self.records_path.as_deref());
        files
    }

    /// Makes one of this compiler's programs ready to run.
    pub fn load_program(&self, program: Program) -> Result<Model> {
        let device = self.options.select_device(&program.target);
        Model::on_device(program, device)?.with_threads(self.target.threads)
    }

    /// Its key covers all that an entry depends on.
    fn open_cache(&self) -> Option<Cache> {
        let Options { shapes, device: _, precision: _, threads: _, target: _, cache, records: _ } = &self.options;
        let (targets, build) = ((&self.target, weights::get_host_target()), (VERSION, env!("TILERY_SOURCES_HASH")));
        let parts = (self.content_hash, shapes, targets, build, self.tuning_config.get_cache_key());
        let key = blake3::hash(format!("{parts:?}").as_bytes());
        Cache::open(cache.as_ref()?, key)
    }

    /// The cached variant at `cache_index`, or else a new one for `request`, and whether it is new.
    pub fn load_or_compile_variant(
        self: &Arc<Self>,
        parsed: Option<ParsedModel>,
        cache_index: usize,
        request: VariantRequest,
        should_stop: Option<&dyn Fn() -> bool>,
    ) -> Result<(Program, bool)> {
        let compiler = Arc::clone(self);
        background::run_on_compiler_pool(should_stop, move |cancellation| {
            let parsed = parsed.map_or_else(|| compiler.reparse_model(), Ok)?;
            if let Some(unpacked) =
                compiler.open_cache().and_then(|cache| cache.load_entry(cache_index, parsed.collect_files()))
            {
                let ParsedModel { model, mappings, .. } = parsed;
                drop(model);
                return Ok((unpacked.pack_weights(&|bytes| mappings.evict_pages(bytes), cancellation)?, false));
            }
            let request = VariantRequest { cache_index: Some(cache_index), ..request };
            Ok((compiler.build_variant(parsed, &request, compiler.get_strategy(), |_| (), cancellation)?.program, true))
        })
    }

    pub fn reparse_model(&self) -> Result<ParsedModel> {
        let parsed = self.source.parse_model()?;
        if parsed.compute_content_hash() != self.content_hash {
            let error = Error::new_failed("the model has been overwritten since it was compiled, and is needed again");
            return Err(self.source.add_path_context(error).with_help("compile it again"));
        }
        Ok(parsed)
    }

    /// Fails with [`ErrorKind::NeedsCompiler`] if the model can be compiled only once a call is known.
    pub fn compile_variant(
        self: &Arc<Self>,
        parsed: Option<ParsedModel>,
        request: VariantRequest,
        should_stop: Option<&dyn Fn() -> bool>,
    ) -> Result<Compilation> {
        self.compile_transformed_variant(parsed, request, self.get_strategy(), |_| (), should_stop)
    }

    /// As [`Compiler::compile_variant`], where `transform_graph` may change the graph's outputs.
    pub fn compile_transformed_variant(
        self: &Arc<Self>,
        parsed: Option<ParsedModel>,
        request: VariantRequest,
        strategy: Strategy,
        transform_graph: impl FnOnce(&mut Graph) + Send + 'static,
        should_stop: Option<&dyn Fn() -> bool>,
    ) -> Result<Compilation> {
        let compiler = Arc::clone(self);
        background::run_on_compiler_pool(should_stop, move |cancellation| {
            compiler.build_variant(
                parsed.map_or_else(|| compiler.reparse_model(), Ok)?,
                &request,
                strategy,
                transform_graph,
                cancellation,
            )
        })
    }

    fn build_variant(
        &self,
        parsed: ParsedModel,
        request: &VariantRequest,
        strategy: Strategy,
        transform_graph: impl FnOnce(&mut Graph),
        cancellation: &Cancellation,
    ) -> Result<Compilation> {
        let (mut phases, files) = (Phases::start_timer(), parsed.collect_files());
        let mut graph = self.import_graph(parsed.model, request)?;
        transform_graph(&mut graph);
        phases.end_phase("import");
        let signature = self.signature.clone();
        let target = match strategy {
            // Naive loops would run on one GPU thread, and a CPU is a more independent reference.
            Strategy::Unoptimized if self.target.as_gpu().is_some() => weights::get_host_target(),
            _ => self.target.clone(),
        };
        let (unpacked, mut record) =
            pipeline::compile_graph(graph, signature, &target, strategy, cancellation, phases)?;
        self.verifier.add_kernels(&record.kernels.distinct);
        if let Some(cache_index) = request.cache_index {
            self.open_cache().inspect(|cache| cache.store_entry(cache_index, &unpacked, &files));
        }
        let program = unpacked.pack_weights(&|bytes| parsed.mappings.evict_pages(bytes), cancellation)?;
        record.phases.end_phase("pack weights");
        Ok(Compilation { program, record })
    }

    fn import_graph(&self, model: tilery_onnx::Model, request: &VariantRequest) -> Result<Graph> {
        let call =
            request.call.as_ref().map(|call| call.iter().map(|(name, x)| (name.clone(), to_argument(x))).collect());
        let mut shapes = self.options.shapes.clone();
        for (name, value) in request.call.iter().flatten().filter(|_| request.has_static_shapes) {
            if let Value::Tensor(tensor) = value {
                shapes.entry(name.clone()).or_insert_with(|| tensor.shape().to_vec());
            }
        }
        let targets_cpu = self.target.as_gpu().is_none();
        let specialization =
            Specialization { shapes, call, disable_speculation: request.disable_speculation, targets_cpu };
        let imported = model.import(&specialization);
        if let Err(tilery_onnx::Error { kind: tilery_onnx::ErrorKind::NeedsCall { contents_of }, .. }) = &imported {
            self.needs_shapes.store(contents_of.is_empty(), Ordering::Relaxed);
        }
        imported.map_err(|error| match source::convert_onnx_error(error) {
            error if request.call.is_some() && error.kind == ErrorKind::InvalidModel => {
                Error { kind: ErrorKind::InvalidArgument, ..error }
            }
            error => error,
        })
    }
}

fn to_argument<'a>(value: &'a Value) -> Argument<'a> {
    let tensor = |x: &'a Tensor| Argument::Tensor { dtype: x.dtype(), shape: x.shape().to_vec(), data: x.bytes() };
    match value {
        Value::Tensor(x) => tensor(x),
        Value::Sequence(items) => Argument::Sequence(items.iter().map(tensor).collect()),
        Value::Absent => Argument::Absent,
    }
}
