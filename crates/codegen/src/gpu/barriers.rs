//! Inserts a barrier wherever two threads may access the same memory since the last barrier, and either writes it.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use tilery_ir::analysis::Access;
use tilery_ir::{Buffer, Scope, Stmt};

use super::memory::BlockTemporaries;
use super::node::{Node, ThreadBlock, find_read_buffers, find_written_buffers, to_stmts};
use super::rewrite::{are_independent, collect_accesses_in};

pub fn insert_barriers(nodes: &[Node], threads: &ThreadBlock, temps: &BlockTemporaries) -> Vec<Node> {
    if threads.count_threads() == 1 {
        return nodes.to_vec();
    }
    BarrierInserter::new(nodes, threads, temps).rewrite_nodes(nodes, &mut AccessedBuffers::default())
}

#[derive(Clone, Default)]
struct AccessedBuffers {
    read: BTreeSet<Buffer>,
    written: BTreeSet<Buffer>,
}

impl AccessedBuffers {
    fn from_stmts(stmts: &[Stmt]) -> AccessedBuffers {
        AccessedBuffers {
            read: find_read_buffers(stmts).into_iter().collect(),
            written: find_written_buffers(stmts).into_iter().collect(),
        }
    }

    fn merge_accesses(&mut self, other: AccessedBuffers) {
        self.read.extend(other.read);
        self.written.extend(other.written);
    }
}

struct BarrierInserter<'a> {
    threads: &'a ThreadBlock,
    temps: &'a BlockTemporaries,
    /// The statements whose accesses are checked for conflicts.
    scope_stmts: Vec<Stmt>,
    cross_thread_cache: FxHashMap<Buffer, bool>,
}

impl<'a> BarrierInserter<'a> {
    fn new(nodes: &[Node], threads: &'a ThreadBlock, temps: &'a BlockTemporaries) -> BarrierInserter<'a> {
        BarrierInserter {
            threads,
            temps,
            scope_stmts: threads.wrap_in_thread_loops(nodes),
            cross_thread_cache: FxHashMap::default(),
        }
    }

    /// `pending` holds the buffers accessed since the last barrier.
    fn rewrite_nodes(&mut self, nodes: &[Node], pending: &mut AccessedBuffers) -> Vec<Node> {
        let mut rewritten = Vec::new();
        for node in nodes {
            let accessed = AccessedBuffers::from_stmts(&to_stmts(std::slice::from_ref(node)));
            let needs_barrier = self.has_conflict(pending, &accessed);
            if needs_barrier || matches!(node, Node::Barrier) {
                *pending = AccessedBuffers::default();
            }
            rewritten.extend(needs_barrier.then_some(Node::Barrier));
            let Node::Uniform(header, bodies) = node else {
                pending.merge_accesses(accessed);
                rewritten.push(node.clone());
                continue;
            };
            let header_accesses = AccessedBuffers::from_stmts(std::slice::from_ref(header));
            let mut inner = BarrierInserter::new(std::slice::from_ref(node), self.threads, self.temps);
            let bodies = bodies.each_ref().map(|body| {
                let mut body_accesses = header_accesses.clone();
                let mut body = inner.rewrite_nodes(body, &mut body_accesses);
                if matches!(header, Stmt::Loop(_)) {
                    pending.merge_accesses(body_accesses.clone());
                    body = inner.rewrite_nodes(&body, &mut body_accesses);
                }
                pending.merge_accesses(body_accesses);
                body
            });
            rewritten.push(Node::Uniform(header.clone(), bodies));
        }
        rewritten
    }

    fn has_conflict(&mut self, earlier: &AccessedBuffers, later: &AccessedBuffers) -> bool {
        let pairs =
            [(&earlier.written, &later.read), (&earlier.written, &later.written), (&earlier.read, &later.written)];
        pairs.into_iter().flat_map(|(a, b)| a.intersection(b)).any(|buffer| self.is_shared_across_threads(buffer))
    }

    fn is_shared_across_threads(&mut self, buffer: &Buffer) -> bool {
        let is_private = self.temps.get(buffer).is_some_and(|temp| temp.is_private);
        let may_cross = || {
            let buffer_accesses = collect_accesses_in(&self.scope_stmts, std::slice::from_ref(buffer));
            // Assume that a read of shared memory observes other threads' writes: that is its purpose, and the analysis
            // is slow.
            buffer.scope() == Scope::Shared && buffer_accesses.iter().any(Access::is_read)
                || !are_independent(&buffer_accesses, 0..3)
        };
        !is_private && *self.cross_thread_cache.entry(buffer.clone()).or_insert_with(may_cross)
    }
}
