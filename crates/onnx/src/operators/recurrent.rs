//! RNN, GRU and LSTM. The inputs of all steps are multiplied at once, and only the recurrence is a loop.

use tilery_graph::{Error, Result};
use tilery_ir::te::Tensor;
use tilery_ir::{BinaryOp, DType, Expr, Index};
use tilery_ops::shape::{self, ensure_float, ensure_integer, ensure_same_type, require_shape};
use tilery_ops::{self as ops, Gemm, ensure};

use super::activation::{Activation, lookup_activation};
use super::control::{reverse_if, scan_first_axes};
use super::{Operator, define_multi_output_op};
use crate::node::Node;

pub const OPERATORS: &[Operator] = &[
    define_multi_output_op(
        "RNN",
        7,
        "activation_alpha activation_beta activations clip direction hidden_size layout",
        |n| import_recurrent(n, Cell::Rnn),
    ),
    define_multi_output_op(
        "GRU",
        7,
        "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset",
        |n| import_recurrent(n, Cell::Gru { linear_before_reset: n.get_attribute_or("linear_before_reset", false)? }),
    ),
    define_multi_output_op(
        "LSTM",
        7,
        "activation_alpha activation_beta activations clip direction hidden_size input_forget layout",
        |n| import_recurrent(n, Cell::Lstm { coupled: n.get_attribute_or("input_forget", false)? }),
    ),
];

#[derive(Clone, Copy)]
enum Cell {
    Rnn,
    Gru {
        linear_before_reset: bool,
    },
    /// If `coupled`, the forget gate is one minus the input gate.
    Lstm {
        coupled: bool,
    },
}

/// The activations of all directions.
fn read_activations(node: &Node, defaults: &[&'static str], directions: usize) -> Result<Vec<Activation>> {
    let names = node.get_attribute_or("activations", defaults.repeat(directions))?;
    ensure!(names.len() >= defaults.len() * directions, "there must be {} activations", defaults.len() * directions);
    let mut alphas = node.get_attribute_or("activation_alpha", Vec::<f64>::new())?.into_iter();
    let mut betas = node.get_attribute_or("activation_beta", Vec::<f64>::new())?.into_iter();
    names.iter().map(|name| lookup_activation(name, &mut alphas, &mut betas)).collect()
}

/// What one direction's steps share.
struct Recurrence<'a> {
    node: &'a Node<'a>,
    cell: Cell,
    hidden: Index,
    /// `[gates * hidden, hidden]`.
    weights: Tensor,
    /// Added to the result of the matmul with `weights`.
    bias: Option<Tensor>,
    peepholes: Option<Tensor>,
    activations: &'a [Activation],
    clip: Option<f64>,
}

