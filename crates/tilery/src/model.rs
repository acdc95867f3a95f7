//! A model that compiles itself again when a call needs it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use arc_swap::ArcSwap;
use tilery_runtime::os::ForkSafeLock;
use tilery_runtime::program::{Action, Requirement};
use tilery_runtime::signature::Signature;
use tilery_runtime::{Device, Error, ErrorKind, Model as Variant, Program, Result, RunOptions, Value, check_target};

use crate::compiler::{Compiler, VariantRequest};
use crate::source::OpenSource;
use crate::{Options, Source, check_device};

/// Beyond this many, a new variant replaces the oldest specialized one.
const MAX_VARIANTS: usize = 32;

/// Compiles an ONNX model, or finds it in the cache.
pub fn compile(source: impl Into<Source>, options: &Options) -> Result<Model> {
    Model::compile(source.into(), options, None)
}

/// Loads a saved program. It holds native code: load only what you would run as an executable.
pub fn load(path: impl AsRef<Path>) -> Result<Model> {
    Model::from_program(Program::load(path)?, None)
}

/// A compiled model. Any number of threads may run it at once.
pub struct Model {
    signature: Signature,
    threads: usize,
    device: Device,
    /// The program that was compiled without a call, if that was possible.
    general: Option<Program>,
    /// Oldest first.
    variants: ArcSwap<Vec<Arc<Variant>>>,
    /// A loaded program has none.
    compiler_state: Option<CompilerState>,
    compilations: AtomicUsize,
}

struct CompilerState {
    compiler: Arc<Compiler>,
    /// Held while a variant is added, so that calls that need the same one compile it once. It guards the next two.
    lock: ForkSafeLock,
    /// How many specialized variants have been loaded or made. The cache numbers them from one.
    specialized_count: AtomicUsize,
    is_speculation_disabled: AtomicBool,
}

impl Model {
    /// As [`compile`], but cancels once `should_stop`, which is polled on the calling thread, returns true.
    pub fn compile(source: Source, options: &Options, should_stop: Option<&dyn Fn() -> bool>) -> Result<Model> {
        Model::compile_with_records(source, options, None, should_stop)
    }

    /// As [`Model::compile`]. `records`, as from [`Model::get_records`], replaces any file of tuning records.
    pub fn compile_with_records(
        source: Source,
        options: &Options,
        records: Option<Vec<u8>>,
        should_stop: Option<&dyn Fn() -> bool>,
    ) -> Result<Model> {
        let (compiler, parsed) = Compiler::open_with_records(source, options, records, should_stop)?;
        let (general, is_new) =
            match compiler.load_or_compile_variant(Some(parsed), 0, VariantRequest::default(), should_stop) {
                Ok((program, is_new)) => (Some(program), is_new),
                Err(error) if error.kind == ErrorKind::NeedsCompiler => (None, false),
                Err(error) => return Err(error),
            };
        // A model for another machine can still be saved. The reason comes up if it is run.
        let targets_this_machine = options.device != Device::Cpu || check_target(&compiler.target).is_ok();
        let runnable = general.clone().filter(|_| targets_this_machine);
        let variants =
            runnable.into_iter().map(|x| compiler.load_program(x).map(Arc::new)).collect::<Result<Vec<_>>>()?;
        Ok(Model {
            signature: compiler.signature.clone(),
            threads: compiler.target.threads,
            device: compiler.get_device(),
            general,
            variants: ArcSwap::from_pointee(variants),
            compiler_state: Some(CompilerState {
                compiler,
                lock: ForkSafeLock::default(),
                specialized_count: 0.into(),
                is_speculation_disabled: false.into(),
            }),
            compilations: usize::from(is_new).into(),
        })
    }

    /// By default it uses the threads that the program was compiled for, as far as this process has them.
    pub fn from_program(program: Program, threads: Option<usize>) -> Result<Model> {
        let device = Device::from_target(&program.target);
        Model::on_device(program, device, threads)
    }

    /// As [`Model::from_program`], on a device of the kind that the program was compiled for.
    pub fn on_device(program: Program, device: Device, threads: Option<usize>) -> Result<Model> {
        let variant = Variant::on_device(program.clone(), device)?;
        let threads = threads.unwrap_or(variant.threads());
        Ok(Model {
            signature: program.signature.clone(),
            threads,
            device,
            general: Some(program),
            variants: ArcSwap::from_pointee(vec![Arc::new(variant.with_threads(threads)?)]),
            compiler_state: None,
            compilations: 0.into(),
        })
    }

    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// What was wrong with the tuning records that were skipped.
    pub fn warnings(&self) -> &[String] {
        self.compiler_state.as_ref().map_or(&[], |compiler_state| &compiler_state.compiler.warnings)
    }

    /// How many times the compiler has run for this model. Programs found in the cache do not count.
    pub fn compilations(&self) -> usize {
        self.compilations.load(Ordering::Relaxed)
    }

