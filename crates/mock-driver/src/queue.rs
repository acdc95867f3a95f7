//! Streams, whose operations run as late as the API allows.

use std::collections::{BTreeMap, VecDeque};
use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::state::{DriverError, DriverResult, DriverState, Handle, Object};

const LEGACY_STREAM: Handle = 1;

/// A point in a stream: the context and stream, and the number of operations enqueued before it.
pub type StreamMarker = ((Handle, Handle), usize);

#[derive(Default)]
pub struct Queue {
    completed_count: usize,
    pending: VecDeque<StreamOperation>,
}

/// A queued operation. The host memory of a copy must be pinned.
pub enum StreamOperation {
    Upload { to: u64, from: u64, bytes: usize },
    Download { to: u64, from: u64, bytes: usize },
    Copy { to: u64, from: u64, bytes: usize },
    Launch(Launch),
    Wait(StreamMarker),
    RecordTimestamp(Arc<AtomicUsize>),
}

#[derive(Clone)]
pub struct Launch {
    pub function: Handle,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub parameters: Vec<u64>,
}

/// The pinned memory from `address` to the end of its allocation.
fn find_pinned_memory(pinned: &mut BTreeMap<u64, Vec<u8>>, address: u64) -> Option<&mut [u8]> {
    let (start, memory) = pinned.range_mut(..=address).next_back()?;
    memory.get_mut((address - start) as usize..).filter(|rest| !rest.is_empty())
}

impl DriverState {
    pub fn create_stream(&mut self) -> DriverResult<Handle> {
        let (context, stream) = (self.get_current_context()?, self.allocate_handle());
        self.queues.insert((context, stream), Queue::default());
        Ok(stream)
    }

    pub fn get_stream_end(&mut self, stream: Handle) -> DriverResult<StreamMarker> {
        let key = (self.get_current_context()?, stream.max(LEGACY_STREAM));
        self.queues.entry((key.0, LEGACY_STREAM)).or_default();
        let queue = self.queues.get(&key).ok_or(DriverError(400, Some("the current context has no such stream")))?;
        Ok((key, queue.completed_count + queue.pending.len()))
    }

    pub fn enqueue(&mut self, stream: Handle, operation: StreamOperation) -> DriverResult {
        let (key, _) = self.get_stream_end(stream)?;
        self.queues.entry(key).or_default().pending.push_back(operation);
        Ok(())
    }

    pub fn synchronize_context(&mut self) -> DriverResult {
        let current = self.get_current_context()?;
        let streams: Vec<Handle> = self.queues.keys().filter(|key| key.0 == current).map(|key| key.1).collect();
        streams.into_iter().try_for_each(|stream| self.get_stream_end(stream).and_then(|end| self.run_to_marker(end)))
    }

    pub fn run_to_marker(&mut self, (key, end): StreamMarker) -> DriverResult {
        while let Some(queue) = self.queues.get_mut(&key).filter(|queue| queue.completed_count < end) {
            queue.completed_count += 1;
            let operation = queue.pending.pop_front().expect("the marker is in the queue");
            if let Err(cause) = self.execute_operation(operation, key.0) {
                eprintln!("mock driver: {cause}");
                self.has_crashed = true;
                return Err(DriverError::from_code(719));
            }
        }
        Ok(())
    }

    fn execute_operation(&mut self, operation: StreamOperation, context: Handle) -> Result<(), Box<dyn Error>> {
        let unpinned = "the host memory of a copy is not pinned";
        match operation {
            StreamOperation::Upload { to, from, bytes } => {
                let source = find_pinned_memory(&mut self.pinned, from).and_then(|rest| rest.get(..bytes));
                self.simulator.write_memory(to, source.ok_or(unpinned)?)?
            }
            StreamOperation::Download { to, from, bytes } => {
                let destination = find_pinned_memory(&mut self.pinned, to).and_then(|rest| rest.get_mut(..bytes));
                self.simulator.read_memory(from, destination.ok_or(unpinned)?)?
            }
            StreamOperation::Copy { to, from, bytes } => self.simulator.copy_memory(to, from, bytes)?,
            StreamOperation::Launch(launch) => self.execute_launch(launch, context)?,
            StreamOperation::Wait(marker) => {
                self.run_to_marker(marker).map_err(|_| "a stream waits for one that has crashed")?
            }
            StreamOperation::RecordTimestamp(time) => {
                time.store(self.epoch.elapsed().as_micros() as usize + 1, Ordering::Relaxed)
            }
        }
        Ok(())
    }

    /// Pinned memory that a parameter points to is mirrored on the simulated device during the launch.
    fn execute_launch(&mut self, launch: Launch, context: Handle) -> Result<(), Box<dyn Error>> {
        let Launch { function, blocks, threads, shared_bytes, mut parameters } = launch;
        let Some((_, Object::Function(function))) = self.objects.get(&function) else {
            return Err("a module was unloaded before its kernel ran".into());
        };
        if parameters.iter().any(|&address| self.find_owner_context(address).is_some_and(|owner| owner != context)) {
            return Err("a kernel is given another device's memory".into());
        }
        let mut mapped = Vec::new();
        for parameter in &mut parameters {
            if let Some(memory) = find_pinned_memory(&mut self.pinned, *parameter) {
                let mirror = self.simulator.upload(memory);
                mapped.push((std::mem::replace(parameter, mirror), mirror));
            }
        }
        self.simulator.launch_kernel(&function.module, &function.entry, blocks, threads, shared_bytes, &parameters)?;
        for (address, mirror) in mapped {
            self.simulator
                .read_memory(mirror, find_pinned_memory(&mut self.pinned, address).expect("it was found before"))?;
            self.simulator.free(mirror)?;
        }
        Ok(())
    }
}
