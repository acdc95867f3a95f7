//! Measures the roofline of this machine: its peak FLOP/s and memory read bandwidth.

use std::arch::asm;
use std::hint::black_box;
use std::sync::Barrier;
use std::time::Instant;

use tilery_base::{DType, Isa, Target};

use crate::os::Pages;
use crate::{Result, check_target};

const TRIAL_COUNT: usize = 8;

/// Float32 operations per second, counting a multiply-add as two, on the target's threads together.
pub fn measure_peak_flops(target: &Target) -> Result<f64> {
    const ITERATION_COUNT: u64 = 1_000_000;
    check_target(target)?;
    // SAFETY: the processor has the target's instructions.
    let benchmark = |_| unsafe { run_fma_loop(target.isa, ITERATION_COUNT) } as f64 * (2 * target.get_lane_count(DType::F32)) as f64;
    Ok(measure_max_throughput(target.threads, benchmark))
}

/// Bytes per second from main memory.
pub fn measure_memory_bandwidth(threads: usize) -> Result<f64> {
    const BYTES: usize = 512 << 20;
    let mut memory = Pages::new(BYTES)?;
    memory.fill(1);
    let parts: Vec<&[u8]> = memory.chunks(BYTES.div_ceil(threads)).collect();
    // One byte of each cache line fetches it.
    let read = |part: &[u8]| black_box(part.iter().step_by(64).fold(0, |all, byte| all | byte));
    Ok(measure_max_throughput(threads, |thread| {
        read(black_box(parts[thread]));
        parts[thread].len() as f64
    }))
}

/// Runs `benchmark`, which returns its operation count, on all threads at once. Returns the maximum rate.
fn measure_max_throughput(threads: usize, benchmark: impl Fn(usize) -> f64 + Sync) -> f64 {
    let barrier = Barrier::new(threads);
    let run_trials = |thread| {
        [(); TRIAL_COUNT].map(|()| {
            barrier.wait();
            let start = Instant::now();
            (start, benchmark(thread), Instant::now())
        })
    };
    let results: Vec<_> = std::thread::scope(|scope| {
        let handles: Vec<_> = (0..threads).map(|thread| scope.spawn(move || run_trials(thread))).collect();
        handles.into_iter().map(|thread| thread.join().expect("the benchmark does not panic")).collect()
    });
    let rate = |trial: usize| {
        let parts = || results.iter().map(|result| result[trial]);
        let elapsed = parts().map(|part| part.2).max()? - parts().map(|part| part.0).min()?;
        Some(parts().map(|part| part.1).sum::<f64>() / elapsed.as_secs_f64())
    };
    (0..TRIAL_COUNT).filter_map(rate).fold(0.0, f64::max)
}

/// Runs independent vector multiply-adds, and returns how many.
///
/// # Safety
/// The processor has `isa`.
#[cfg(target_arch = "x86_64")]
unsafe fn run_fma_loop(isa: Isa, iteration_count: u64) -> u64 {
    macro_rules! run_on {
        ($register:literal) => {
            asm!(
                "vzeroall",
                "2:",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11",
                concat!("vfmadd231ps ", $register, "\\n, ", $register, "14, ", $register, "15"),
                ".endr",
                "dec rcx",
                "jnz 2b",
                "vzeroupper",
                inout("rcx") iteration_count => _,
                clobber_abi("C"),
            )
        };
    }
    // SAFETY: the loop touches only registers that it declares.
    unsafe { if isa == Isa::Avx512 { run_on!("zmm") } else { run_on!("ymm") } }
    iteration_count * 12
}

/// As on x86-64.
#[cfg(target_arch = "aarch64")]
unsafe fn run_fma_loop(_: Isa, iteration_count: u64) -> u64 {
    // SAFETY: the loop touches only registers that it declares.
    unsafe {
        asm!(
            "movi v0.4s, #0",
            "2:",
            ".irp n, 1, 2, 3, 4, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31",
            "fmla v\\n\\().4s, v0.4s, v0.4s",
            ".endr",
            "subs x9, x9, #1",
            "b.ne 2b",
            inout("x9") iteration_count => _,
            clobber_abi("C"),
        )
    }
    iteration_count * 20
}
