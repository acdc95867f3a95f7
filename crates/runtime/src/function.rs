//! Calling one kernel.

use std::ffi::c_void;
use std::sync::Mutex;

use tilery_base::Target;
use tilery_base::abi::{CallLayout, Context, KernelFn, ResolvedImport, TaskFn};

use crate::arena::Arena;
use crate::cpu::run_in_ieee_mode;
use crate::cuda::{self, DeviceMemory, Session, Stream};
use crate::loader::LoadedCode;
use crate::pool::{Scratch, ThreadTeam};
use crate::program::Kernel;
use crate::{Device, Error, Result, check_target, check_thread_count};

/// The entry point and arguments of one CPU kernel call.
pub(crate) struct KernelCall<'a> {
    pub entry: KernelFn,
    pub imports: &'a [ResolvedImport],
    pub kernel: &'a Kernel,
    pub buffers: &'a [*mut u8],
    pub sizes: &'a [i64],
    pub workspace: *mut u8,
    pub scratch: Scratch,
}

/// A kernel accesses only the first field, and passes the same pointer back to `parallel_for`.
#[repr(C)]
struct RuntimeContext {
    context: Context,
    team: *mut ThreadTeam,
    scratch: Scratch,
}

unsafe extern "C" fn parallel_for(context: *const Context, task: TaskFn, captures: *const c_void, count: i64) {
    // SAFETY: a kernel passes the context that it received from `KernelCall::invoke_kernel`, on the same thread, with a task
    // that may run in parallel.
    unsafe {
        let runtime_context = &*context.cast::<RuntimeContext>();
        (*runtime_context.team).parallel_for(task, captures, count, runtime_context.scratch);
    }
}

impl KernelCall<'_> {
    /// # Safety
    /// The buffers, workspace and scratch are as large as the kernel requires for these sizes and this `team`, and
    /// nothing else accesses those that it writes.
    pub unsafe fn invoke_kernel(self, team: &mut ThreadTeam) -> Result<()> {
        let context =
            Context { parallel_for, workspace: self.workspace, status: 0.into(), imports: self.imports.as_ptr() };
        let runtime_context = RuntimeContext { context, team, scratch: self.scratch };
        // SAFETY: guaranteed by the caller.
        let call =
            || unsafe { (self.entry)((&raw const runtime_context).cast(), self.buffers.as_ptr(), self.sizes.as_ptr()) };
        run_in_ieee_mode(call);
        match runtime_context.context.status.into_inner().checked_sub(1) {
            None => Ok(()),
            Some(check_index) => Err(self.kernel.make_check_error(check_index as usize)),
        }
    }
}

/// A standalone kernel, called outside any program.
pub struct Function {
    kernel: Kernel,
    get_layout: Box<LayoutFn>,
    backend: Backend,
}

/// Maps the values of a kernel's size symbols to the memory that it accesses, if they are valid.
type LayoutFn = dyn Fn(&[i64]) -> Option<CallLayout> + Send + Sync;

enum Backend {
    Cpu(Mutex<Arena>, LoadedCode),
    Gpu(Mutex<cuda::SessionCache>, cuda::Kernel, &'static cuda::Context),
}

pub enum Buffer<'a> {
    Read(&'a [u8]),
    Write(&'a mut [u8]),
    /// If it is written, it overlaps no other.
    Device {
        memory: DeviceMemory,
        is_written: bool,
    },
}

impl Buffer<'_> {
    pub fn device(&self) -> Device {
        if let Buffer::Device { memory, .. } = self { memory.device() } else { Device::Cpu }
    }

    pub fn byte_len(&self) -> usize {
        match self {
            Buffer::Read(bytes) => bytes.len(),
            Buffer::Write(bytes) => bytes.len(),
            Buffer::Device { memory, .. } => memory.len(),
        }
    }

    pub fn is_writable(&self) -> bool {
        matches!(self, Buffer::Write(_) | Buffer::Device { is_written: true, .. })
    }
}

impl Function {
    /// `get_layout` comes from the compiler with the kernel, and is trusted as its native code is.
    pub fn load(
        kernel: Kernel,
        get_layout: impl Fn(&[i64]) -> Option<CallLayout> + Send + Sync + 'static,
        target: &Target,
    ) -> Result<Function> {
        Function::on_device(kernel, get_layout, target, Device::from_target(target))
    }

    pub fn on_device(
        kernel: Kernel,
        get_layout: impl Fn(&[i64]) -> Option<CallLayout> + Send + Sync + 'static,
        target: &Target,
        device: Device,
    ) -> Result<Function> {
        let backend = match (device, target.as_gpu()) {
            (Device::Cpu, None) => {
                check_target(target)?;
                Backend::Cpu(Mutex::default(), LoadedCode::load([&kernel.object[..]])?)
            }
            (Device::Cuda(ordinal), Some(gpu)) => {
                let context = cuda::Context::get_for_target(ordinal, gpu)?;
                Backend::Gpu(Mutex::default(), cuda::Kernel::load(context, &kernel.object)?, context)
            }
            _ => return Err(device.make_target_mismatch_error(target)),
        };
        Ok(Function { kernel, get_layout: Box::new(get_layout), backend })
    }

    pub fn device(&self) -> Device {
        match &self.backend {
            Backend::Cpu(..) => Device::Cpu,
            Backend::Gpu(_, _, context) => context.device(),
        }
    }

