//! Typical hand-written GPU schedules.

use fastrand::Rng;
use tilery_ir::{Annotation, DType, Func, Scope, Var, interpret, parse, verify_func};
use tilery_schedule::{Intrinsic, Schedule};
use tilery_simulator::{InstructionClass, PerformanceCounters};

use crate::simulated::SimulatedKernel;
use crate::support::{
    build_staged_script, clone_vars, decode_values, find_block, generate_inputs, get_innermost_loops, is_replayable,
    parse_schedule, split_loop,
};

fn bind_threads(s: &mut Schedule, bindings: &[(&Var, &str)]) {
    bindings.iter().for_each(|(var, axis)| s.bind(var, axis.parse().unwrap()).unwrap());
}

/// Checks the scheduled function on the GPU against the original in the interpreter.
fn check_on_gpu(original: &Func, scheduled: &Func, sizes: &[i64]) -> PerformanceCounters {
    verify_func(scheduled).unwrap_or_else(|error| panic!("{error}"));
    let mut arrays = generate_inputs(original, sizes, &mut Rng::with_seed(0));
    let simulated = SimulatedKernel::compile(scheduled).unwrap_or_else(|error| panic!("{error}\n{scheduled}"));
    let (actual, counts) = simulated.run(&arrays, sizes).unwrap_or_else(|trap| panic!("{trap}\n{scheduled}"));
    interpret(original, &mut arrays, sizes).unwrap();
    assert!(decode_values(original, &actual) == decode_values(original, &arrays), "{scheduled}");
    counts
}

fn get_compile_error(func: &Func) -> String {
    SimulatedKernel::compile(func).err().expect("a refusal").to_string()
}

fn build_matmul(rows: i64, reduction_extent: i64, columns: i64) -> (Func, Schedule) {
    let params = format!(
        "A: T.Buffer(({rows}, {reduction_extent})), B: T.Buffer(({reduction_extent}, {columns})), C: T.Buffer(({rows}, {columns}))"
    );
    parse_schedule(&build_staged_script(
        &params,
        &[],
        &[(
            "C",
            "SSR",
            &format!("{rows}, {columns}, {reduction_extent}"),
            "C[i, j] = 0.0; C[i, j] += A[i, k] * B[k, j]",
        )],
    ))
}

#[test]
fn shared_tiles_are_fetched_once_per_thread_block() {
    for (rows, reduction_extent, columns, stages) in [(64, 24, 32, 1), (45, 19, 70, 1), (64, 40, 32, 3)] {
        let (func, mut s) = build_matmul(rows, reduction_extent, columns);
        let (c, [i, j, k]) = (find_block(&s, "C"), get_innermost_loops(&s, "C"));
        let ([by, vy, ty, i], [bx, vx, tx, j]) =
            (split_loop(&mut s, &i, [0, 2, 8, 2]), split_loop(&mut s, &j, [0, 2, 8, 2]));
        let [step, k] = split_loop(&mut s, &k, [0, 8]);
        s.reorder(&clone_vars(&[&by, &bx, &vy, &vx, &ty, &tx, &step, &k, &i, &j])).unwrap();
        bind_threads(&mut s, &[(&by, "blockIdx.y"), (&bx, "blockIdx.x"), (&vy, "vthread.y"), (&vx, "vthread.x")]);
        bind_threads(&mut s, &[(&ty, "threadIdx.y"), (&tx, "threadIdx.x")]);
        let write_back = s.cache_write(&c, 0, Scope::Local).unwrap();
        s.reverse_compute_at(&write_back, &tx, false).unwrap();
        for operand in 0..2 {
            let tile = s.cache_read(&c, operand, Scope::Shared).unwrap();
            let local_copy = s.cache_read(&c, operand, Scope::Local).unwrap();
            s.compute_at(&local_copy, &k, false).unwrap();
            s.compute_at(&tile, &step, true).unwrap();
            let tile_loops = s.get_loops(&tile).unwrap();
            let fused = s.fuse(&tile_loops[tile_loops.len() - 2..]).unwrap();
            let [_, y, x] = split_loop(&mut s, &fused, [0, 8, 8]);
            bind_threads(&mut s, &[(&y, "threadIdx.y"), (&x, "threadIdx.x")]);
        }
        s.annotate(&step, "pipeline_stages", Annotation::Int(stages)).unwrap();
        let counts = check_on_gpu(&func, s.func(), &[]);
        assert_eq!(counts.get_instruction_count(InstructionClass::Local), 0, "{counts}");
        if rows % 32 == 0 {
            let (blocks, steps) = ((rows / 32 * columns / 32) as u64, reduction_extent as u64 / 8);
            assert_eq!(counts.global_bytes, blocks * 4 * (steps * 2 * 8 * 32 + 32 * 32), "{counts}");
            assert_eq!(counts.barriers, blocks * steps * if stages > 1 { 1 } else { 2 });
            assert_eq!(counts.get_instruction_count(InstructionClass::AsyncCopy) > 0, stages > 1);
        }
    }
}

