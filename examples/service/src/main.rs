//! Answers each line of four numbers with three class probabilities.
//!
//!     echo 1 2 3 4 | cargo run --release

use std::error::Error;

use tilery_runtime::{Model, Program, Tensor};

static PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/model.tilery"));

/// Any number of threads may call this at once.
fn classify(model: &Model, request: &str) -> Result<Vec<f32>, Box<dyn Error>> {
    let features = request.split_whitespace().map(str::parse).collect::<Result<Vec<f32>, _>>()?;
    let outputs = model.run(&[("features", Tensor::from_slice(&[1, features.len()], &features)?.into())])?;
    Ok(outputs[0].tensor()?.as_slice()?.to_vec())
}

fn main() -> Result<(), Box<dyn Error>> {
    let model = Model::new(Program::from_bytes(PROGRAM)?)?;
    for request in std::io::stdin().lines() {
        match classify(&model, &request?) {
            Ok(probabilities) => println!("{probabilities:?}"),
            Err(error) => println!("error: {error}"),
        }
    }
    Ok(())
}
