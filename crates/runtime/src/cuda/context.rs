//! A GPU's attributes, and its primary context, which PyTorch and every other user of the CUDA runtime share.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{CUcontext, CUdevice};
use tilery_base::gpu::{Gpu, Precision};

use super::driver::{call_driver, check_not_forked, initialize_driver, make_no_device_error};
use super::memory::MemoryPool;
use super::stream::StreamResources;
use crate::{Device, Error, ErrorKind, Result};

/// Returns the target description of GPU `ordinal`. Initializes the driver, but allocates no device memory.
pub fn query_gpu_target(ordinal: u32) -> Result<Gpu> {
    let DeviceProperties { gpu, .. } = DeviceProperties::query_device(ordinal)?;
    let family = if gpu.capability >= Gpu::SM_90.capability { Gpu::SM_90 } else { Gpu::SM_80 };
    Ok(Gpu { capability: family.capability, ..gpu })
}

pub struct DeviceProperties {
    device: CUdevice,
    pub gpu: Gpu,
    pub clock_rate_khz: usize,
    pub total_bytes: usize,
}

impl DeviceProperties {
    fn query_device(ordinal: u32) -> Result<DeviceProperties> {
        initialize_driver()?;
        let (mut device_count, mut device, mut total_bytes) = (0, 0, 0);
        // SAFETY: the call only writes the count.
        unsafe { call_driver!(cuDeviceGetCount(&mut device_count))? };
        if device_count == 0 {
            return Err(make_no_device_error());
        }
        if ordinal >= device_count as u32 {
            let message = format!("there is no device cuda:{ordinal}: the last is cuda:{}", device_count - 1);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // SAFETY: the ordinal is in range.
        unsafe {
            call_driver!(cuDeviceGet(&mut device, ordinal as c_int))?;
            call_driver!(cuDeviceTotalMem_v2(&mut total_bytes, device))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the device is valid.
            unsafe { call_driver!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as usize)
        };
        let gpu = Gpu {
            capability: (10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            precision: Precision::default(),
        };
        if gpu.capability < Gpu::SM_80.capability {
            let message = format!("cuda:{ordinal} is too old: it is sm_{}, and Tilery needs sm_80", gpu.capability);
            return Err(Error::new(ErrorKind::Unsupported, message).with_help("use the device \"cpu\""));
        }
        Ok(DeviceProperties { device, gpu, clock_rate_khz: attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?, total_bytes })
    }
}

/// A GPU's primary context. It is never released.
pub struct Context {
    pub ordinal: u32,
    pub properties: DeviceProperties,
    handle: CUcontext,
    pub(super) memory_pool: Mutex<MemoryPool>,
    pub(super) idle_streams: Mutex<Vec<StreamResources>>,
}

// SAFETY: the driver accepts its handles from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn get_or_create(ordinal: u32) -> Result<&'static Context> {
        static CONTEXTS: Mutex<Vec<&Context>> = Mutex::new(Vec::new());
        initialize_driver()?;
        let mut contexts = lock_ignoring_poison(&CONTEXTS);
        if let Some(context) = contexts.iter().find(|context| context.ordinal == ordinal) {
            return Ok(context);
        }
        let (properties, mut handle) = (DeviceProperties::query_device(ordinal)?, ptr::null_mut());
        // SAFETY: the device is valid.
        unsafe { call_driver!(cuDevicePrimaryCtxRetain(&mut handle, properties.device))? };
        let (pool, idle_channels) = Default::default();
        let context = Box::leak(Box::new(Context {
            ordinal,
            properties,
            handle,
            memory_pool: pool,
            idle_streams: idle_channels,
        }));
        contexts.push(context);
        Ok(context)
    }

    /// Returns the context of GPU `ordinal`, or an error if it cannot run code for `target`.
    pub fn get_for_target(ordinal: u32, target: &Gpu) -> Result<&'static Context> {
        let context = Context::get_or_create(ordinal)?;
        let (required, actual) = (target.capability, context.properties.gpu.capability);
        if actual < required {
            let message = format!("the program needs sm_{required}, but cuda:{ordinal} is sm_{actual}");
            return Err(Error::new(ErrorKind::Unsupported, message).with_help("compile the model for this device"));
        }
        Ok(context)
    }

    pub fn device(&self) -> Device {
        Device::Cuda(self.ordinal)
    }

    pub fn make_current(&'static self) -> Result<ContextGuard> {
        check_not_forked()?;
        // SAFETY: the context is never released.
        unsafe { call_driver!(cuCtxPushCurrent_v2(self.handle))? };
        Ok(ContextGuard { context: self, _not_send: PhantomData })
    }
}

/// A guard that keeps a context current on this thread, and restores the previous one when dropped.
pub struct ContextGuard {
    pub context: &'static Context,
    _not_send: PhantomData<*const ()>,
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context.
        _ = unsafe { call_driver!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
    }
}

pub fn lock_ignoring_poison<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