#[test]
fn fused_tiling_levels_bind_to_gpu_axes() {
    let (func, mut s) = build_matmul(37, 13, 21);
    let (c, [i, j, k]) = (find_block(&s, "C"), get_innermost_loops(&s, "C"));
    let [rows, columns] = [i, j].map(|var| split_loop(&mut s, &var, [0, 2, 4, 2]));
    s.reorder(&clone_vars(&[
        &rows[0],
        &columns[0],
        &rows[1],
        &columns[1],
        &rows[2],
        &columns[2],
        &k,
        &rows[3],
        &columns[3],
    ]))
    .unwrap();
    let [blocks, virtual_threads, threads] =
        [0, 1, 2].map(|level| s.fuse(&clone_vars(&[&rows[level], &columns[level]])).unwrap());
    bind_threads(&mut s, &[(&blocks, "blockIdx.x"), (&virtual_threads, "vthread.x"), (&threads, "threadIdx.x")]);
    let write_back = s.cache_write(&c, 0, Scope::Local).unwrap();
    s.reverse_compute_at(&write_back, &threads, true).unwrap();
    assert_eq!(check_on_gpu(&func, s.func(), &[]).get_instruction_count(InstructionClass::Local), 0);
}

#[test]
fn cross_thread_reduction_is_correct_for_any_thread_count() {
    for (thread_count, rows_per_block, axes) in [1, 2, 3, 7, 16, 24, 32, 33, 48, 64, 100, 1000]
        .into_iter()
        .flat_map(|n| {
            [
                (n, 1, ["threadIdx.x", "threadIdx.y"]),
                (n, 3, ["threadIdx.x", "threadIdx.y"]),
                (n, 4, ["threadIdx.y", "threadIdx.x"]),
            ]
        })
        .filter(|(thread_count, rows, _)| thread_count * rows <= 1024)
    {
        let stage = ("B", "SR", "5, n", "B[i] = 1.0; B[i] += A[i, j]");
        let (func, mut s) = parse_schedule(&build_staged_script("A: T.Buffer((5, n)), B: T.Buffer(5)", &[], &[stage]));
        let [i, j] = get_innermost_loops(&s, "B");
        let ([blocks, rows], [_, reduction_loop]) =
            (split_loop(&mut s, &i, [0, rows_per_block]), split_loop(&mut s, &j, [0, thread_count]));
        bind_threads(&mut s, &[(&blocks, "blockIdx.x"), (&rows, axes[1]), (&reduction_loop, axes[0])]);
        let counts = check_on_gpu(&func, s.func(), &[131]);
        if axes[0] == "threadIdx.x" && rows_per_block == 1 {
            assert_eq!(
                counts.get_instruction_count(InstructionClass::Shuffle) > 0,
                [2, 16, 24, 32, 64].contains(&thread_count),
                "{thread_count}"
            );
        }
    }
}

#[test]
fn partial_sums_in_registers_are_combined_across_threads() {
    let stage = ("B", "SRR", "6, 12, 9", "B[i] = 0.0; B[i] += A[i, j, k]");
    let (func, mut s) = parse_schedule(&build_staged_script("A: T.Buffer((6, 12, 9)), B: T.Buffer(6)", &[], &[stage]));
    let [i, j, _] = get_innermost_loops(&s, "B");
    let partial = s.rfactor(&j, 0).unwrap();
    s.set_scope(&partial, 0, Scope::Local).unwrap();
    let [threads, _] = split_loop(&mut s, &j, [4, 0]);
    bind_threads(&mut s, &[(&i, "blockIdx.x"), (&threads, "threadIdx.x")]);
    assert!(get_compile_error(s.func()).contains("B_rf is local"));
    s.reverse_compute_at(&find_block(&s, "B"), &threads, false).unwrap();
    let counts = check_on_gpu(&func, s.func(), &[]);
    assert_eq!((counts.launches, counts.get_instruction_count(InstructionClass::Shuffle)), (1, 6 * 2));
}

#[test]
fn sibling_nests_with_shared_buffer_use_one_launch() {
    let stages = [("B", "SS", "7, 40", "B[i, j] = A[i, j] * 2.0"), ("C", "SR", "5, 40", "C[i] = 0.0; C[i] += B[i, j]")];
    let (func, mut s) =
        parse_schedule(&build_staged_script("A: T.Buffer((7, 40)), C: T.Buffer(5)", &["B: (7, 40)"], &stages));
    let ([i, j], [row, reduction_loop]) = (get_innermost_loops(&s, "B"), get_innermost_loops(&s, "C"));
    let [_, reduction_loop] = split_loop(&mut s, &reduction_loop, [0, 8]);
    bind_threads(
        &mut s,
        &[(&i, "blockIdx.x"), (&j, "threadIdx.x"), (&row, "blockIdx.x"), (&reduction_loop, "threadIdx.x")],
    );
    assert_eq!(check_on_gpu(&func, s.func(), &[]).launches, 2);
    s.set_scope(&find_block(&s, "B"), 0, Scope::Shared).unwrap();
    assert_eq!(check_on_gpu(&func, s.func(), &[]).launches, 1);
    s.set_scope(&find_block(&s, "B"), 0, Scope::Local).unwrap();
    assert!(get_compile_error(s.func()).contains("one thread may read or write an element that another holds"));
}

