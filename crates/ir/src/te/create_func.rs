//! Turns tensor expressions into a function with one naive loop nest for each.

use rustc_hash::FxHashMap;

use super::{Compute, Descriptor, Source, Tensor, Update, sort_topologically};
use crate::{
    Annotations, Axis, AxisKind, Block, Buffer, Call, Checked, CheckedIndex, Cond, Constraints, Expr, Func, Index,
    Loop, Stmt, Store, Var,
};

#[derive(Debug, thiserror::Error)]
#[error("the outputs depend on {0:?}, which is not among the function's inputs")]
pub struct UnlistedInput(pub String);

/// The function from `inputs`, whose own definitions are ignored, to `outputs`. These, in order, are its parameters.
pub fn create_func(name: &str, inputs: &[Tensor], outputs: &[Tensor]) -> Result<Func, UnlistedInput> {
    Ok(create_described_func(name, inputs, outputs)?.0)
}

/// As [`create_func`], with the descriptor of each statement of the function's body.
pub fn create_described_func(
    name: &str,
    inputs: &[Tensor],
    outputs: &[Tensor],
) -> Result<(Func, Vec<Descriptor>), UnlistedInput> {
    let storage = |tensor: &Tensor| Buffer::new(tensor.name(), tensor.dtype(), tensor.shape().to_vec());
    let params: Vec<Buffer> = inputs.iter().chain(outputs).map(storage).collect();
    let mut buffers = BufferMap::default();
    for (tensor, param) in inputs.iter().chain(outputs).zip(&params) {
        buffers.stored.entry(tensor.clone()).or_insert_with(|| param.clone());
    }
    let (mut temps, mut body, mut descriptors) = (Vec::new(), Vec::new(), Vec::new());
    for tensor in sort_topologically(outputs, |tensor| inputs.contains(tensor)) {
        if inputs.contains(&tensor) {
            continue;
        }
        buffers.empty_reductions.extend(find_empty_reduction_case(&tensor).map(|case| (tensor.clone(), case)));
        if !buffers.stored.contains_key(&tensor) || buffers.empty_reductions.contains_key(&tensor) {
            temps.push(storage(&tensor));
            buffers.stored.insert(tensor.clone(), temps[temps.len() - 1].clone());
        }
        let buffer = buffers.stored[&tensor].clone();
        match tensor.source() {
            Source::Placeholder | Source::Constant(_) => return Err(UnlistedInput(tensor.name().into())),
            Source::Compute(compute) => body.push(buffers.lower_compute(&buffer, compute)),
            Source::Update(update) => body.extend(buffers.lower_update(&buffer, update)),
            Source::External(call) => body.extend(buffers.lower_call(&buffer, call, &mut temps)),
        }
        descriptors.resize(body.len(), tensor.get_descriptor().clone());
    }
    // An output that is also an input, is listed twice, or may be an empty reduction.
    for (tensor, param) in outputs.iter().zip(&params[inputs.len()..]) {
        if buffers.stored[tensor] != *param {
            body.push(build_fill_nest(param, &format!("{}_copy", param.name()), |indices| {
                buffers.load_element(tensor, indices)
            }));
        }
    }
    descriptors.resize(body.len(), Descriptor::Generic);
    let mut func = Func { name: name.into(), params, sizes: vec![], temps, annotations: Annotations::new(), body };
    func.sizes = collect_sizes(&func);
    Ok((func, descriptors))
}

#[derive(Default)]
struct BufferMap {
    stored: FxHashMap<Tensor, Buffer>,
    empty_reductions: FxHashMap<Tensor, (Cond, Expr)>,
}

/// The condition that a reduction is empty, and its value then. A block's init never runs over an empty range, so
/// consumers supply that value.
fn find_empty_reduction_case(tensor: &Tensor) -> Option<(Cond, Expr)> {
    let reduction = tensor.as_compute()?.reduction.as_ref()?;
    let is_empty = Cond::any(reduction.axes.iter().map(|axis| axis.extent.less_equal(0)));
    let mut has_elements = Constraints::default();
    tensor.shape().iter().for_each(|extent| has_elements.assume(&extent.greater_than(0)));
    (!has_elements.can_refute(&is_empty)).then(|| (is_empty, reduction.reducer.get_identity(tensor.dtype()).into()))
}

impl BufferMap {
    fn rewrite_loads(&self, expr: &Expr) -> Expr {
        expr.map_loads(&mut |tensor, indices| Some(self.load_element(&Tensor::from_buffer(tensor), indices)))
    }

    fn load_element(&self, tensor: &Tensor, indices: &[Index]) -> Expr {
        let stored = self.stored[tensor].at(indices);
        match self.empty_reductions.get(tensor) {
            Some((is_empty, identity)) => Expr::if_then_else(!is_empty, stored, identity.clone()),
            None => stored,
        }
    }