    /// Refuses buffers that the kernel would access out of bounds, or write although they are read-only.
    fn check_arguments(&self, buffers: &[Buffer], sizes: &[i64]) -> Result<CallLayout> {
        let layout = (self.get_layout)(sizes).ok_or_else(|| {
            Error::new_invalid_argument(format!(
                "the sizes {sizes:?} have the wrong count, are out of range or overflow 64 bits"
            ))
        })?;
        if buffers.len() != layout.parameters.len() {
            let (expected, actual) = (layout.parameters.len(), buffers.len());
            return Err(Error::new_invalid_argument(format!("the kernel takes {expected} buffers, but got {actual}")));
        }
        for (index, (buffer, parameter)) in buffers.iter().zip(&layout.parameters).enumerate() {
            self.device().check_accessible(buffer.device())?;
            let (expected, actual) = (parameter.byte_count, buffer.byte_len());
            if actual < expected {
                return Err(Error::new_invalid_argument(format!(
                    "buffer {index} has {actual} bytes, but needs {expected}"
                )));
            }
            if parameter.is_written && !buffer.is_writable() {
                return Err(Error::new_invalid_argument(format!(
                    "the kernel writes buffer {index}, but it is read-only"
                )));
            }
        }
        Ok(layout)
    }

    /// `sizes` has the values of the kernel's size symbols.
    pub fn call(&self, buffers: &mut [Buffer], sizes: &[i64], threads: usize) -> Result<()> {
        let layout = self.check_arguments(buffers, sizes)?;
        let (arena, code) = match &self.backend {
            Backend::Cpu(arena, code) => (arena, code),
            Backend::Gpu(cached, kernel, context) => {
                let has_device_arguments = buffers.iter().any(|buffer| buffer.device() != Device::Cpu);
                let create_stream = if has_device_arguments { Stream::new_after_default_stream } else { Stream::new };
                let (stream, mut cached, mut fallback) =
                    (create_stream(context)?, cached.try_lock(), cuda::SessionCache::default());
                let cached = cached.as_deref_mut().unwrap_or(&mut fallback);
                let session = Session::new(stream, cached, self.kernel.check_messages.len().min(1))?;
                let failed_check = call_on_gpu(session, kernel, buffers, &layout);
                cached.end_run();
                return failed_check?.map_or(Ok(()), |failed_check| Err(self.kernel.make_check_error(failed_check)));
            }
        };
        let get_address = |buffer: &mut Buffer| match buffer {
            Buffer::Read(bytes) => bytes.as_ptr().cast_mut(),
            Buffer::Write(bytes) => bytes.as_mut_ptr(),
            Buffer::Device { .. } => unreachable!("device buffers were rejected above"),
        };
        let buffers: Vec<*mut u8> = buffers.iter_mut().map(get_address).collect();
        let (mut cached, mut fallback) = (arena.try_lock(), Arena::default());
        let arena = cached.as_deref_mut().unwrap_or(&mut fallback);
        let (workspace, scratch) =
            arena.reserve(layout.workspace_bytes, layout.scratch_bytes, check_thread_count(threads)?)?;
        let call = KernelCall {
            entry: code.get_entry_point(0),
            imports: code.get_imports(0),
            kernel: &self.kernel,
            buffers: &buffers,
            sizes: &layout.sizes,
            workspace,
            scratch,
        };
        // SAFETY: the buffers fit the layout, and the borrows keep others from what is written.
        let result = unsafe { call.invoke_kernel(&mut ThreadTeam::new(threads)) };
        arena.end_run();
        result
    }
}

/// Copies host and misaligned buffers to the device and back. Returns the index of the failed check, if any.
fn call_on_gpu(
    mut session: Session,
    kernel: &cuda::Kernel,
    buffers: &mut [Buffer],
    CallLayout { sizes, workspace_bytes, .. }: &CallLayout,
) -> Result<Option<usize>> {
    let resident = |buffer: &Buffer| match buffer {
        Buffer::Read(bytes) => session.stream.upload(bytes),
        // A kernel may read an output, or write only a part of it.
        Buffer::Write(bytes) => session.stream.upload(bytes),
        Buffer::Device { memory, .. } if memory.is_aligned() => Ok(memory.clone()),
        Buffer::Device { memory, .. } => session.stream.clone_memory(memory),
    };
    let resident = buffers.iter().map(resident).collect::<Result<Vec<_>>>()?;
    let addresses: Vec<u64> = resident.iter().map(DeviceMemory::address).collect();
    let (workspace, status) = (session.reserve_arena(*workspace_bytes)?, session.get_status_address(0));
    session.begin_batch(0);
    // SAFETY: the buffers fit the layout, and the session ends before the borrows do.
    unsafe {
        session.enqueue_kernel(
            kernel,
            &cuda::KernelArguments { buffers: &addresses, sizes, workspace, status },
            &|| false,
        )
    }?;
    session.end_batch()?;
    let mut downloads = Vec::new();
    for (buffer, resident) in buffers.iter_mut().zip(&resident) {
        match buffer {
            Buffer::Write(bytes) => downloads.push((&mut **bytes, resident)),
            Buffer::Device { memory, is_written: true } => session.stream.copy_device_to_device(memory, resident)?,
            Buffer::Read(_) | Buffer::Device { .. } => {}
        }
    }
    session.stream.copy_device_to_host(downloads)?;
    Ok(session.find_failed_check()?.map(|(_, check_index)| check_index))
}
