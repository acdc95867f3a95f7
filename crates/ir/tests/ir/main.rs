//! Tests of the IR through its public interface.

mod interpreter;
mod math;
mod script;
mod verify;

use tilery_ir::{Func, Scalar, Trap, interpret, parse};

/// How many cases a seeded test runs.
fn get_case_count(default_count: usize) -> usize {
    std::env::var("TILERY_FUZZ_CASES")
        .map_or(default_count, |count| count.parse().expect("TILERY_FUZZ_CASES is a number"))
}

/// The script of a function with these lines, over `A`, `I` and `B` of four elements, with a temporary `W`.
fn build_script(body: &str) -> String {
    let head = "def f(A: T.Buffer(4), I: T.Buffer(4, 'int32'), B: T.Buffer(4)):\n W = T.alloc_buffer(4)\n";
    body.lines().fold(head.into(), |text, line| text + " " + line + "\n")
}

fn parse_kernel(body: &str) -> Func {
    parse(&build_script(body)).unwrap_or_else(|error| panic!("{error}"))
}

/// The last parameter after a run on these elements.
fn interpret_func(func: &Func, elements: &[&[f64]], sizes: &[i64]) -> Result<Vec<f64>, Trap> {
    let mut buffers = Vec::new();
    for (param, values) in func.params.iter().zip(elements) {
        let bytes = |value: &f64| Scalar::from_f64(param.dtype(), *value).bits().to_le_bytes();
        buffers.push(
            values
                .iter()
                .flat_map(|element_value| bytes(element_value).into_iter().take(param.dtype().byte_width()))
                .collect::<Vec<u8>>(),
        );
    }
    interpret(func, &mut buffers, sizes)?;
    let (dtype, last) = (func.params.last().unwrap().dtype(), buffers.last().unwrap());
    Ok(last.chunks(dtype.byte_width()).map(|element| Scalar::read_element(dtype, element, 0).to_f64()).collect())
}

/// `B` after `parse_kernel(body)` has run.
fn run_kernel(body: &str) -> Result<Vec<f64>, Trap> {
    interpret_func(&parse_kernel(body), &[&[1.0, 2.0, 3.0, 4.0], &[3.0, 0.0, -1.0, 4.0], &[0.0; 4]], &[])
}
