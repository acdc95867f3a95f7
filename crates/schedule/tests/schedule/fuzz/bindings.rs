//! Random schedules with many bound loops, lowered for a GPU and simulated.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use tilery_codegen::Error;
use tilery_ir::{Annotation, Func, Index, Scope, interpret, parse, verify_func};
use tilery_schedule::Schedule;
use tilery_simulator::{InstructionClass, PerformanceCounters};

use super::programs::{self, choose_item};
use super::{apply_random_steps, read_env_setting, steps};
use crate::simulated::SimulatedKernel;
use crate::support::{decode_values, generate_inputs};

const THREADS: [&str; 7] =
    ["threadIdx.x", "threadIdx.x", "threadIdx.x", "threadIdx.y", "threadIdx.y", "threadIdx.z", "vthread.x"];

#[test]
fn random_bindings_preserve_results() {
    let (first_seed, case_count) =
        (read_env_setting("TILERY_FUZZ_SEED", 0), read_env_setting("TILERY_FUZZ_CASES", 150));
    let (mut failed, mut run_count, mut total_counts) = (Vec::new(), 0, PerformanceCounters::default());
    for seed in first_seed..first_seed + case_count {
        let mut rng = Rng::with_seed(seed);
        let script = programs::generate_script(&mut rng);
        let original = parse(&script).unwrap();
        let mut s = Schedule::with_seed(original.clone(), seed);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            if rng.bool() {
                apply_random_steps(&mut s, &mut rng, &mut Default::default());
            }
            (0..rng.usize(4..24)).for_each(|_| _ = apply_gpu_step(&mut s, &mut rng));
            compare_on_gpu(&original, s.func(), &mut rng)
        }));
        match outcome.unwrap_or_else(|_| Err("a panic".into())) {
            Ok(counts) => counts.iter().for_each(|counts| (run_count, _) = (run_count + 1, total_counts += counts)),
            Err(message) => {
                println!("seed {seed}: {message}\n\n{}", s.func());
                failed.push(seed);
            }
        }
    }
    println!("{run_count} of {case_count} schedules ran: {total_counts}");
    assert!(failed.is_empty(), "the seeds {failed:?} fail");
    // The other schedules request invalid scopes or launches, and are rejected.
    assert!(
        run_count >= case_count / 3
            && total_counts.barriers > 0
            && total_counts.get_instruction_count(InstructionClass::Shuffle) > 0
    );
}

fn apply_gpu_step(s: &mut Schedule, rng: &mut Rng) -> Option<()> {
    let block = rng.choice(s.all_blocks())?;
    let loops = s.get_loops(&block).ok()?;
    let (var, thread) = (rng.choice(&loops)?, choose_item(rng, &THREADS).parse().ok()?);
    match rng.u8(..12) {
        0 | 1 => s.bind(&loops[0], choose_item(rng, &["blockIdx.x", "blockIdx.y"]).parse().ok()?).ok(),
        2 if s.extent(var).ok()?.as_const().is_some() => s.bind(var, thread).ok(),
        2..=6 => {
            let parts = s.split(var, &[None, Some(Index::from(choose_item(rng, &[2, 2, 3, 4, 4, 8, 32])))]).ok()?;
            s.bind(&parts[1], thread).ok()
        }
        7 | 8 => {
            let copy = s.cache_read(&block, 0, Scope::Shared).ok()?;
            s.compute_at(&copy, var, true).ok()?;
            s.annotate(var, "pipeline_stages", Annotation::Int(rng.i64(1..4))).ok()?;
            let parts = s.split(s.get_loops(&copy).ok()?.last()?, &[None, Some(Index::from(4))]).ok()?;
            s.bind(&parts[1], thread).ok()
        }
        _ => steps::try_random_step(
            choose_item(rng, &["compute_at", "compute_at", "reverse_compute_at", "reorder", "merge", "fuse"]),
            s,
            rng,
        ),
    }
}

/// `None` if the schedule cannot be built.
fn compare_on_gpu(original: &Func, scheduled: &Func, rng: &mut Rng) -> Result<Option<PerformanceCounters>, String> {
    let simulated = match verify_func(scheduled).map(|()| SimulatedKernel::compile(scheduled)) {
        Ok(Ok(simulated)) => simulated,
        Err(_) | Ok(Err(Error::Schedule(_))) => return Ok(None),
        Ok(Err(error)) => return Err(error.to_string()),
    };
    let mut total_counts = PerformanceCounters::default();
    for sizes in [[rng.i64(1..40), rng.i64(1..6)], [rng.i64(0..3), rng.i64(0..3)]] {
        let inputs = generate_inputs(original, &sizes, rng);
        let mut expected = inputs.clone();
        if interpret(original, &mut expected, &sizes).is_ok() {
            let (actual, counts) =
                simulated.run(&inputs, &sizes).map_err(|trap| format!("at sizes {sizes:?}, {trap}"))?;
            if decode_values(original, &actual) != decode_values(original, &expected) {
                return Err(format!("at sizes {sizes:?}, the GPU gives other results"));
            }
            total_counts += &counts;
        }
    }
    Ok(Some(total_counts))
}
