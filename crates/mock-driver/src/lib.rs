//! A mock of the CUDA driver API calls that Tilery and its tests make, backed by the PTX simulator.
//!
//! It gives only the guarantees that the API documents. Queued work runs only when a call synchronizes with it, and
//! only as far as that call requires. An API misuse is printed and counted, and the call fails.
//!
//! | variable | default |
//! |---|---|
//! | `MOCK_DRIVER_DEVICES` | 2 |
//! | `MOCK_DRIVER_VERSION` | 12080 |
//! | `MOCK_DRIVER_CAPABILITY` | 90 |
//! | `MOCK_DRIVER_SHARED_BYTES` | 232448 |
//! | `MOCK_DRIVER_MEMORY_BYTES` | 1 GiB |

mod queue;
mod state;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use queue::{Launch, StreamOperation};
use state::{
    CONTEXT_STACK, DriverError, DriverResult, Function, Graph, Handle, INVALID_VALUE, Object, check_rule,
    dispatch_call, read_setting,
};
use tilery_simulator::Module;

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
struct KernelNodeParams {
    function: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    parameters: *const *const u64,
    extra: *const c_void,
    kernel_and_context: [Handle; 2],
}

impl KernelNodeParams {
    /// Copies the parameters, as the driver does before a call returns.
    fn to_launch(&self, driver: &mut state::DriverState) -> DriverResult<Launch> {
        let function = driver.get_function(self.function)?;
        check_rule(self.grid[1..] == [1, 1] && self.block[1..] == [1, 1], "only one dimension is simulated")?;
        check_rule(
            self.extra.is_null() && self.kernel_and_context == [0, 0],
            "only functions with a parameter list are simulated",
        )?;
        check_rule(
            (1..1 << 31).contains(&self.grid[0]) && (1..=1024).contains(&self.block[0]),
            "the grid or block size is out of range",
        )?;
        check_rule(
            self.shared_bytes <= function.allowed_shared_bytes,
            "the shared memory size exceeds the function's limit",
        )?;
        // SAFETY: the API requires a pointer to each of the entry's parameters, which have 64 bits.
        let parameters = (0..function.parameter_count).map(|index| unsafe { **self.parameters.add(index) }).collect();
        let ([blocks, ..], [threads, ..]) = (self.grid, self.block);
        Ok(Launch { function: self.function, blocks, threads, shared_bytes: self.shared_bytes, parameters })
    }
}

/// # Safety
/// `start` is NUL-terminated.
unsafe fn read_c_string(start: *const c_char) -> String {
    // SAFETY: guaranteed by the caller.
    unsafe { CStr::from_ptr(start) }.to_string_lossy().into_owned()
}