    /// The outputs, in the order of the signature. They share memory with nothing.
    pub fn run(&self, inputs: &[(&str, Value)]) -> Result<Vec<Value<'static>>> {
        self.run_with(inputs, &mut RunOptions::default())
    }

    /// As [`Model::run`]. An output that was given a destination borrows it.
    pub fn run_with<'a>(&self, inputs: &[(&str, Value)], options: &mut RunOptions<'a, '_>) -> Result<Vec<Value<'a>>> {
        // No other variant would answer differently.
        self.device.check_inputs(inputs)?;
        self.device.check_outputs(options)?;
        loop {
            let variants = self.variants.load();
            let mut speculation_failed = false;
            for variant in variants.iter().rev() {
                let result = match &self.compiler_state {
                    Some(compiler_state) => compiler_state.compiler.verifier.run_variant(variant, inputs, options),
                    None => variant.run_with(inputs, options),
                };
                match result {
                    Err(error) if self.compiler_state.is_some() && is_call_rejection(&error) => {
                        speculation_failed |= error.kind == ErrorKind::WrongGuess;
                    }
                    result => return result,
                }
            }
            let compiler_state = self.compiler_state.as_ref().expect("a loaded program's one variant has answered");
            let guard = compiler_state.lock.lock();
            compiler_state.is_speculation_disabled.fetch_or(speculation_failed, Ordering::Relaxed);
            if Arc::ptr_eq(&variants, &self.variants.load())
                && let Some(made_for_call) = self.add_variant(compiler_state, inputs, options.should_stop)?
            {
                let may_speculate = !compiler_state.is_speculation_disabled.load(Ordering::Relaxed);
                drop(guard);
                match compiler_state.compiler.verifier.run_variant(&made_for_call, inputs, options) {
                    Err(error) if may_speculate && error.kind == ErrorKind::WrongGuess => {}
                    result => return result,
                }
            }
        }
    }

    /// Adds the cache's next variant, or else makes one for this call and returns it.
    fn add_variant(
        &self,
        CompilerState { compiler, specialized_count, is_speculation_disabled, .. }: &CompilerState,
        inputs: &[(&str, Value)],
        should_stop: Option<&dyn Fn() -> bool>,
    ) -> Result<Option<Arc<Variant>>> {
        if let Some(general) = self.general.as_ref().filter(|_| self.variants.load().is_empty()) {
            self.variants.store(Arc::new(vec![Arc::new(compiler.load_program(general.clone())?)]));
            return Ok(None);
        }
        match self.device {
            Device::Cpu => check_target(&compiler.target)?,
            gpu => check_device(gpu)?,
        }
        let number = specialized_count.load(Ordering::Relaxed) + 1;
        let request = VariantRequest::from_call(inputs, is_speculation_disabled.load(Ordering::Relaxed))?;
        let (program, is_new) = match number < MAX_VARIANTS {
            true => {
                let has_static_shapes = number == 1 && compiler.should_specialize_first_call();
                let make = |has_static_shapes| {
                    compiler.load_or_compile_variant(
                        None,
                        number,
                        VariantRequest { has_static_shapes, ..request.clone() },
                        should_stop,
                    )
                };
                // For an invalid call, the general variant gives the better error message.
                make(has_static_shapes).or_else(|error| {
                    if has_static_shapes && is_call_rejection(&error) { make(false) } else { Err(error) }
                })?
            }
            false => (compiler.compile_variant(None, request, should_stop)?.program, true),
        };
        self.compilations.fetch_add(is_new.into(), Ordering::Relaxed);
        specialized_count.store(number, Ordering::Relaxed);
        let variant = Arc::new(compiler.load_program(program)?);
        let mut variants = Vec::clone(&self.variants.load());
        if variants.len() == MAX_VARIANTS {
            variants.remove(self.general.is_some().into());
        }
        variants.push(Arc::clone(&variant));
        self.variants.store(Arc::new(variants));
        Ok(is_new.then_some(variant))
    }

    /// The program that serves without the compiler.
    pub fn program(&self) -> Result<Program> {
        match (&self.general, &self.compiler_state) {
            (Some(program), Some(compiler_state)) if has_speculation(program) => Ok(compiler_state
                .compiler
                .compile_variant(None, VariantRequest { disable_speculation: true, ..VariantRequest::default() }, None)?
                .program),
            (Some(program), _) => Ok(program.clone()),
            (None, compiler_state) => {
                let attempt = compiler_state.as_ref().map(|compiler_state| {
                    compiler_state.compiler.compile_variant(None, VariantRequest::default(), None)
                });
                let reason =
                    attempt.and_then(Result::err).map_or(String::new(), |error| format!(": {}", error.message));
                let error =
                    Error::new(ErrorKind::NeedsCompiler, format!("the model needs the compiler at run time{reason}"));
                Err(error.with_help("give the inputs' shapes when compiling, and make axes and the like constants"))
            }
        }
    }

    /// Writes a file that [`load`], or the runtime alone, can run. It refuses to overwrite the ONNX model's own files.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        if let Some(compiler_state) = &self.compiler_state {
            compiler_state.compiler.list_input_files().check_output(path.as_ref())?;
        }
        self.program()?.save(path)
    }

    /// The contents of the file of tuning records that the model was compiled with. Empty if there was none.
    pub fn get_records(&self) -> &[u8] {
        self.compiler_state.as_ref().map_or(&[], |compiler_state| &compiler_state.compiler.records)
    }

    /// What another process needs to compile the same model: its bytes, or its path if it has external data.
    /// `None` for a loaded program.
    pub fn source(&self) -> Result<Option<Source>> {
        let Some(CompilerState { compiler, .. }) = &self.compiler_state else { return Ok(None) };
        Ok(Some(match &compiler.source {
            OpenSource::File { path, .. } if !compiler.external_data_paths.is_empty() => Source::Path(path.clone()),
            _ => {
                let compiler = Arc::clone(compiler);
                Source::Bytes(crate::background::run_on_compiler_pool(None, move |_| compiler.reparse_model())?.bytes)
            }
        }))
    }
}

/// Whether another variant might accept the call, or give a better error message.
pub(crate) fn is_call_rejection(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::InvalidArgument | ErrorKind::NeedsCompiler | ErrorKind::WrongGuess)
}

fn has_speculation(program: &Program) -> bool {
    let mut steps = program.blocks.iter().flat_map(|block| &block.steps);
    steps.any(|step| matches!(step.action, Action::Require { kind: Requirement::Speculated, .. }))
}
