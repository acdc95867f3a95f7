//! Applies the passes and rules of a model to a user's own function.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use tilery_base::Target;
use tilery_ir::te::{Compute, Reducer, Reduction, Source, Tensor};
use tilery_ir::{BinaryOp, Buffer, Expr, ExprKind, Func, Index, Prefetch, Stmt, Store};
use tilery_rules::{DescribedFunc, Knobs, Stage, describe_statements, schedule_kernel};

use super::layout::RootLayout;
use super::{StageKnobs, run_passes, squeeze_shape, unsqueeze_indices};

/// The same function, with the algorithms, layouts and schedules of the target's default rules.
pub fn auto_schedule(func: &Func, target: &Target) -> Func {
    let schedule = |kernel: DescribedFunc| schedule_kernel(kernel, target, &Knobs::default()).schedule.into_func();
    auto_schedule_with(func, target, &|_| Rc::default(), &schedule)
}

/// `schedule` is called on each of the kernels that `func` is divided into.
pub fn auto_schedule_with(
    func: &Func,
    target: &Target,
    get_knobs: StageKnobs,
    schedule: &dyn Fn(DescribedFunc) -> Func,
) -> Func {
    let Some(tensors) = convert_to_tensors(func) else {
        return schedule(DescribedFunc { func, descriptors: &describe_statements(func, target) });
    };
    let (outputs, inputs): (Vec<&Buffer>, Vec<&Buffer>) =
        func.params.iter().partition(|param| func.writes_buffer(param));
    let roots = outputs.iter().map(|output| tensors[*output].clone()).collect();
    let mut partition = run_passes(&[roots], RootLayout::SameAxes, target, get_knobs);
    let segment = partition.segments.remove(0);
    let mut buffers: FxHashMap<Tensor, Buffer> = inputs.into_iter().map(|x| (tensors[x].clone(), x.clone())).collect();
    buffers.extend(segment.roots.into_iter().zip(outputs.into_iter().cloned()));

    let mut merged = Func { temps: Vec::new(), body: Vec::new(), ..func.clone() };
    for kernel in partition.constants.into_iter().chain(segment.kernels) {
        let scheduled = schedule(kernel.as_described_func());
        let mut replacements = FxHashMap::default();
        for (tensor, param) in kernel.inputs.iter().chain(&kernel.outputs).zip(&scheduled.params) {
            let buffer = buffers.entry(tensor.clone()).or_insert_with(|| {
                merged.temps.push(param.clone());
                param.clone()
            });
            replacements.insert(param.clone(), buffer.clone());
        }
        merged.temps.extend(scheduled.temps);
        let replace_buffers = |stmt| {
            replace_stored_buffers(stmt, &replacements).map_exprs(&mut |x| replace_loaded_buffers(x, &replacements))
        };
        merged.body.extend(scheduled.body.iter().map(replace_buffers));
    }
    merged
}

/// Each buffer of `func` as a tensor expression, if each is written once, whole, before it is read.
fn convert_to_tensors(func: &Func) -> Option<FxHashMap<Buffer, Tensor>> {
    let inputs = func.params.iter().filter(|param| !func.writes_buffer(param));
    let mut tensors: FxHashMap<Buffer, Tensor> =
        inputs.map(|input| (input.clone(), Tensor::placeholder(input.name(), input.dtype(), input.shape()))).collect();
    for stmt in &func.body {
        let (_, stage) = Stage::from_statement(stmt)?;
        let (reduction, value) = match stage.is_reduction() {
            true => match_reduction(&stage, stmt).map(|(reduction, operand)| (Some(reduction), operand))?,
            false => (None, &stage.value),
        };
        if tensors.contains_key(&stage.output)
            || value.collect_loads().iter().any(|(input, _)| !tensors.contains_key(input))
        {
            return None;
        }
        let body = value.map_loads(&mut |buffer, indices| Some(tensors[buffer].at(indices)));
        let (output, axes) = (&stage.output, stage.spatial_axes.iter().map(|axis| axis.var.clone()).collect());
        let source = Source::Compute(Compute { axes, reduction, body });
        tensors.insert(output.clone(), Tensor::new(output.name(), output.dtype(), output.shape().to_vec(), source));
    }
    Some(tensors)
}

/// The reduction and its operand, if `stage` starts from a built-in reducer's identity and then applies that reducer.
fn match_reduction<'a>(stage: &'a Stage, stmt: &Stmt) -> Option<(Reduction, &'a Expr)> {
    let ExprKind::Binary(op, [a, b]) = stage.value.kind() else { return None };
    let reducer = match op {
        BinaryOp::Add => Reducer::Sum,
        BinaryOp::Mul => Reducer::Product,
        BinaryOp::Min => Reducer::Min,
        BinaryOp::Max => Reducer::Max,
        _ => return None,
    };
    let accumulator = stage.output.at(stage.spatial_axes.iter().map(|axis| &axis.var));
    let (_, operand) = [(a, b), (b, a)].into_iter().find(|(first, _)| **first == accumulator)?;
    let mut init_stmts = Vec::new();
    stmt.walk(&mut |stmt| {
        if let Stmt::Block(block) = stmt {
            init_stmts.extend(&block.init);
        }
    });
    let [Stmt::Store(init)] = init_stmts[..] else { return None };
    let stores_identity =
        init.buffer.at(&init.indices) == accumulator && init.value == reducer.get_identity(accumulator.dtype()).into();
    stores_identity.then(|| (Reduction { reducer, axes: stage.reduction_axes.clone() }, operand))
}

/// The same element in the replacement of `buffer`, which has its elements in the same order.
fn remap_element(buffer: &Buffer, indices: &[Index], replacements: &FxHashMap<Buffer, Buffer>) -> (Buffer, Vec<Index>) {
    let Some(replacement) = replacements.get(buffer) else { return (buffer.clone(), indices.to_vec()) };
    if squeeze_shape(buffer) != squeeze_shape(replacement) {
        return (replacement.clone(), Index::flatten(indices, buffer.shape()).unflatten(replacement.shape()));
    }
    let squeezed = indices.iter().zip(buffer.shape()).filter(|(_, extent)| !extent.is_const(1));
    (replacement.clone(), unsqueeze_indices(replacement, squeezed.map(|(index, _)| index.clone())))
}

fn replace_loaded_buffers(expr: &Expr, replacements: &FxHashMap<Buffer, Buffer>) -> Expr {
    expr.map_loads(&mut |buffer, indices| {
        let (buffer, indices) = remap_element(buffer, indices, replacements);
        Some(buffer.at(indices))
    })
}

fn replace_stored_buffers(stmt: &Stmt, replacements: &FxHashMap<Buffer, Buffer>) -> Stmt {
    match stmt {
        Stmt::Store(x) => {
            let (buffer, indices) = remap_element(&x.buffer, &x.indices, replacements);
            Store { buffer, indices, value: x.value.clone() }.into()
        }
        Stmt::Prefetch(x) => {
            let buffer = replacements.get(&x.buffer).unwrap_or(&x.buffer).clone();
            Prefetch { buffer, offset: x.offset.clone() }.into()
        }
        _ => stmt.map_bodies(&mut |body| body.iter().map(|stmt| replace_stored_buffers(stmt, replacements)).collect()),
    }
}
