//! Small kernels, written in PTX. Expected values come from the PTX ISA.

mod arithmetic;
mod counters;
mod matrices;
mod steps;
mod threads;
mod traps;

use tilery_simulator::{Device, Module, Options, PerformanceCounters, Trap};

const MEMORY_BYTES: usize = 4096;

/// `%t` is the thread and `%b` the block. `%in`, `%out` and `%s` are the addresses of two buffers and of shared memory,
/// and `%my_in`, `%my_out` and `%my_s` those of the thread's word in each.
fn build_ptx(body: &str) -> String {
    format!(
        ".version 8.0
        .target sm_90
        .address_size 64
        .extern .shared .align 16 .b8 memory[];
        .global .align 4 .b8 table[8] = {{1, 0, 0, 0, 2}};
        .const .align 4 .u32 primes[3] = {{2, 3, 5}};
        .visible .entry test(.param .u64 .ptr .global .align 16 in, .param .u64 out) {{
            .local .align 4 .b8 depot[16];
            .reg .pred %p<4>;
            .reg .b16 %h<4>;
            .reg .b32 %t, %b, %s, %my_s, %r<16>;
            .reg .b64 %in, %out, %my_in, %my_out, %d<4>;
            mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x;
            ld.param.b64 %in, [in]; ld.param.b64 %out, [out]; mov.u32 %s, memory;
            mad.wide.u32 %my_in, %t, 4, %in; mad.wide.u32 %my_out, %t, 4, %out; mad.lo.s32 %my_s, %t, 4, %s;
            {body}
        }}"
    )
}

fn launch_with_input(
    options: Options,
    body: &str,
    blocks: u32,
    threads: u32,
    input: &[u32],
) -> Result<(Vec<u32>, PerformanceCounters), Trap> {
    let module = Module::parse(&build_ptx(body)).unwrap_or_else(|error| panic!("{error}, in {body}"));
    let mut device = Device::new(options);
    let input = device.upload(&input.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
    let output = device.allocate(MEMORY_BYTES);
    let counters = device.launch_kernel(&module, "test", blocks, threads, MEMORY_BYTES as u32, &[input, output])?;
    let mut bytes = [0; MEMORY_BYTES];
    device.read_memory(output, &mut bytes)?;
    Ok((bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect(), counters))
}

/// Launches `body` with an input whose words count from 0 to 1023.
fn run_kernel(body: &str, blocks: u32, threads: u32) -> Result<(Vec<u32>, PerformanceCounters), Trap> {
    launch_with_input(Options::default(), body, blocks, threads, &(0..1024).collect::<Vec<_>>())
}

/// Asserts the final value of `%r0` in each thread of one block.
#[track_caller]
fn assert_thread_results(body: &str, threads: u32, expected: impl Fn(u32) -> u32) {
    let result = run_kernel(&format!("{body} st.global.b32 [%my_out], %r0;"), 1, threads);
    let (words, _) = result.unwrap_or_else(|trap| panic!("{trap}"));
    assert_eq!(words[..threads as usize], (0..threads).map(expected).collect::<Vec<_>>(), "{body}");
}
