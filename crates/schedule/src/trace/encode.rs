//! Encodes a schedule's history as steps that refer to no particular function.

use std::sync::Arc;

use tilery_arith::{Atom, Op, Term};
use tilery_ir::{Index, Var};

use super::{Arg, Record, Step, TaggedArg, Value, args};
use crate::{BufferIndex, Handle, Schedule};

pub fn encode_steps(history: &[Arc<Record>]) -> Vec<Step> {
    let Some(first) = history.first() else { return Vec::new() };
    let mut encoder = Encoder { view: Schedule::new_view(&first.before), handles: Vec::new(), steps: Vec::new() };
    for record in history {
        encoder.view = Schedule::new_view(&record.before);
        encoder.push_step(record.name, &record.args, &record.output);
    }
    encoder.steps
}

struct Encoder {
    /// The function before the current step.
    view: Schedule,
    /// Indexed by handle number.
    handles: Vec<Handle>,
    steps: Vec<Step>,
}

impl Encoder {
    fn push_step(&mut self, name: &str, args: &[Value], output: &Value) {
        let args = args.iter().map(|arg| self.encode_value(arg)).collect();
        for handle in output.collect_handles() {
            if !self.handles.contains(&handle) {
                self.handles.push(handle);
            }
        }
        let result = if output.collect_handles().is_empty() { Arg::None } else { self.encode_value(output) };
        self.steps.push(Step { name: name.into(), args, result });
    }

    /// The number of a handle. If no step has returned it, the query that does is added first.
    fn get_handle_number(&mut self, handle: Handle) -> usize {
        if !self.handles.contains(&handle) {
            let (name, args, output) = self.select_query(&handle);
            self.push_step(name, &args, &output);
        }
        self.handles.iter().position(|known| *known == handle).expect("an accepted step's handles are in its function")
    }

    fn select_query(&self, handle: &Handle) -> (&'static str, Vec<Value>, Value) {
        let view = &self.view;
        match handle {
            Handle::Block(id) if *id == view.root_block() => ("root_block", args![], id.into()),
            Handle::Block(id) => match view.lookup_block(id) {
                Ok(block) if view.get_block(&block.name).is_ok() => ("get_block", args![&*block.name], id.into()),
                _ => ("all_blocks", args![], view.all_blocks().into()),
            },
            Handle::Loop(var) => {
                let last = view.blocks_under(var).ok().and_then(|mut blocks| blocks.pop());
                match last.and_then(|block| Some((view.get_loops(&block).ok()?, block))) {
                    Some((loops, block)) => ("get_loops", args![block], loops.into()),
                    None => ("all_loops", args![], view.all_loops().into()),
                }
            }
        }
    }

    fn encode_value(&mut self, value: &Value) -> Arg {
        Arg::Named(match value {
            Value::None => return Arg::None,
            Value::Bool(flag) => return Arg::Bool(*flag),
            Value::Float(number) if number.is_finite() => return Arg::Float(*number),
            Value::Text(text) => return Arg::Text(text.clone()),
            Value::Index(index) => return self.encode_index(index, &[]),
            Value::List(items) => return Arg::List(items.iter().map(|item| self.encode_value(item)).collect()),
            Value::Float(number) => TaggedArg::NonFinite(number.to_string()),
            Value::Loop(var) => TaggedArg::Loop(self.get_handle_number(var.into())),
            Value::Block(id) => TaggedArg::Block(self.get_handle_number(id.into())),
            Value::Buffer(buffer) => {
                let buffer_index = self.view.buffers().iter().position(|known| known == buffer);
                TaggedArg::Buffer(buffer_index.expect("an accepted step's buffers are in its function"))
            }
            Value::BufferIndex(BufferIndex::Read(buffer_index)) => TaggedArg::Read(*buffer_index),
            Value::BufferIndex(BufferIndex::Write(buffer_index)) => TaggedArg::Write(*buffer_index),
            Value::Map(map) => {
                let coordinates = (0..map.from.len()).map(|axis| Arg::Named(TaggedArg::Coordinate(axis))).collect();
                TaggedArg::Map {
                    coordinates,
                    indices: map.to.iter().map(|new_index| self.encode_index(new_index, &map.from)).collect(),
                }
            }
            Value::Intrinsic(intrinsic) => TaggedArg::Intrinsic {
                name: intrinsic.name.clone(),
                description: intrinsic.description.to_string(),
                implementation: intrinsic.implementation.to_string(),
            },
        })
    }

    fn encode_index(&mut self, index: &Index, coordinates: &[Var]) -> Arg {
        let mut terms: Vec<Arg> = index.terms().iter().map(|term| self.encode_term(term, coordinates)).collect();
        if index.constant_term() != 0 || terms.is_empty() {
            terms.push(Arg::Int(index.constant_term()));
        }
        if terms.len() == 1 { terms.remove(0) } else { Arg::Named(TaggedArg::Sum(terms)) }
    }

    fn encode_term(&mut self, term: &Term, coordinates: &[Var]) -> Arg {
        let mut factors: Vec<Arg> =
            term.factors.iter().map(|atom| Arg::Named(self.encode_atom(atom, coordinates))).collect();
        factors.extend((term.coefficient != 1).then_some(Arg::Int(term.coefficient)));
        if factors.len() == 1 { factors.remove(0) } else { Arg::Named(TaggedArg::Product(factors)) }
    }

    fn encode_atom(&mut self, atom: &Atom, coordinates: &[Var]) -> TaggedArg {
        match atom {
            Atom::Var(var) => {
                let find_index = |vars: &[Var]| vars.iter().position(|known| known == var);
                let known = find_index(coordinates)
                    .map(TaggedArg::Coordinate)
                    .or(find_index(&self.view.func.sizes).map(TaggedArg::Size));
                known.unwrap_or_else(|| TaggedArg::Counter(self.get_handle_number(var.into())))
            }
            Atom::Op(op, operands) => {
                let operands =
                    Box::new([&operands.0, &operands.1].map(|operand| self.encode_index(operand, coordinates)));
                match op {
                    Op::Div => TaggedArg::Div(operands),
                    Op::Mod => TaggedArg::Mod(operands),
                    Op::Min => TaggedArg::Min(operands),
                    Op::Max => TaggedArg::Max(operands),
                }
            }
        }
    }
}
