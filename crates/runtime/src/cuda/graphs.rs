//! Replays lists of launches as CUDA graphs.
//!
//! A graph is specific to one segment and one set of sizes. When a tensor's address changes, only the nodes that use it
//! are updated, so no input or output is copied to a fixed buffer. Graphs are built node by node: stream capture would
//! forbid other threads from synchronizing the device meanwhile.

use std::collections::HashMap;
use std::ptr;

use cudarc::driver::sys::{CUgraph, CUgraphExec, CUgraphNode};

use super::context::{Context, ContextGuard};
use super::driver::call_driver;
use super::kernel::LaunchCommand;
use super::stream::Stream;
use crate::Result;

/// The maximum total node count of the graphs that one run state caches.
const MAX_NODES: usize = 16 << 10;
/// The minimum node count charged for a cache entry.
const MIN_ENTRY_NODES: usize = 32;

#[derive(Default)]
pub struct GraphCache {
    entries: HashMap<Vec<i64>, CacheEntry>,
    node_count: usize,
    clock: u64,
}

struct CacheEntry {
    /// Built on the second use of a key, since building costs more than launching.
    graph: Option<Graph>,
    node_count: usize,
    last_use: u64,
}

impl GraphCache {
    /// Launches `commands`, as a graph if `key` is cached. Lists with the same `key` differ only in addresses.
    ///
    /// # Safety
    /// As for [`LaunchCommand::launch`].
    pub unsafe fn launch_commands(
        &mut self,
        key: &[i64],
        commands: &[LaunchCommand],
        stream: &mut Stream,
    ) -> Result<()> {
        self.clock += 1;
        let Some(entry) = self.entries.get_mut(key) else {
            if commands.len() > 1 {
                self.insert_entry(key, commands.len().max(MIN_ENTRY_NODES));
            }
            // SAFETY: guaranteed by the caller.
            return commands.iter().try_for_each(|command| unsafe { command.launch(stream) });
        };
        entry.last_use = self.clock;
        let graph = entry.graph.take().map_or_else(|| Graph::new(commands, &stream.context_guard), Ok)?;
        // SAFETY: guaranteed by the caller.
        unsafe { entry.graph.insert(graph).launch(commands, stream) }
    }

    fn insert_entry(&mut self, key: &[i64], node_count: usize) {
        self.node_count += node_count;
        while self.node_count > MAX_NODES
            && let Some(oldest) = self.entries.values().map(|entry| entry.last_use).min()
        {
            self.node_count -= self
                .entries
                .extract_if(|_, candidate| candidate.last_use == oldest)
                .map(|(_, candidate)| candidate.node_count)
                .sum::<usize>();
        }
        self.entries.insert(key.to_vec(), CacheEntry { graph: None, node_count, last_use: self.clock });
    }
}

struct Graph {
    context: &'static Context,
    /// Its node handles identify the nodes of `executable`.
    template: CUgraph,
    executable: Option<CUgraphExec>,
    /// Each node, with the launch parameters that `executable` currently holds for it.
    nodes: Vec<(CUgraphNode, LaunchCommand)>,
}

// SAFETY: the driver accepts its handles from any thread.
unsafe impl Send for Graph {}

impl Graph {
    fn new(commands: &[LaunchCommand], &ContextGuard { context, .. }: &ContextGuard) -> Result<Graph> {
        let mut template = ptr::null_mut();
        // SAFETY: the flags must be zero.
        unsafe { call_driver!(cuGraphCreate(&mut template, 0))? };
        let mut graph = Graph { context, template, executable: None, nodes: Vec::new() };
        for command in commands {
            let (dependencies, dependency_count) =
                graph.nodes.last().map_or((ptr::null(), 0), |(last, _)| (ptr::from_ref(last), 1));
            let mut node = ptr::null_mut();
            // SAFETY: the context is current, and the driver copies the parameters before it returns.
            command.with_node_params(|launch| unsafe {
                call_driver!(cuGraphAddKernelNode_v2(&mut node, template, dependencies, dependency_count, launch))
            })?;
            graph.nodes.push((node, command.clone()));
        }
        let mut executable = ptr::null_mut();
        // SAFETY: the graph is alive.
        unsafe { call_driver!(cuGraphInstantiateWithFlags(&mut executable, template, 0))? };
        graph.executable = Some(executable);
        Ok(graph)
    }

    /// # Safety
    /// As for [`LaunchCommand::launch`].
    unsafe fn launch(&mut self, commands: &[LaunchCommand], stream: &mut Stream) -> Result<()> {
        assert_eq!(commands.len(), self.nodes.len());
        let executable = self.executable.expect("the graph is complete");
        for ((node, previous), command) in
            self.nodes.iter_mut().zip(commands).filter(|((_, previous), new)| previous != *new)
        {
            // SAFETY: the node is in the template. Launches that are queued already are not affected.
            command.with_node_params(|launch| unsafe {
                call_driver!(cuGraphExecKernelNodeSetParams_v2(executable, *node, launch))
            })?;
            previous.clone_from(command);
        }
        // SAFETY: guaranteed by the caller.
        Ok(unsafe { call_driver!(cuGraphLaunch(executable, stream.begin_submission())) }?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.make_current() {
            // SAFETY: both are alive, and the driver defers freeing an executable that is still running.
            unsafe {
                _ = self.executable.map(|executable| call_driver!(cuGraphExecDestroy(executable)));
                _ = call_driver!(cuGraphDestroy(self.template));
            }
        }
    }
}
