//! The differential fuzzer: random steps on random programs must change no result, interpreted or native.
//!
//! `TILERY_FUZZ_CASES` sets the number of schedules, and `TILERY_FUZZ_SEED` the seed of the first. Compiling takes most
//! of the time, so `TILERY_FUZZ_NATIVE_EVERY=n` compiles only every nth schedule.

mod bindings;
pub mod native;
mod programs;
mod steps;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use tilery_ir::{Func, interpret, parse, structural_equal, verify_func};
use tilery_schedule::Schedule;

use crate::support::{
    build_staged_script, decode_values, find_block, generate_inputs, get_innermost_loops, is_replayable, parse_schedule,
};

use native::NativeKernel;
use steps::PRIMITIVES;

fn read_env_setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

#[test]
fn random_schedules_preserve_results() {
    let (first_seed, case_count) =
        (read_env_setting("TILERY_FUZZ_SEED", 0), read_env_setting("TILERY_FUZZ_CASES", 500));
    let mut accepted: BTreeMap<&str, u64> = PRIMITIVES.iter().map(|(name, _)| (*name, 0)).collect();
    let native_every = read_env_setting("TILERY_FUZZ_NATIVE_EVERY", 1);
    let (mut failed, mut unproved) = (Vec::new(), Vec::new());
    for seed in first_seed..first_seed + case_count {
        // Invalid native code can crash the process, and then the last line names the case.
        println!("case {seed}");
        let mut rng = Rng::with_seed(seed);
        let script = programs::generate_script(&mut rng);
        let original = parse(&script).unwrap_or_else(|error| panic!("{error}\n{script}"));
        let mut s = Schedule::with_seed(original.clone(), seed);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            apply_random_steps(&mut s, &mut rng, &mut accepted);
            let is_valid = verify_func(&original).is_ok();
            unproved.extend(verify_func(s.func()).err().filter(|_| is_valid).map(|invalid| (seed, invalid.reason)));
            compare_with_original(&original, &s, is_valid && seed % native_every == 0, &mut rng)
        }));
        if let Err(message) = outcome.unwrap_or_else(|_| Err("a panic".into())) {
            println!("seed {seed}: {message}\n\n{script}\n{}\n{}", s.trace(), s.func());
            failed.push(seed);
        }
    }
    println!("{case_count} schedules; steps accepted: {accepted:?}; right, but refused at build: {unproved:?}");
    assert!(failed.is_empty(), "the seeds {failed:?} fail");
    // The bounds prover is incomplete for products of sizes, so a correct schedule is occasionally rejected at build.
    assert!(unproved.len() as u64 <= case_count / 2000, "too many schedules do not verify");
    assert!(accepted.values().all(|count| *count >= case_count / 100), "some primitive is almost always refused");
}

#[test]
fn unit_parallel_loop_keeps_scratch_memory() {
    let stages = [("B", "S", "n", "B[i] = A[i] * 2.0"), ("C", "S", "n", "C[i] = B[n - 1 - i]")];
    let (func, mut s) = parse_schedule(&build_staged_script("A: T.Buffer(n), C: T.Buffer(n)", &["B: n"], &stages));
    let [i] = get_innermost_loops(&s, "C");
    let task = s.add_unit_loop(&i).unwrap();
    s.compute_at(&find_block(&s, "B"), &task, false).unwrap();
    s.parallel(&task).unwrap();
    let mut arrays = generate_inputs(&func, &[5000], &mut Rng::with_seed(0));
    let native = NativeKernel::compile(s.func()).unwrap().run(&arrays, &[5000]).unwrap();
    interpret(&func, &mut arrays, &[5000]).unwrap();
    assert!(native == arrays);
}

fn apply_random_steps(s: &mut Schedule, rng: &mut Rng, accepted: &mut BTreeMap<&str, u64>) {
    let weighted: Vec<&str> = PRIMITIVES.iter().flat_map(|(name, weight)| vec![*name; *weight]).collect();
    for _ in 0..rng.usize(4..24) {
        let name = programs::choose_item(rng, &weighted);
        if steps::try_random_step(name, s, rng).is_some() {
            accepted.entry(name).and_modify(|count| *count += 1);
        }
    }
}

fn compare_with_original(original: &Func, s: &Schedule, compiles: bool, rng: &mut Rng) -> Result<(), String> {
    let scheduled = s.func();
    let native = compiles.then(|| NativeKernel::compile(scheduled)).transpose()?;
    for sizes in [[rng.i64(1..10), rng.i64(1..6)], [rng.i64(0..3), rng.i64(0..3)]] {
        let inputs = generate_inputs(original, &sizes, rng);
        let mut expected = inputs.clone();
        // An empty reduction leaves a temporary uninitialized, and a program that then reads it is undefined.
        if interpret(original, &mut expected, &sizes).is_err() {
            continue;
        }
        let mut actual = inputs.clone();
        interpret(scheduled, &mut actual, &sizes).map_err(|trap| format!("at sizes {sizes:?}, {trap}"))?;
        if decode_values(original, &actual) != decode_values(original, &expected) {
            return Err(format!("at sizes {sizes:?}, the interpreter gives other results"));
        }
        if let Some(native) = &native
            && decode_values(original, &native.run(&inputs, &sizes)?) != decode_values(original, &expected)
        {
            return Err(format!("at sizes {sizes:?}, native code gives other results"));
        }
    }
    let reparsed = parse(&scheduled.to_string()).map_err(|error| format!("the result does not parse: {error}"))?;
    if !structural_equal(&reparsed, scheduled) {
        return Err("printing and parsing changes the result".into());
    }
    match is_replayable(original, s) {
        Ok(true) => Ok(()),
        Ok(false) => Err("the trace replays to another function".into()),
        Err(error) => Err(format!("the trace does not replay: {error}")),
    }
}

#[test]
fn divisor_that_depends_on_outer_loop_compiles() {
    let (func, s) = parse_schedule(
        "def f(A: T.Buffer((n, n, n)), S: T.Buffer((n, n))):\n for i in range(n):\n  for x in range(n * (i + 1)):\n   \
         S[i, x // (i + 1)] += A[i, x // (i + 1), x % (i + 1)]",
    );
    let inputs = generate_inputs(&func, &[5], &mut Rng::with_seed(0));
    let mut expected = inputs.clone();
    interpret(&func, &mut expected, &[5]).unwrap();
    let actual = NativeKernel::compile(s.func()).unwrap().run(&inputs, &[5]).unwrap();
    assert_eq!(decode_values(&func, &actual), decode_values(&func, &expected));
}
