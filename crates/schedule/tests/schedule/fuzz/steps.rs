//! Random steps, with arguments chosen so that many are accepted and many must be rejected.

use fastrand::Rng;
use tilery_ir::{Annotation, Annotations, BlockId, Buffer, Func, Index, Loop, Scope, Stmt, Store, Var};
use tilery_schedule::{BufferIndex, IndexMap, Intrinsic, Schedule};

use super::programs::choose_item;

/// Each primitive, and how often it is tried.
pub const PRIMITIVES: [(&str, usize); 32] = [
    ("split", 10),
    ("fuse", 4),
    ("flatten_loops", 1),
    ("reorder", 8),
    ("add_unit_loop", 1),
    ("loop_partition", 2),
    ("merge", 4),
    ("parallel", 4),
    ("vectorize", 5),
    ("unroll", 2),
    ("bind", 1),
    ("annotate", 1),
    ("unannotate", 1),
    ("prefetch", 1),
    ("compute_at", 16),
    ("reverse_compute_at", 12),
    ("move_block", 4),
    ("simple_compute_at", 4),
    ("clone_producer", 2),
    ("compute_inline", 3),
    ("reverse_compute_inline", 8),
    ("cache_read", 3),
    ("cache_write", 3),
    ("set_scope", 1),
    ("storage_align", 1),
    ("transform_layout", 3),
    ("rfactor", 5),
    ("decompose_reduction", 4),
    ("blockize", 2),
    ("tensorize", 3),
    ("sample_perfect_tile", 1),
    ("sample_categorical", 1),
];

/// Tries one step on random handles. `None` if it was rejected.
pub fn try_random_step(name: &str, s: &mut Schedule, rng: &mut Rng) -> Option<()> {
    let block = rng.choice(s.all_blocks())?;
    let block_loops = s.get_loops(&block).ok()?;
    let var = if block_loops.is_empty() || rng.u8(..8) == 0 {
        rng.choice(s.all_loops())?
    } else {
        choose_item(rng, &block_loops)
    };
    let innermost = block_loops.last().filter(|_| rng.u8(..3) > 0).unwrap_or(&var);
    let scope = choose_item(rng, &[Scope::Global, Scope::Shared, Scope::Local]);
    let (buffer_index, preserve_unit_loops) = (usize::from(rng.u8(..4) == 0), rng.bool());
    let result = match name {
        "split" => s.split(&var, &generate_factors(s, rng)).map(drop),
        "fuse" => s.fuse(choose_adjacent_loops(&block_loops, rng)?).map(drop),
        "flatten_loops" => s.flatten_loops(choose_adjacent_loops(&block_loops, rng)?).map(drop),
        "reorder" => {
            let mut loops = block_loops.clone();
            rng.shuffle(&mut loops);
            s.reorder(choose_adjacent_loops(&loops, rng)?)
        }
        "add_unit_loop" if preserve_unit_loops => s.add_unit_loop(&var).map(drop),
        "add_unit_loop" => s.add_unit_loop(&block).map(drop),
        "loop_partition" => s.loop_partition(&var, &generate_factors(s, rng)).map(drop),
        "merge" => {
            let other = s.get_loops(&rng.choice(s.all_blocks())?).ok()?;
            let depth = block_loops.iter().position(|known| *known == var)?;
            s.merge(&[var.clone(), other.get(depth)?.clone()]).map(drop)
        }
        "parallel" => s.parallel(&var),
        "vectorize" => s.vectorize(innermost),
        "unroll" => s.unroll(&var),
        "bind" => s.bind(&var, choose_item(rng, &["blockIdx.x", "threadIdx.x", "vthread.y"]).parse().ok()?),
        "annotate" => s.annotate(&var, "note", Annotation::List(vec![Annotation::Int(1), Annotation::Float(0.5)])),
        "unannotate" => s.annotate(&block, "note", Annotation::Bool(true)).and_then(|()| s.unannotate(&block, "note")),
        "prefetch" => s.prefetch(&var, &choose_item(rng, &s.buffers()), &var * 16 + 3),
        "compute_at" => s.compute_at(&block, &choose_loop(s.get_consumers(&block).ok()?, s, rng)?, preserve_unit_loops),
        "reverse_compute_at" => {
            s.reverse_compute_at(&block, &choose_loop(s.get_producers(&block).ok()?, s, rng)?, preserve_unit_loops)
        }
        "move_block" => s.move_block(&block, &rng.choice(s.all_loops())?, preserve_unit_loops),
        "simple_compute_at" => s.simple_compute_at(&block, &rng.choice(s.all_loops())?),
        "clone_producer" => s.clone_producer(&block, &choose_loop(s.get_consumers(&block).ok()?, s, rng)?).map(drop),
        "compute_inline" => s.compute_inline(&block),
        "reverse_compute_inline" => s.reverse_compute_inline(&block),
        "cache_read" => s.cache_read(&block, buffer_index, scope).map(drop),
        "cache_write" => s.cache_write(&block, buffer_index, scope).map(drop),
        "set_scope" => s.set_scope(&block, buffer_index, scope),
        "storage_align" => s.storage_align(&block, buffer_index, rng.i64(-2..2), rng.i64(1..9), rng.i64(0..3)),
        "transform_layout" => {
            let map = generate_index_map(s.writes(&block).ok()?.first()?.rank(), rng);
            s.transform_layout(&block, BufferIndex::Write(0), &map, preserve_unit_loops.then_some(7.0))
        }
        "rfactor" => s.rfactor(innermost, rng.i64(-2..2)).map(drop),
        "decompose_reduction" => s.decompose_reduction(&block, &var).map(drop),
        "blockize" => s.blockize(&var).map(drop),
        "tensorize" => {
            s.tensorize(block_loops.last()?, &build_row_intrinsic(s, &block, block_loops.last()?)?).map(drop)
        }
        "sample_perfect_tile" => {
            let tile = s.sample_perfect_tile(&var, rng.usize(2..4), 4, None).ok()?;
            let _ = s.split(&var, &tile.into_iter().map(|factor| Some(factor.into())).collect::<Vec<_>>());
            Ok(())
        }
        "sample_categorical" => s.sample_categorical(&[1, 2, 4], &[0.2, 0.3, 0.5], None).map(drop),
        _ => panic!("no such primitive: {name}"),
    };
    result.ok()
}