#[test]
fn outer_serial_loop_repeats_launch() {
    let func = parse(
        "def f(A: T.Buffer((n, 70))):\n for t in range(n - 1):\n  for b in T.thread_binding(7, thread='blockIdx.x'):\n   \
         for x in T.thread_binding(10, thread='threadIdx.x'):\n    A[t + 1, b * 10 + x] += A[t, 69 - b * 10 - x]",
    );
    assert_eq!(check_on_gpu(func.as_ref().unwrap(), func.as_ref().unwrap(), &[5]).launches, 4);
}

#[test]
fn tensorize_emits_tensor_core_instructions() {
    for (operand, accumulator, reduction_extent) in [
        (DType::F16, DType::F32, 16),
        (DType::BF16, DType::F32, 16),
        (DType::F32, DType::F32, 8),
        (DType::I8, DType::I32, 32),
    ] {
        let params = format!(
            "A: T.Buffer((32, 64), '{operand}'), B: T.Buffer((24, 64), '{operand}'), C: T.Buffer((32, 24), '{accumulator}')"
        );
        let body = format!(
            "C[i, j] = T.{accumulator}(0); C[i, j] += T.Cast('{accumulator}', A[i, k]) * T.Cast('{accumulator}', B[j, k])"
        );
        let (func, mut s) = parse_schedule(&build_staged_script(&params, &[], &[("C", "SSR", "32, 24, 64", &body)]));
        let (c, [i, j, k]) = (find_block(&s, "C"), get_innermost_loops(&s, "C"));
        let ([warp, i], [tile, j], [step, k]) = (
            split_loop(&mut s, &i, [0, 16]),
            split_loop(&mut s, &j, [0, 8]),
            split_loop(&mut s, &k, [0, reduction_extent]),
        );
        s.reorder(&clone_vars(&[&tile, &warp, &step, &i, &j, &k])).unwrap();
        let write_back = s.cache_write(&c, 0, Scope::Accumulator).unwrap();
        s.reverse_compute_at(&write_back, &warp, false).unwrap();
        let mut unstaged = s.clone();
        for operand in 0..2 {
            let fragment = s.cache_read(&c, operand, Scope::Fragment).unwrap();
            s.compute_at(&fragment, &step, false).unwrap();
        }
        for s in [&mut s, &mut unstaged] {
            s.decompose_reduction(&c, &step).unwrap();
            s.tensorize(&i, &Intrinsic::matrix_product(operand).unwrap()).unwrap();
            bind_threads(s, &[(&tile, "blockIdx.x"), (&warp, "threadIdx.y")]);
        }
        assert_eq!(
            check_on_gpu(&func, s.func(), &[]).get_instruction_count(InstructionClass::Matrix),
            2 * 3 * 64 / reduction_extent as u64
        );
        assert!(is_replayable(&func, &s).unwrap());
        assert!(get_compile_error(unstaged.func()).contains("needs operands of scope fragment"));
    }
}

#[test]
fn build_rejects_launches_above_limits() {
    let (_, mut s) = build_matmul(64, 512, 64);
    let [i, j, _] = get_innermost_loops(&s, "C");
    let mut oversized = s.clone();
    bind_threads(&mut oversized, &[(&i, "threadIdx.y"), (&j, "threadIdx.x")]);
    assert!(get_compile_error(oversized.func()).contains("64×64×1 threads in a block, but the limit is 1024"));
    bind_threads(&mut s, &[(&i, "blockIdx.x"), (&j, "threadIdx.x")]);
    let tile = s.cache_read(&find_block(&s, "C"), 1, Scope::Shared).unwrap();
    assert!(get_compile_error(s.func()).contains("may pass between GPU blocks"));
    s.compute_at(&tile, &i, false).unwrap();
    assert!(get_compile_error(s.func()).contains("131072 bytes of shared memory for a block, but the limit is 101376"));

    let (_, mut s) = parse_schedule(&build_staged_script("A: T.Buffer(n)", &[], &[("A", "S", "n", "A[i] = 1.0")]));
    let [i] = get_innermost_loops(&s, "A");
    bind_threads(&mut s, &[(&i, "threadIdx.x")]);
    assert!(get_compile_error(s.func()).contains("its extent n has no constant bound"));
}