impl Recurrence<'_> {
    /// The parts of `x` along `axis` that are these multiples of the hidden size long.
    fn split_gates<const N: usize>(&self, x: &Tensor, gates: [i64; N], axis: i64) -> Result<[Tensor; N]> {
        let parts = ops::split(self.node, x, &gates.map(|count| &self.hidden * count), axis)?;
        Ok(std::array::from_fn(|part| parts[part].clone()))
    }

    fn apply_linear(&self, state: &Tensor, weights: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        Ok(ops::gemm(self.node, state, weights, bias, Gemm { transpose_b: true, ..Gemm::default() })?)
    }

    fn apply_gate_activation(&self, activation: usize, x: Expr) -> Expr {
        self.activations[activation](self.clip.iter().fold(x, |x, &limit| x.max(-limit).min(limit)))
    }

    /// The next states, from the last ones and this step's input times its weights.
    fn build_step(&self, projected: &Tensor, states: &[Tensor]) -> Result<Vec<Tensor>> {
        let node = self.node;
        let all_gates = || {
            Ok::<_, Error>(ops::binary(
                node,
                BinaryOp::Add,
                projected,
                &self.apply_linear(&states[0], &self.weights, self.bias.as_ref())?,
            )?)
        };
        match self.cell {
            Cell::Rnn => Ok(vec![ops::map("hidden", &all_gates()?, |x| self.apply_gate_activation(0, x))]),
            Cell::Gru { linear_before_reset } => {
                Ok(vec![self.build_gru_step(projected, &states[0], linear_before_reset)?])
            }
            Cell::Lstm { coupled } => self.build_lstm_step(&all_gates()?, &states[1], coupled),
        }
    }

    fn build_gru_step(&self, projected: &Tensor, hidden: &Tensor, linear_before_reset: bool) -> Result<Tensor> {
        let node = self.node;
        let [gate_inputs, candidate_input] = self.split_gates(projected, [2, 1], 1)?;
        let [gate_weights, candidate_weights] = self.split_gates(&self.weights, [2, 1], 0)?;
        let [gate_bias, candidate_bias] = self
            .bias
            .as_ref()
            .map(|bias| self.split_gates(bias, [2, 1], 0))
            .transpose()?
            .map_or([None, None], |parts| parts.map(Some));
        let recurrent = self.apply_linear(hidden, &gate_weights, gate_bias.as_ref())?;
        let gates = ops::zip(node, "gates", [&gate_inputs, &recurrent], |[a, b]| self.apply_gate_activation(0, a + b))?;
        let [update, reset] = self.split_gates(&gates, [1, 1], 1)?;
        let with_reset = |x: &Tensor| ops::binary(node, BinaryOp::Mul, &reset, x);
        let recurrent = match linear_before_reset {
            true => with_reset(&self.apply_linear(hidden, &candidate_weights, candidate_bias.as_ref())?)?,
            false => self.apply_linear(&with_reset(hidden)?, &candidate_weights, candidate_bias.as_ref())?,
        };
        Ok(ops::zip(
            node,
            "hidden",
            [&update, &candidate_input, &recurrent, hidden],
            |[update, input, recurrent, hidden]| {
                (1.0 - &update) * self.apply_gate_activation(1, input + recurrent) + update * hidden
            },
        )?)
    }

    fn build_lstm_step(&self, gates: &Tensor, memory: &Tensor, coupled: bool) -> Result<Vec<Tensor>> {
        let node = self.node;
        let [input, output, forget, candidate] = self.split_gates(gates, [1; 4], 1)?;
        let peepholes = self.peepholes.as_ref().map(|peepholes| self.split_gates(peepholes, [1; 3], 0)).transpose()?;
        let add_peephole = |gate: Tensor, index: usize, memory: &Tensor| match &peepholes {
            Some(peepholes) => {
                ops::zip(node, "peephole", [&gate, &peepholes[index], memory], |[gate, weight, memory]| {
                    gate + weight * memory
                })
            }
            None => Ok(gate),
        };
        let operands = [&add_peephole(input, 0, memory)?, &add_peephole(forget, 2, memory)?, &candidate, memory];
        let memory = ops::zip(node, "memory", operands, |[input, forget, candidate, memory]| {
            let input = self.apply_gate_activation(0, input);
            let forget = if coupled { 1.0 - &input } else { self.apply_gate_activation(0, forget) };
            forget * memory + input * self.apply_gate_activation(1, candidate)
        })?;
        let operands = [&add_peephole(output, 1, &memory)?, &memory];
        let hidden = ops::zip(node, "hidden", operands, |[output, memory]| {
            self.apply_gate_activation(0, output) * self.activations[2](memory)
        })?;
        Ok(vec![hidden, memory])
    }

    /// The last states, then the hidden state of every step. Where a step is not `active` it changes nothing and gives zeros.
    fn build_scan(&self, projected: Tensor, active: Option<Tensor>, initial: &[Tensor]) -> Result<Vec<Tensor>> {
        let (node, depth) = (self.node, self.node.get_depth());
        scan_first_axes(node, initial, &[projected].into_iter().chain(active).collect::<Vec<_>>(), |states, slices| {
            let capture = |x: &Tensor| node.capture_tensor(x, depth);
            let inside = Recurrence {
                weights: capture(&self.weights),
                bias: self.bias.as_ref().map(capture),
                peepholes: self.peepholes.as_ref().map(capture),
                hidden: self.hidden.clone(),
                ..*self
            };
            let mut results = inside.build_step(&slices[0], states)?;
            results.push(results[0].clone());
            if let Some(active) = slices.get(1) {
                let zero = ops::full(&[], Expr::number(states[0].dtype(), 0.0));
                for (result, inactive) in results.iter_mut().zip(states.iter().chain([&zero])) {
                    *result = ops::select(node, active, result, inactive)?;
                }
            }
            Ok(results)
        })
    }
}