    fn lower_compute(&self, buffer: &Buffer, compute: &Compute) -> Stmt {
        let spatial = compute.axes.iter().zip(buffer.shape()).map(|(var, extent)| (var, extent, AxisKind::Spatial));
        let reduced = compute.reduction.iter().flat_map(|reduction| &reduction.axes);
        let axes = spatial.chain(reduced.map(|axis| (&axis.var, &axis.extent, AxisKind::Reduce)));
        let indices: Vec<Index> = compute.axes.iter().map(Index::from).collect();
        let store = |value| vec![Store { buffer: buffer.clone(), indices: indices.clone(), value }.into()];
        let value = self.rewrite_loads(&compute.body);
        let Some(reduction) = &compute.reduction else {
            return build_loop_nest(buffer.name(), axes, vec![], store(value));
        };

        let identity = Expr::from(reduction.reducer.get_identity(buffer.dtype()));
        let step = store(reduction.reducer.combine(&buffer.at(&indices), &value));
        build_loop_nest(buffer.name(), axes, store(identity), step)
    }

    fn lower_update(&mut self, buffer: &Buffer, update: &Update) -> [Stmt; 2] {
        self.stored.insert(update.state.clone(), buffer.clone());
        let start = build_fill_nest(buffer, &format!("{}_initial", buffer.name()), |indices| {
            self.load_element(&update.initial, indices)
        });
        let store =
            Store { buffer: buffer.clone(), indices: update.indices.clone(), value: self.rewrite_loads(&update.value) };
        let body = update.checks.iter().rev().fold(store.into(), |body, check| {
            let index = CheckedIndex { value: self.rewrite_loads(&check.value), ..check.clone() };
            Checked { index, body: vec![body] }.into()
        });
        let axes = update.loops.iter().map(|range| (&range.var, &range.extent, AxisKind::Ordered));
        [start, build_loop_nest(buffer.name(), axes, vec![], vec![body])]
    }

    /// The call, after a copy of each input whose own buffer may be uninitialized.
    fn lower_call(&self, output: &Buffer, call: &Call, temps: &mut Vec<Buffer>) -> Vec<Stmt> {
        let mut stmts = Vec::new();
        let call = call.map_buffers(|buffer| match buffer.definition().map(|_| Tensor::from_buffer(buffer)) {
            None => output.clone(),
            Some(input) if self.empty_reductions.contains_key(&input) => {
                let copy = Buffer::new(&format!("{}_whole", input.name()), input.dtype(), input.shape().to_vec());
                stmts.push(build_fill_nest(&copy, copy.name(), |indices| self.load_element(&input, indices)));
                temps.push(copy.clone());
                copy
            }
            Some(input) => self.stored[&input].clone(),
        });
        stmts.push(call.into());
        stmts
    }
}

fn build_fill_nest(buffer: &Buffer, name: &str, element: impl FnOnce(&[Index]) -> Expr) -> Stmt {
    let vars: Vec<Var> = (0..buffer.rank()).map(|axis| Var::new(&format!("i{axis}"))).collect();
    let indices: Vec<Index> = vars.iter().map(Index::from).collect();
    let store = Store { buffer: buffer.clone(), value: element(&indices), indices };
    let axes = vars.iter().zip(buffer.shape()).map(|(var, extent)| (var, extent, AxisKind::Spatial));
    build_loop_nest(name, axes, vec![], vec![store.into()])
}

/// A block under one loop for each axis. The block gets variables of its own, since expressions may share theirs.
fn build_loop_nest<'a>(
    name: &str,
    axes: impl Iterator<Item = (&'a Var, &'a Index, AxisKind)>,
    init: Vec<Stmt>,
    body: Vec<Stmt>,
) -> Stmt {
    let mut renamed = FxHashMap::default();
    let (mut loops, mut block_axes) = (Vec::new(), Vec::new());
    for (var, extent, kind) in axes {
        let (axis_var, loop_var) = (Var::new(&format!("v{}", var.name())), var.duplicate());
        renamed.insert(var, Index::from(&axis_var));
        block_axes.push(Axis { var: axis_var, kind, extent: extent.clone(), binding: (&loop_var).into() });
        loops.push((loop_var, extent.clone()));
    }
    let block = Stmt::from(Block::new(name, block_axes, init, body)).substitute(&|var| renamed.get(var).cloned());
    loops.into_iter().rev().fold(block, |body, (var, extent)| Loop::new_serial(var, extent, vec![body]).into())
}

fn collect_sizes(func: &Func) -> Vec<Var> {
    let mut vars = Vec::new();
    func.params.iter().chain(&func.temps).flat_map(Buffer::shape).for_each(|extent| extent.collect_vars(&mut vars));
    for stmt in &func.body {
        stmt.map_indices(&mut |index| {
            index.collect_vars(&mut vars);
            index.clone()
        });
    }
    vars.retain(Var::is_size);
    vars
}