fn choose_loop(blocks: Vec<BlockId>, s: &Schedule, rng: &mut Rng) -> Option<Var> {
    let loops = s.get_loops(&rng.choice(blocks)?).ok()?;
    rng.choice(loops)
}

/// Two or more adjacent loops.
fn choose_adjacent_loops<'a>(loops: &'a [Var], rng: &mut Rng) -> Option<&'a [Var]> {
    let start = rng.choice(0..loops.len().saturating_sub(1))?;
    Some(&loops[start..rng.usize(start + 2..=loops.len())])
}

fn generate_factors(s: &Schedule, rng: &mut Rng) -> Vec<Option<Index>> {
    let count = choose_item(rng, &[2, 2, 2, 3]);
    let mut factor = |_| match rng.u8(..30) {
        0 => Some(Index::from(choose_item(rng, &s.func().sizes)).clamp_min(1)),
        _ => Some(choose_item(rng, &[1, 2, 2, 3, 3, 4, 4, 5, 8, 16]).into()),
    };
    let mut factors: Vec<Option<Index>> = (0..count).map(&mut factor).collect();
    match rng.u8(..8) {
        0 => {}
        1 | 2 => factors[rng.usize(..count)] = None,
        _ => factors[0] = None,
    }
    factors
}

fn generate_index_map(rank: usize, rng: &mut Rng) -> IndexMap {
    IndexMap::new(rank, |old| {
        let (mut new, axis, factor) = (old.to_vec(), rng.usize(..rank), rng.i64(2..=4));
        match rng.u8(..6) {
            0 => {}
            1 => new[axis] = &old[axis] * factor + 1,
            2 => new[axis] = &old[axis] + &old[0],
            3 => new[axis] = &old[axis] / factor,
            _ => {
                new[axis] = &old[axis] / factor;
                new.push(&old[axis] % factor);
            }
        }
        rng.shuffle(&mut new);
        new
    })
}

/// The block's expression along one row, where each access is a slice of its buffer's last axis or a single element.
/// The implementation iterates in reverse.
fn build_row_intrinsic(s: &Schedule, block: &BlockId, var: &Var) -> Option<Intrinsic> {
    let (block, extent) = (s.lookup_block(block).ok()?, s.extent(var).ok()?);
    let [Stmt::Store(store)] = &block.body[..] else { return None };
    let row = |map_index: &dyn Fn(&Var) -> Index| {
        let (loop_var, mut bindings) = (Var::new("x"), Vec::<((Buffer, Vec<Index>), Buffer)>::new());
        let mut bind_param = |buffer: &Buffer, indices: &[Index]| {
            let is_varying =
                indices.last().is_some_and(|last| last.substitute(&|axis| block.get_binding(axis)).uses_var(var));
            let access = (buffer.clone(), indices.to_vec());
            let known = bindings.iter().find(|(other, _)| *other == access).map(|(_, param)| param.clone());
            let param = known.unwrap_or_else(|| {
                let length = if is_varying { extent.clone() } else { Index::ONE };
                bindings.push((access, Buffer::new(&format!("P{}", bindings.len()), buffer.dtype(), vec![length])));
                bindings[bindings.len() - 1].1.clone()
            });
            (param, vec![if is_varying { map_index(&loop_var) } else { Index::ZERO }])
        };
        let (buffer, indices) = bind_param(&store.buffer, &store.indices);
        let value = store.value.map_loads(&mut |buffer, load_indices| {
            Some(bind_param(buffer, load_indices)).map(|(param, load_indices)| param.at(load_indices))
        });
        let body =
            vec![Loop::new_serial(loop_var, extent.clone(), vec![Store { buffer, indices, value }.into()]).into()];
        let params = bindings.into_iter().map(|(_, param)| param).collect();
        Func { name: "row".into(), params, sizes: Vec::new(), temps: Vec::new(), annotations: Annotations::new(), body }
    };
    Intrinsic::new("row", row(&|loop_var| loop_var.into()), row(&|loop_var| &extent - 1 - loop_var)).ok()
}