fn import_recurrent(node: &Node, cell: Cell) -> Result<Vec<Tensor>> {
    let (gate_count, state_count, default_activations): (i64, usize, &[_]) = match cell {
        Cell::Rnn => (1, 1, &["Tanh"]),
        Cell::Gru { .. } => (3, 1, &["Sigmoid", "Tanh"]),
        Cell::Lstm { .. } => (4, 2, &["Sigmoid", "Tanh", "Tanh"]),
    };
    let directions: &[bool] = node.get_enum_attribute(
        "direction",
        &[("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])],
    )?;
    let activations = read_activations(node, default_activations, directions.len())?;
    let batch_first = node.get_attribute_since(14, "layout", false)?;
    let batch_second = |x: &Tensor| ops::transpose(x, if batch_first { &[1, 0, 2] } else { &[0, 1, 2] });

    let input = node.get_input(0)?;
    ensure_float(input)?;
    let x = ops::cast_to_accumulator(&batch_second(input)?);
    let ([steps, batch, features], [_, _, hidden]) =
        (shape::unpack_shape("the input", &x)?, shape::unpack_shape("the recurrence weights", node.get_input(2)?)?);
    let hidden = node.get_attribute::<i64>("hidden_size")?.map_or(hidden, Index::from);
    let width = &hidden * gate_count;
    // An optional input with a leading axis of directions, as a tensor for each.
    let per_direction = |x: Option<&Tensor>, role: &str, shape: &[&Index]| -> Result<Vec<Option<Tensor>>> {
        let Some(x) = x else { return Ok(vec![None; directions.len()]) };
        ensure_same_type([input, x])?;
        require_shape(
            node,
            role,
            x,
            &[directions.len().into()].into_iter().chain(shape.iter().copied().cloned()).collect::<Vec<_>>(),
        )?;
        (0..directions.len())
            .map(|index| {
                Ok(Some(ops::gather(node, &ops::cast_to_accumulator(x), &ops::full(&[], Index::from(index)), 0)?))
            })
            .collect()
    };
    let input_weights =
        per_direction(Some(node.get_input(1)?), "the weights", &[&width, &features])?.into_iter().flatten();
    let weights =
        per_direction(Some(node.get_input(2)?), "the recurrence weights", &[&width, &hidden])?.into_iter().flatten();
    let biases = per_direction(node.get_optional_input(3)?, "the bias", &[&(&width * 2)])?;
    let peepholes = per_direction(
        if state_count == 2 { node.get_optional_input(7)? } else { None },
        "the peepholes",
        &[&(&hidden * 3)],
    )?;
    let initial_state = |index: usize| {
        per_direction(
            node.get_optional_input(index)?.map(batch_second).transpose()?.as_ref(),
            "an initial state",
            &[&batch, &hidden],
        )
    };
    let initial = (5..5 + state_count).map(initial_state).collect::<Result<Vec<_>>>()?;
    let zeros = ops::full(&[batch.clone(), hidden.clone()], Expr::number(x.dtype(), 0.0));
    let active =
        node.get_optional_input(4)?.map(|lengths| build_active_mask(node, lengths, &steps, &batch)).transpose()?;

    let mut results = vec![Vec::new(); state_count + 1];
    for (index, ((&backwards, input_weights), weights)) in directions.iter().zip(input_weights).zip(weights).enumerate()
    {
        let halves = biases[index]
            .as_ref()
            .map(|bias| ops::split(node, bias, &[width.clone(), width.clone()], 0))
            .transpose()?;
        let recurrence = Recurrence {
            node,
            cell,
            hidden: hidden.clone(),
            weights,
            bias: halves.as_ref().map(|halves| halves[1].clone()),
            peepholes: peepholes[index].clone(),
            activations: &activations[index * default_activations.len()..],
            clip: node.get_attribute("clip")?,
        };
        let projected = recurrence.apply_linear(&x, &input_weights, halves.as_ref().map(|halves| &halves[0]))?;
        let states: Vec<Tensor> =
            initial.iter().map(|state| state[index].clone().unwrap_or_else(|| zeros.clone())).collect();
        let active = active.as_ref().map(|active| reverse_if(backwards, active)).transpose()?;
        let mut outputs = recurrence.build_scan(reverse_if(backwards, &projected)?, active, &states)?;
        outputs[state_count] = reverse_if(backwards, &outputs[state_count])?;
        if let Some(lengths) = node.get_optional_input(4)? {
            for state in &mut outputs[..state_count] {
                *state = clear_empty_sequences(state, lengths);
            }
        }
        results.iter_mut().zip(outputs).for_each(|(parts, output)| parts.push(ops::cast(&output, input.dtype())));
    }
    let all_steps = ops::stack(node, &results[state_count], 1)?;
    let all_steps = if batch_first { ops::transpose(&all_steps, &[2, 0, 1, 3])? } else { all_steps };
    let last_states = results[..state_count].iter().map(|parts| batch_second(&ops::stack(node, parts, 0)?));
    Ok([Ok(all_steps)].into_iter().chain(last_states).collect::<ops::Result<_>>()?)
}

/// The final state of a sequence of length zero is zero, not the initial state, as in ONNX Runtime.
fn clear_empty_sequences(state: &Tensor, lengths: &Tensor) -> Tensor {
    Tensor::compute("final_state", state.shape(), |indices| {
        Expr::select(lengths.at(&indices[..1]).equals(0.0), Expr::number(state.dtype(), 0.0), state.at(indices))
    })
}

/// Whether each step lies within each item's length, as `[steps, batch, 1]`.
fn build_active_mask(node: &Node, lengths: &Tensor, steps: &Index, batch: &Index) -> Result<Tensor> {
    ensure_integer("the sequence lengths", lengths)?;
    require_shape(node, "the sequence lengths", lengths, std::slice::from_ref(batch))?;
    Ok(Tensor::compute("active", &[steps.clone(), batch.clone(), Index::ONE], |indices| {
        let length = lengths.at(&indices[1..2]).cast(DType::I64);
        Expr::with_checked_index(length, &(steps + 1), "a sequence length is out of range", |length| {
            indices[0].less_than(length).into()
        })
    }))
}