macro_rules! define_driver_api {
    ($m:ident; $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(clippy::too_many_arguments)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            dispatch_call(stringify!($name), |$m| {
                $body;
                Ok(())
            })
        }
    )*};
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: &mut c_int) -> c_int {
    *version = read_setting("VERSION", 12_080) as c_int;
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(_: c_int, text: &mut *const c_char) -> c_int {
    *text = c"the mock driver has printed the cause".as_ptr();
    0
}

define_driver_api! { m;
    // Not in the real API: the number of calls to `name`, or the count of "misuses", "objects" or "bytes".
    fn mockDriverGetCount(count: &mut usize, name: *const c_char) {
        // SAFETY: the test passes a string.
        *count = m.get_counter(&unsafe { read_c_string(name) })
    }

    fn cuInit(flags: u32) {
        check_rule(flags == 0, "the flags must be zero")?;
        m.initialize()?
    }
    fn cuDeviceGetCount(count: &mut c_int) { *count = m.device_count as c_int }
    fn cuDeviceGet(device: &mut c_int, number: c_int) { *device = m.get_primary_context(number).map(|_| number)? }
    fn cuDeviceTotalMem_v2(bytes: &mut usize, device: c_int) { *bytes = m.get_primary_context(device).map(|_| m.total_bytes)? }
    fn cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int) {
        m.get_primary_context(device)?;
        *value = match attribute {
            13 => 1_000_000,
            16 => 132,
            75 => read_setting("CAPABILITY", 90) / 10,
            76 => read_setting("CAPABILITY", 90) % 10,
            97 => m.shared_bytes,
            _ => return check_rule(false, "the attribute is not simulated"),
        } as c_int
    }

    fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int) { *context = m.get_primary_context(device)? }
    fn cuCtxPushCurrent_v2(context: Handle) {
        check_rule((1..=m.device_count).contains(&context), "there is no such context")?;
        CONTEXT_STACK.with_borrow_mut(|stack| stack.push(context))
    }
    fn cuCtxPopCurrent_v2(context: &mut Handle) {
        *context = m.get_current_context()?;
        CONTEXT_STACK.with_borrow_mut(Vec::pop)
    }
    fn cuCtxGetCurrent(context: &mut Handle) { *context = m.get_current_context().unwrap_or(0) }
    fn cuCtxSynchronize() { m.synchronize_context()? }

    fn cuModuleLoadDataEx(module: &mut Handle, ptx: *const c_char, count: u32, options: *const c_int, values: *const usize) {
        m.get_current_context()?;
        // SAFETY: the API requires a string, and `count` options and values.
        let (ptx, option) = unsafe {
            (read_c_string(ptx), |key| (0..count as usize).find(|&index| *options.add(index) == key).map(|index| *values.add(index)))
        };
        let parsed = Module::parse(&ptx).map_err(|error| {
            if let (Some(log), Some(capacity)) = (option(5), option(6)) {
                let message = format!("{error:.*}\0", capacity / 4 - 1);
                // SAFETY: the log holds `capacity` bytes.
                unsafe { (log as *mut u8).copy_from(message.as_ptr(), message.len().min(capacity)) };
            }
            DriverError::from_code(218)
        })?;
        *module = m.insert_object(Object::Module(Arc::new(parsed), Vec::new()))?
    }
    fn cuModuleUnload(module: Handle) {
        let Object::Module(_, functions) = m.remove_object(module)? else { return check_rule(false, "the handle is not a module") };
        functions.into_iter().try_for_each(|(_, function)| m.remove_object(function).map(drop))?
    }
    fn cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char) {
        // SAFETY: the API requires a string.
        let entry = unsafe { read_c_string(name) };
        let (code, functions) = m.get_module(module)?;
        let (code, known) = (Arc::clone(code), functions.iter().find(|(other, _)| *other == entry).map(|x| x.1));
        let parameters = code.get_parameter_count(&entry).ok_or(DriverError::from_code(500))?;
        let new = Function { module: code, entry: entry.clone(), parameter_count: parameters, allowed_shared_bytes: 48 << 10 };
        *function = known.map_or_else(|| m.insert_object(Object::Function(new)), Ok)?;
        m.get_module(module)?.1.extend(known.is_none().then_some((entry, *function)))
    }
    fn cuFuncSetAttribute(function: Handle, attribute: c_int, bytes: c_int) {
        check_rule(attribute == 8 && bytes as usize <= m.shared_bytes, "the attribute is not simulated, or the size exceeds the limit")?;
        m.get_function(function)?.allowed_shared_bytes = bytes as u32
    }
    fn cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, parameters: *const *const u64, extra: *const c_void,
    ) {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let node = KernelNodeParams { function, grid, block, shared_bytes, parameters, extra, kernel_and_context: [0; 2] };
        let launch = node.to_launch(m)?;
        m.enqueue(stream, StreamOperation::Launch(launch))?
    }

    fn cuMemAlloc_v2(address: &mut u64, bytes: usize) { *address = m.allocate_memory(bytes)? }
    fn cuMemFree_v2(address: u64) { m.free_memory(address)? }
    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) {
        m.get_current_context()?;
        (*free, *total) = (m.total_bytes - m.get_counter("bytes"), m.total_bytes)
    }
    fn cuMemHostAlloc(start: &mut u64, bytes: usize, flags: u32) {
        m.get_current_context()?;
        check_rule(bytes > 0 && flags < 8, "the size is zero or the flags are invalid")?;
        let memory = vec![0xa5; bytes];
        *start = memory.as_ptr() as u64;
        m.pinned.insert(*start, memory)
    }
    fn cuMemFreeHost(start: u64) {
        m.get_current_context()?;
        check_rule(m.pinned.remove(&start).is_some(), "the memory is not pinned")?
    }
    fn cuMemHostGetDevicePointer_v2(address: &mut u64, start: u64, flags: u32) {
        m.get_current_context()?;
        check_rule(flags == 0 && m.pinned.contains_key(&start), "the memory is not pinned, or the flags are not zero")?;
        *address = start
    }
    fn cuPointerGetAttribute(value: &mut c_int, attribute: c_int, address: u64) {
        check_rule(attribute == 9, "the attribute is not simulated")?;
        *value = m.find_owner_context(address).ok_or(DriverError::from_code(INVALID_VALUE))? as c_int - 1
    }
    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) {
        m.enqueue(stream, StreamOperation::Upload { to, from, bytes })?
    }
    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) {
        m.enqueue(stream, StreamOperation::Download { to, from, bytes })?
    }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) {
        check_rule(to.abs_diff(from) >= bytes as u64, "the ranges overlap")?;
        m.enqueue(stream, StreamOperation::Copy { to, from, bytes })?
    }

    fn cuStreamCreate(stream: &mut Handle, flags: u32) {
        check_rule(flags == 1, "only non-blocking streams are simulated")?;
        *stream = m.create_stream()?
    }
    fn cuStreamSynchronize(stream: Handle) {
        let end = m.get_stream_end(stream)?;
        m.run_to_marker(end)?
    }
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) {
        check_rule(flags == 0, "the flags must be zero outside a capture")?;
        let recorded = m.get_event(event)?.recorded.as_ref().map(|(marker, _)| *marker);
        recorded.map(|marker| m.enqueue(stream, StreamOperation::Wait(marker))).transpose()?
    }
    fn cuEventCreate(event: &mut Handle, flags: u32) {
        *event = m.insert_object(Object::Event(state::Event { is_timed: flags & 2 == 0, recorded: None }))?
    }
    fn cuEventDestroy_v2(event: Handle) { check_rule(matches!(m.remove_object(event)?, Object::Event(_)), "the handle is not an event")? }
    fn cuEventRecord(event: Handle, stream: Handle) {
        let time = Arc::new(AtomicUsize::new(0));
        m.enqueue(stream, StreamOperation::RecordTimestamp(Arc::clone(&time)))?;
        m.get_event(event)?.recorded = Some((m.get_stream_end(stream)?, time))
    }
    fn cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle) {
        let start = m.get_event(start)?.get_timestamp_micros()?;
        *milliseconds = (m.get_event(end)?.get_timestamp_micros()? - start) as f32 / 1e3
    }

    fn cuGraphCreate(graph: &mut Handle, flags: u32) {
        check_rule(flags == 0, "the flags must be zero")?;
        *graph = m.insert_object(Object::Graph(Graph { template: None, launches: Vec::new() }))?
    }
    fn cuGraphAddKernelNode_v2(node: &mut Handle, graph: Handle, after: Option<&Handle>, count: usize, new: &KernelNodeParams) {
        let launch = new.to_launch(m)?;
        let launches = &mut m.get_graph(graph, false)?.launches;
        *node = graph << 20 | launches.len();
        let is_chain = launches.is_empty() && count == 0 || count == 1 && after == Some(&(*node - 1));
        check_rule(is_chain, "a node that does not follow the one before may run at the same time")?;
        launches.push(launch)
    }
    fn cuGraphInstantiateWithFlags(executable: &mut Handle, graph: Handle, flags: u64) {
        check_rule(flags == 0, "no flag is simulated")?;
        let launches = m.get_graph(graph, false)?.launches.clone();
        *executable = m.insert_object(Object::Graph(Graph { template: Some(graph), launches }))?
    }
    fn cuGraphExecKernelNodeSetParams_v2(executable: Handle, node: Handle, new: &KernelNodeParams) {
        let launch = new.to_launch(m)?;
        m.get_graph(node >> 20, false)?;
        let graph = m.get_graph(executable, true)?;
        check_rule(graph.template == Some(node >> 20), "the node is from another graph")?;
        graph.launches[node & 0xf_ffff] = launch
    }
    fn cuGraphLaunch(executable: Handle, stream: Handle) {
        let launches = m.get_graph(executable, true)?.launches.clone();
        launches.into_iter().try_for_each(|launch| m.enqueue(stream, StreamOperation::Launch(launch)))?
    }
    fn cuGraphDestroy(graph: Handle) {
        m.get_graph(graph, false)?;
        m.remove_object(graph)?
    }
    fn cuGraphExecDestroy(executable: Handle) {
        m.get_graph(executable, true)?;
        m.remove_object(executable)?
    }
}
