//! The scheduling order of the lane groups of a diverged warp.
//!
//! Results do not depend on it, but counters and speed do. In reverse postorder, with each loop ahead of its exits, the
//! lanes that reach a join first wait there for the others, whatever the code layout.

use crate::module::{Instruction, Op};

pub fn compute_schedule_ranks(instructions: &[Instruction]) -> Vec<u32> {
    let mut successors: Vec<Vec<usize>> = instructions.iter().enumerate().map(find_successors).collect();
    let depths = compute_loop_depths(&successors, &compute_reverse_postorder(&successors));
    // The successor that the search visits first is ordered last.
    successors.iter_mut().for_each(|next| next.sort_by_key(|&pc| depths[pc]));
    compute_reverse_postorder(&successors)
}

fn find_successors((pc, instruction): (usize, &Instruction)) -> Vec<usize> {
    let mut next = match &instruction.op {
        Op::Branch(target) => vec![*target],
        Op::BranchTable(_, targets) => targets.to_vec(),
        Op::Exit | Op::Trap => Vec::new(),
        _ => return vec![pc + 1],
    };
    next.extend(instruction.guard.map(|_| pc + 1));
    next
}

/// Returns the rank of each node, or 0 if it is unreachable.
fn compute_reverse_postorder(successors: &[Vec<usize>]) -> Vec<u32> {
    let (mut ranks, mut visited) = (vec![0; successors.len()], vec![false; successors.len()]);
    let (mut stack, mut rank) = (vec![(0, successors[0].iter())], successors.len() as u32);
    visited[0] = true;
    while let Some((pc, rest)) = stack.last_mut() {
        if let Some(&next) = rest.find(|&&next| !visited[next]) {
            visited[next] = true;
            stack.push((next, successors[next].iter()));
        } else {
            ranks[*pc] = rank;
            rank -= 1;
            stack.pop();
        }
    }
    ranks
}

fn compute_loop_depths(successors: &[Vec<usize>], ranks: &[u32]) -> Vec<u32> {
    let mut predecessors = vec![Vec::new(); successors.len()];
    for (pc, next) in successors.iter().enumerate() {
        next.iter().for_each(|&next| predecessors[next].push(pc));
    }
    let (mut depths, mut last_header) = (vec![0; successors.len()], vec![None; successors.len()]);
    for header in 0..successors.len() {
        let is_in_loop = |pc: &usize| ranks[*pc] >= ranks[header];
        let mut pending: Vec<usize> = predecessors[header].iter().copied().filter(is_in_loop).collect();
        while let Some(pc) = pending.pop() {
            if last_header[pc].replace(header) != Some(header) {
                depths[pc] += 1;
                pending.extend(predecessors[pc].iter().copied().filter(is_in_loop));
            }
        }
    }
    depths
}
