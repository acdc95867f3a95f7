//! Software pipelining: starts the shared memory copies of later iterations while the current one computes.

use tilery_ir::{Annotation, Buffer, If, Index, Loop, Scope, Stmt, Var};

use super::memory::{BlockTemporaries, add_leading_axes};
use super::node::{Node, Phase, StoreMode, find_read_buffers, find_written_buffers, map_phases, map_stmts, to_stmts};
use super::rewrite::{are_independent, collect_accesses_in};

const MAX_PIPELINE_STAGES: i64 = 8;

/// The number of iterations whose copies the schedule requests to be buffered at once.
pub fn get_pipeline_stage_count(for_loop: &Loop) -> Option<i64> {
    match for_loop.annotations.get("pipeline_stages") {
        Some(Annotation::Int(stages @ 2..)) => Some(MAX_PIPELINE_STAGES.min(*stages)),
        _ => None,
    }
}

/// Barriers must have been inserted already.
pub fn pipeline_loops(nodes: &[Node], temps: &mut BlockTemporaries) -> Vec<Node> {
    Pipeliner { written: find_written_buffers(&to_stmts(nodes)), temps }.rewrite_nodes(nodes, false)
}

struct Pipeliner<'a> {
    /// The buffers that the launch writes.
    written: Vec<Buffer>,
    temps: &'a mut BlockTemporaries,
}

impl Pipeliner<'_> {
    fn rewrite_nodes(&mut self, nodes: &[Node], is_repeated: bool) -> Vec<Node> {
        let mut rewritten = Vec::new();
        for node in nodes {
            match node {
                Node::Uniform(Stmt::Loop(x), [body, _]) => {
                    match get_pipeline_stage_count(x).and_then(|stages| self.try_pipeline_loop(x, body, stages)) {
                        // The previous outer iteration must finish reading the buffers before the first copies start.
                        Some(pipeline) => {
                            rewritten.extend(is_repeated.then_some(Node::Barrier).into_iter().chain(pipeline))
                        }
                        None => rewritten.push(node.map_bodies(&mut |body| self.rewrite_nodes(body, true))),
                    }
                }
                _ => rewritten.push(node.map_bodies(&mut |body| self.rewrite_nodes(body, is_repeated))),
            }
        }
        rewritten
    }

    /// Whether `node` fills shared buffers that are live for one iteration, from read-only data.
    fn is_prefetchable_copy(&self, node: &Node, var: &Var, other_writes: &[Buffer]) -> bool {
        let stmts = to_stmts(std::slice::from_ref(node));
        let is_tile = |buffer: &Buffer| {
            let is_per_iteration =
                self.temps.get(buffer).is_some_and(|temp| temp.enclosing_loops.contains(var) && !temp.is_private);
            is_per_iteration && buffer.scope() == Scope::Shared && !other_writes.contains(buffer)
        };
        let written = find_written_buffers(&stmts);
        // Copies finish in any order, so no element may be written twice.
        let write_accesses = collect_accesses_in(&stmts, &written);
        let is_written_once = matches!(&write_accesses[..], [store] if are_independent(&write_accesses, 0..store.context.iter_vars.len()));
        is_written_once
            && written.iter().all(is_tile)
            && !find_read_buffers(&stmts).iter().any(|buffer| self.written.contains(buffer))
    }

    fn try_pipeline_loop(&mut self, for_loop: &Loop, body: &[Node], stages: i64) -> Option<Vec<Node>> {
        let is_in_copy_stage = |node_index: usize| {
            let other_writes =
                find_written_buffers(&to_stmts(&[&body[..node_index], &body[node_index + 1..]].concat()));
            matches!(body[node_index], Node::Barrier)
                || self.is_prefetchable_copy(&body[node_index], &for_loop.var, &other_writes)
        };
        let count = (0..body.len()).take_while(|node_index| is_in_copy_stage(*node_index)).count();
        let (tiles, mut body) = (find_written_buffers(&to_stmts(&body[..count])), body.to_vec());
        tiles.first()?;
        for tile in &tiles {
            body = add_leading_axes(&body, self.temps, tile, &[(&for_loop.var % stages, stages)]).0;
        }
        let rest = body.split_off(count);
        body.retain(|node| !matches!(node, Node::Barrier));
        let copies = map_phases(&body, &|phase| Phase { mode: StoreMode::Async, ..phase.clone() });
        let start = |iteration: Index| {
            let header = If { cond: iteration.less_than(&for_loop.extent).into(), then: vec![], otherwise: vec![] };
            let copies =
                map_stmts(&copies, &|stmt| stmt.map_indices(&mut |index| index.replace_var(&for_loop.var, &iteration)));
            vec![Node::Uniform(header.into(), [copies, Vec::new()]), Node::Commit]
        };
        let first = for_loop.var.duplicate();
        let prologue =
            Node::new_loop(Loop::new_serial(first.clone(), (stages - 1).into(), vec![]), start(first.into()));
        let body = [vec![Node::Wait(stages - 2), Node::Barrier], start(&for_loop.var + (stages - 1)), rest].concat();
        Some(vec![prologue, Node::new_loop(for_loop.clone(), body)])
    }
}
