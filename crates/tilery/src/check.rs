//! Compares an optimized model with the same model computed stage by stage in naive loops.

use std::sync::{Arc, mpsc};

use rustc_hash::FxHashSet;
use serde::Serialize;
use tilery_graph::{Graph, Intermediate, Output};
use tilery_ir::te::sort_topologically;
use tilery_runtime::{Model, Result, Scalar, Tensor, Value};

use crate::compiler::{Compiler, VariantRequest};
use crate::pipeline::Strategy;

/// How far one tensor is from its reference.
#[derive(Clone, Serialize)]
pub struct Comparison {
    pub tensor: String,
    /// The node that gives it, unless it is one of the model's outputs.
    pub node: Option<String>,
    /// See [`compute_relative_error`].
    pub error: f64,
}

pub struct DifferentialCheck<'a> {
    pub compiler: &'a Arc<Compiler>,
    /// Makes a variant that accepts `inputs`.
    pub request: VariantRequest,
    pub inputs: &'a [(&'a str, Value<'a>)],
}

impl DifferentialCheck<'_> {
    /// Compares the outputs of the variant for `request`, and returns the number of intermediate tensors too.
    pub fn compare_outputs(&self, optimized: &Model) -> Result<(Vec<Comparison>, usize)> {
        let unoptimized = self.run_variant(Strategy::Unoptimized, None)?;
        Ok((unoptimized.compare_with(&optimized.run(self.inputs)?), unoptimized.intermediate_count))
    }

    /// Bisects over the first `count` tensors. Making them all outputs at once would undo the fusion under test.
    pub fn find_first_difference(&self, count: usize, tolerance: f64) -> Result<Option<Comparison>> {
        let (mut agreeing, mut differing, mut found) = (0, count + 1, None);
        while agreeing + 1 < differing {
            let middle = agreeing.midpoint(differing);
            let optimized = self.run_variant(self.compiler.get_strategy(), Some(middle))?;
            let comparisons = self.run_variant(Strategy::Unoptimized, Some(middle))?.compare_with(&optimized.outputs);
            match comparisons.into_iter().find(|comparison| comparison.error > tolerance) {
                Some(comparison) => (differing, found) = (middle, Some(comparison)),
                None => agreeing = middle,
            }
        }
        Ok(found)
    }

    /// With `prefix`, the model is truncated after that many tensors.
    fn run_variant(&self, strategy: Strategy, prefix: Option<usize>) -> Result<RunResult> {
        let (sender, receiver) = mpsc::channel();
        let transform_graph = move |graph: &mut Graph| {
            let names = match prefix {
                Some(count) => truncate_graph(graph, count),
                None => graph.outputs.iter().map(|output| (output.name.clone(), None)).collect(),
            };
            _ = sender.send((names, graph.intermediates.len()));
        };
        let program = self
            .compiler
            .compile_transformed_variant(None, self.request.clone(), strategy, transform_graph, None)?
            .program;
        let (names, intermediates) = receiver.recv().expect("a graph that compiled was adapted");
        Ok(RunResult {
            outputs: self.compiler.load_program(program)?.run(self.inputs)?,
            names,
            intermediate_count: intermediates,
        })
    }
}

struct RunResult {
    outputs: Vec<Value<'static>>,
    /// Of each output and its node.
    names: Vec<(String, Option<String>)>,
    intermediate_count: usize,
}

impl RunResult {
    fn compare_with(&self, actual: &[Value]) -> Vec<Comparison> {
        let errors = actual.iter().zip(&self.outputs).map(|(actual, expected)| compute_value_error(actual, expected));
        self.names
            .iter()
            .cloned()
            .zip(errors)
            .map(|((tensor, node), error)| Comparison { tensor, node, error })
            .collect()
    }
}

/// Makes the graph's outputs those of its first `count` tensors that no later one among them reads. Returns their
/// names.
fn truncate_graph(graph: &mut Graph, count: usize) -> Vec<(String, Option<String>)> {
    let (mut read, mut sinks) = (FxHashSet::default(), Vec::<&Intermediate>::new());
    for intermediate in graph.intermediates[..count].iter().rev() {
        if !read.contains(&intermediate.tensor) {
            let upstream =
                sort_topologically(std::slice::from_ref(&intermediate.tensor), |tensor| read.contains(tensor));
            read.extend(upstream);
            sinks.push(intermediate);
        }
    }
    sinks.reverse();
    graph.outputs =
        sinks.iter().map(|end| Output { name: end.name.clone(), value: end.tensor.clone().into() }).collect();
    sinks.iter().map(|end| (end.name.clone(), Some(end.node.to_string()))).collect()
}

pub fn compute_value_error(actual: &Value, expected: &Value) -> f64 {
    let (actual, expected) = (actual.as_tensors(), expected.as_tensors());
    if actual.len() != expected.len() {
        return f64::INFINITY;
    }
    actual.iter().zip(expected).map(|(a, e)| compute_relative_error(a, e)).fold(0.0, f64::max)
}

/// The L2 norm of the difference, over that of `expected`. Infinite if shapes, integers, infinities or NaNs differ.
fn compute_relative_error(actual: &Tensor, expected: &Tensor) -> f64 {
    let (mut difference, mut norm) = (0.0, 0.0);
    let is_exact = |x: Scalar| !x.dtype().is_float() || !x.to_f64().is_finite();
    for (a, e) in actual.iter_elements().zip(expected.iter_elements()) {
        if !is_exact(a) && !is_exact(e) {
            difference += (a.to_f64() - e.to_f64()).powi(2);
            norm += e.to_f64().powi(2);
        } else if a != e && !(a.to_f64().is_nan() && e.to_f64().is_nan()) {
            return f64::INFINITY;
        }
    }
    match difference {
        _ if actual.shape() != expected.shape() => f64::INFINITY,
        0.0 => 0.0,
        _ => (difference / norm).sqrt(),
    }
}
