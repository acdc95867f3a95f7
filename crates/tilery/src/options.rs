use std::collections::BTreeMap;
use std::path::PathBuf;

use tilery_base::Isa;
use tilery_base::gpu::{Gpu, Precision};
use tilery_runtime::{Device, Error, ErrorKind, Result, Target, check_thread_count, count_available_threads, cuda};

use crate::cache;

/// How to compile a model.
#[derive(Clone, Debug)]
pub struct Options {
    /// Static shapes for these inputs. Other inputs keep the dynamic dimensions that the model declares.
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// By default, as many as the process's affinity and cgroup allow.
    pub threads: Option<usize>,
    /// By default, the device. A model compiled for a processor that this one is not compatible with can only be saved.
    pub target: Option<Target>,
    /// A GPU target with the default device compiles with no driver, and runs on the first GPU.
    pub device: Device,
    /// Only a GPU takes another than the default.
    pub precision: Precision,
    /// The directory of the compile cache. By default `TILERY_CACHE`, or `tilery` in the user's cache directory.
    pub cache: Option<PathBuf>,
    /// The file of tuning records. For `model.onnx` it is by default `model.tuning.jsonl`, if there is one.
    pub records: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            shapes: BTreeMap::new(),
            threads: None,
            target: None,
            device: Device::default(),
            precision: Precision::default(),
            cache: cache::get_default_directory(),
            records: None,
        }
    }
}

impl Options {
    pub(crate) fn resolve_target(&self) -> Result<Target> {
        let threads = self.threads.map_or_else(|| Ok(count_available_threads()), check_thread_count)?;
        let target = match (self.device, self.target.clone()) {
            (Device::Cpu, target) => target.unwrap_or_else(Target::detect_native),
            (Device::Cuda(number), target) => {
                let own = Target::from_isa(Isa::Cuda(cuda::query_gpu_target(number)?));
                match target.filter(|target| *target != Target::detect_native()) {
                    Some(target) if target.as_gpu().is_none() => {
                        let error = Error::new_invalid_argument(format!(
                            "the target is a CPU, but the device is {}",
                            self.device
                        ));
                        return Err(error.with_help("leave the target out, or use sm_80 or sm_90"));
                    }
                    target => target.unwrap_or(own),
                }
            }
        };
        let isa = match (target.isa, self.precision) {
            (isa, Precision::Fp32) => isa,
            (Isa::Cuda(gpu), precision) => Isa::Cuda(Gpu { precision, ..gpu }),
            (_, precision) => {
                let name = format!("{precision:?}").to_lowercase();
                let error = Error::new(ErrorKind::Unsupported, format!("precision {name:?} is not supported on a CPU"));
                return Err(error.with_help("use \"fp32\", or the device \"cuda\""));
            }
        };
        Ok(Target { isa, threads, ..target })
    }

    /// Where code for `target` runs.
    pub(crate) fn select_device(&self, target: &Target) -> Device {
        if self.device == Device::Cpu || target.as_gpu().is_none() { Device::from_target(target) } else { self.device }
    }
}

/// Fails, with the reason, unless models can be compiled for `device`.
pub fn check_device(device: Device) -> Result<()> {
    Options { device, ..Options::default() }.resolve_target().map(drop)
}
