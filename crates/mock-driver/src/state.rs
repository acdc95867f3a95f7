//! The driver's state: contexts, the objects in them, and memory.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;

use tilery_simulator::{Device, Module, Options};

use crate::queue::{Launch, Queue, StreamMarker};

/// A context's handle is its device ordinal plus one.
pub type Handle = usize;
pub type DriverResult<T = ()> = Result<T, DriverError>;

pub const INVALID_VALUE: c_int = 1;
const FIRST_HANDLE: Handle = 1000;

/// An error code, with the violated rule if the caller misused the API.
pub struct DriverError(pub c_int, pub Option<&'static str>);

impl DriverError {
    pub fn from_code(code: c_int) -> DriverError {
        DriverError(code, None)
    }
}

pub fn check_rule(condition: bool, rule: &'static str) -> DriverResult {
    if condition { Ok(()) } else { Err(DriverError(INVALID_VALUE, Some(rule))) }
}

pub fn read_setting(name: &str, default: usize) -> usize {
    std::env::var(format!("MOCK_DRIVER_{name}")).map_or(default, |value| value.parse().expect("a setting is a number"))
}

thread_local!(pub static CONTEXT_STACK: RefCell<Vec<Handle>> = RefCell::default());

/// The function handles that a module has returned, by name.
pub type Functions = Vec<(String, Handle)>;

pub enum Object {
    Module(Arc<Module>, Functions),
    Function(Function),
    Event(Event),
    Graph(Graph),
}

pub struct Function {
    pub module: Arc<Module>,
    pub entry: String,
    pub parameter_count: usize,
    pub allowed_shared_bytes: u32,
}

pub struct Event {
    pub is_timed: bool,
    /// The event's stream marker and timestamp, which is zero until the event completes.
    pub recorded: Option<(StreamMarker, Arc<AtomicUsize>)>,
}

impl Event {
    pub fn get_timestamp_micros(&self) -> DriverResult<i64> {
        let time = self.recorded.as_ref().map_or(0, |(_, time)| time.load(Ordering::Relaxed));
        check_rule(self.is_timed && time > 0, "the event has timing disabled or has not completed")
            .map(|()| time as i64)
    }
}

pub struct Graph {
    /// For an executable, the graph that it was instantiated from.
    pub template: Option<Handle>,
    pub launches: Vec<Launch>,
}

pub struct DriverState {
    pub device_count: usize,
    pub total_bytes: usize,
    pub shared_bytes: usize,
    pub simulator: Device,
    pub pinned: BTreeMap<u64, Vec<u8>>,
    /// Keyed by context and stream.
    pub queues: HashMap<(Handle, Handle), Queue>,
    /// Each object with its context.
    pub objects: HashMap<Handle, (Handle, Object)>,
    pub has_crashed: bool,
    pub epoch: Instant,
    /// Each allocation's context and size, by address.
    allocations: BTreeMap<u64, (Handle, usize)>,
    last_handle: usize,
    process_id: Option<u32>,
    call_counts: HashMap<&'static str, usize>,
}

pub fn dispatch_call(call: &'static str, body: impl FnOnce(&mut DriverState) -> DriverResult) -> c_int {
    static DRIVER_STATE: LazyLock<Mutex<DriverState>> = LazyLock::new(|| Mutex::new(DriverState::new()));
    let driver = &mut *DRIVER_STATE.lock().expect("the driver has not panicked");
    *driver.call_counts.entry(call).or_default() += 1;
    let result = match call {
        "cuInit" | "mockDriverGetCount" => body(driver),
        _ if driver.process_id != Some(std::process::id()) => {
            Err(DriverError(3, Some("this process has not called cuInit")))
        }
        _ if driver.has_crashed && call != "cuCtxPopCurrent_v2" => Err(DriverError::from_code(719)),
        _ => body(driver),
    };
    let Err(DriverError(code, rule)) = result else { return 0 };
    if let Some(rule) = rule {
        eprintln!("mock driver: {call}: {rule}");
        *driver.call_counts.entry("misuses").or_default() += 1;
    }
    code
}

impl DriverState {
    fn new() -> DriverState {
        DriverState {
            device_count: read_setting("DEVICES", 2),
            total_bytes: read_setting("MEMORY_BYTES", 1 << 30),
            shared_bytes: read_setting("SHARED_BYTES", 227 << 10),
            simulator: Device::new(Options { count_traffic: false, ..Options::default() }),
            pinned: BTreeMap::new(),
            queues: HashMap::new(),
            objects: HashMap::new(),
            has_crashed: false,
            epoch: Instant::now(),
            allocations: BTreeMap::new(),
            last_handle: FIRST_HANDLE,
            process_id: None,
            call_counts: HashMap::new(),
        }
    }

    pub fn initialize(&mut self) -> DriverResult {
        match self.device_count {
            0 => Err(DriverError::from_code(100)),
            _ if *self.process_id.get_or_insert(std::process::id()) != std::process::id() => {
                Err(DriverError::from_code(3))
            }
            _ => Ok(()),
        }
    }

    pub fn get_counter(&self, name: &str) -> usize {
        match name {
            "objects" => self.objects.len(),
            "bytes" => self.allocations.values().map(|(_, bytes)| bytes).sum(),
            _ => self.call_counts.get(name).copied().unwrap_or(0),
        }
    }

    /// Returns the primary context of device `ordinal`.
    pub fn get_primary_context(&self, ordinal: c_int) -> DriverResult<Handle> {
        check_rule((ordinal as usize) < self.device_count, "there is no such device").map(|()| ordinal as usize + 1)
    }

    pub fn get_current_context(&self) -> DriverResult<Handle> {
        CONTEXT_STACK.with_borrow(|stack| stack.last().copied()).ok_or(DriverError(201, Some("no context is current")))
    }

    pub fn allocate_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }

    pub fn insert_object(&mut self, object: Object) -> DriverResult<Handle> {
        let (context, handle) = (self.get_current_context()?, self.allocate_handle());
        self.objects.insert(handle, (context, object));
        Ok(handle)
    }

    pub fn remove_object(&mut self, handle: Handle) -> DriverResult<Object> {
        self.find_object(handle, |_| Some(()))?;
        Ok(self.objects.remove(&handle).expect("it was found").1)
    }

    fn find_object<'m, T>(
        &'m mut self,
        handle: Handle,
        downcast: impl FnOnce(&'m mut Object) -> Option<T>,
    ) -> DriverResult<T> {
        let current = self.get_current_context()?;
        let found = self.objects.get_mut(&handle).filter(|(context, _)| *context == current);
        found
            .and_then(|(_, object)| downcast(object))
            .ok_or(DriverError(400, Some("the current context has no such object")))
    }

    pub fn get_module(&mut self, handle: Handle) -> DriverResult<(&Arc<Module>, &mut Functions)> {
        self.find_object(handle, |object_entry| {
            if let Object::Module(code, functions) = object_entry { Some((&*code, functions)) } else { None }
        })
    }

    pub fn get_function(&mut self, handle: Handle) -> DriverResult<&mut Function> {
        self.find_object(
            handle,
            |object_entry| if let Object::Function(function) = object_entry { Some(function) } else { None },
        )
    }

    pub fn get_event(&mut self, handle: Handle) -> DriverResult<&mut Event> {
        self.find_object(
            handle,
            |object_entry| if let Object::Event(event) = object_entry { Some(event) } else { None },
        )
    }

    pub fn get_graph(&mut self, handle: Handle, is_executable: bool) -> DriverResult<&mut Graph> {
        let graph =
            self.find_object(
                handle,
                |object_entry| if let Object::Graph(graph) = object_entry { Some(graph) } else { None },
            )?;
        check_rule(graph.template.is_some() == is_executable, "a graph and an executable are not interchangeable")
            .map(|()| graph)
    }

    pub fn allocate_memory(&mut self, bytes: usize) -> DriverResult<u64> {
        let context = self.get_current_context()?;
        check_rule(bytes > 0, "the size is zero")?;
        if self.get_counter("bytes") + bytes > self.total_bytes {
            return Err(DriverError::from_code(2));
        }
        let address = self.simulator.allocate(bytes);
        self.allocations.insert(address, (context, bytes));
        Ok(address)
    }

    /// Does not wait for queued work, since the API does not guarantee that.
    pub fn free_memory(&mut self, address: u64) -> DriverResult {
        let is_own = self.find_owner_context(address) == Some(self.get_current_context()?)
            && self.allocations.remove(&address).is_some();
        check_rule(is_own && self.simulator.free(address).is_ok(), "the current context has no such allocation")
    }

    /// Returns the context that owns the allocation at `address`.
    pub fn find_owner_context(&self, address: u64) -> Option<Handle> {
        let (start, (context, bytes)) = self.allocations.range(..=address).next_back()?;
        (address - start < *bytes as u64).then_some(*context)
    }
}
