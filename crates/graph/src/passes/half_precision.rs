//! Makes float16 and bfloat16 storage types: a model's intermediates are computed and kept in float32.

use rustc_hash::{FxHashMap, FxHashSet};
use tilery_base::host::HostOp;
use tilery_ir::te::{Compute, Reducer, Source, Tensor, Update, sort_topologically};
use tilery_ir::{BinaryOp, DType, Expr, ExprKind, UnaryOp};

use super::{apply_to_all_graphs, inherit_origins};
use crate::{Action, Graph, HostStep, Value};

/// Which computed values are still rounded to their 16-bit type.
#[derive(Clone, Copy, PartialEq)]
pub enum HalfStorage {
    /// Only outputs, and the values that enter a subgraph, a sequence or a KV cache.
    Boundaries,
    /// The operands of contractions too, which tensor cores take in 16 bits.
    ContractionOperands,
}

/// An explicit cast, whose rounding [`widen_half_intermediates`] keeps: it passes through the bits.
pub fn round_to_dtype(value: &Expr, dtype: DType) -> Expr {
    if let Some(constant) = value.as_const() {
        return constant.cast(dtype).into();
    }
    let is_rounded = is_half_precision(dtype) && value.dtype() != dtype;
    if is_rounded { value.cast(dtype).bitcast(DType::U16).bitcast(dtype) } else { value.cast(dtype) }
}

fn is_half_precision(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// Stages that only move 16-bit values keep their type, so weights and caches stay narrow.
pub fn widen_half_intermediates(graph: &mut Graph, storage: HalfStorage) {
    if graph.has_half_storage_types {
        apply_to_all_graphs(graph, |graph| widen_graph(graph, storage));
    }
}

fn widen_graph(graph: &mut Graph, storage: HalfStorage) {
    let step_inputs = graph.steps.iter().flat_map(|step| &step.inputs);
    let values = step_inputs.chain(graph.outputs.iter().map(|output| &output.value));
    let order = sort_topologically(&values.filter_map(Value::as_tensor).cloned().collect::<Vec<_>>(), |_| false);
    if !order.iter().any(|tensor| is_half_precision(tensor.dtype())) {
        return;
    }
    let mut widener = Widener::default();
    if storage == HalfStorage::ContractionOperands {
        widener.rounded_stages = find_contraction_operands(&order);
    }
    // A result of such a step may be compared with its input, so kernels must read the value that it read.
    let narrow_inputs = graph.steps.iter().filter(|step| !takes_any_float(step)).flat_map(|step| &step.inputs);
    widener.rounded_stages.extend(narrow_inputs.filter_map(Value::as_tensor).cloned());
    for step in &mut graph.steps {
        let mut widened_dtype = None;
        for value in &mut step.inputs {
            if let Value::Tensor(input) = value {
                let widened = widener.widen_root(input);
                widened_dtype = widened_dtype.or((widened.dtype() != input.dtype()).then_some(input.dtype()));
                *input = widened;
            }
        }
        for value in &mut step.outputs {
            if let Value::Tensor(output) = value
                && Some(output.dtype()) == widened_dtype
            {
                *output = widener.widen_placeholder(output);
            }
        }
    }
    let mut stored_outputs = FxHashMap::default();
    for output in &mut graph.outputs {
        if let Value::Tensor(root) = &mut output.value {
            let store = || cast_stage(&widener.widen_root(root), root.dtype());
            *root = stored_outputs.entry(root.clone()).or_insert_with(store).clone();
        }
    }
}

/// Whether a step only selects among the elements of its input, and so works in float32 as well.
fn takes_any_float(step: &HostStep) -> bool {
    use HostOp::{Compress, NonZero, TopK, Unique};
    matches!(step.action, Action::Host(NonZero | TopK { .. } | Unique { .. } | Compress { .. }))
}

fn cast_stage(stage: &Tensor, dtype: DType) -> Tensor {
    if stage.dtype() == dtype {
        return stage.clone();
    }
    inherit_origins(Tensor::compute("cast", stage.shape(), |indices| stage.at(indices).cast(dtype)), stage)
}

/// The operands of contractions, loaded directly or through stages that only move or widen them.
fn find_contraction_operands(order: &[Tensor]) -> FxHashSet<Tensor> {
    let mut operands = FxHashSet::default();
    for stage in order.iter().rev() {
        let Some(Compute { reduction, body, .. }) = stage.as_compute() else { continue };
        let reads_operands = match reduction {
            Some(_) => body.as_multiplication().is_some_and(|[a, b]| a != b && a.as_load().and(b.as_load()).is_some()),
            None => operands.contains(stage) && is_data_movement(body),
        };
        if reads_operands {
            operands.extend(stage.inputs());
        }
    }
    operands
}

fn is_data_movement(expr: &Expr) -> bool {
    match expr.kind() {
        ExprKind::Cast(operand) => is_half_precision(operand.dtype()) && is_data_movement(operand),
        ExprKind::IfThenElse([_, then, otherwise]) => is_data_movement(then) && is_data_movement(otherwise),
        ExprKind::Checked(_, body) => is_data_movement(body),
        _ => expr.iter_operands().next().is_none(),
    }
}

#[derive(Default)]
struct Widener {
    /// The stages that keep their 16-bit type for all consumers.
    rounded_stages: FxHashSet<Tensor>,
    stages: FxHashMap<Tensor, Tensor>,
    nodes: FxHashMap<Expr, Expr>,
}

fn widen_to_f32(value: Expr) -> Expr {
    if is_half_precision(value.dtype()) { value.cast(DType::F32) } else { value }
}

impl Widener {
    fn widen_root(&mut self, root: &Tensor) -> Tensor {
        for stage in sort_topologically(std::slice::from_ref(root), |tensor| self.stages.contains_key(tensor)) {
            if !self.stages.contains_key(&stage) {
                let widened = self.widen_stage(&stage);
                let dtype = if self.rounded_stages.contains(&stage) { stage.dtype() } else { widened.dtype() };
                self.stages.insert(stage, cast_stage(&widened, dtype));
            }
        }
        self.stages[root].clone()
    }

    /// The float32 replacement of `placeholder`. Its consumers read that, rounded if they must.
    fn widen_placeholder(&mut self, placeholder: &Tensor) -> Tensor {
        let widened = Tensor::placeholder(placeholder.name(), DType::F32, placeholder.shape());
        let dtype = if self.rounded_stages.contains(placeholder) { placeholder.dtype() } else { DType::F32 };
        self.stages.insert(placeholder.clone(), cast_stage(&widened, dtype));
        widened
    }

    /// `None` for a scatter that only moves 16-bit values.
    fn widen_update(&mut self, stage: &Tensor, update: &Update) -> Option<Tensor> {
        let initial = self.stages[&update.initial].clone();
        if initial.dtype() == stage.dtype() && self.widen_node(&update.value).dtype() == stage.dtype() {
            return None;
        }
        let (state, mut checks) = (self.widen_placeholder(&update.state), update.checks.clone());
        self.nodes.clear();
        checks.iter_mut().for_each(|check| check.value = self.widen_node(&check.value));
        let (initial, value) = (cast_stage(&initial, DType::F32), widen_to_f32(self.widen_node(&update.value)));
        let widened = Tensor::from_update(stage.name(), Update { initial, state, checks, value, ..update.clone() });
        Some(inherit_origins(widened, stage))
    }

    fn widen_stage(&mut self, stage: &Tensor) -> Tensor {
        self.nodes.clear();
        if let Source::Update(update) = stage.source()
            && let Some(widened) = self.widen_update(stage, update)
        {
            return widened;
        }
        let Some(compute) = stage.as_compute() else {
            return stage.map_exprs(&mut |expr| self.widen_node(expr).cast(expr.dtype()));
        };
        let body = self.widen_node(&compute.body);
        let body = match compute.reduction.as_ref().map(|reduction| &reduction.reducer) {
            Some(Reducer::Sum | Reducer::Product) => widen_to_f32(body),
            Some(Reducer::Custom { .. }) => body.cast(stage.dtype()),
            _ => body,
        };
        if body == compute.body {
            return stage.clone();
        }
        let (dtype, source) = (body.dtype(), Source::Compute(Compute { body, ..compute.clone() }));
        inherit_origins(Tensor::new(stage.name(), dtype, stage.shape().to_vec(), source), stage)
    }

    /// The same value. That of a 16-bit node is float32, unless 16 bits hold it exactly.
    fn widen_node(&mut self, node: &Expr) -> Expr {
        if let Some(widened) = self.nodes.get(node) {
            return widened.clone();
        }
        let widened = match node.kind() {
            ExprKind::Load(buffer, indices) => {
                self.stages.get(&Tensor::from_buffer(buffer)).map_or_else(|| node.clone(), |stage| stage.at(indices))
            }
            ExprKind::Cast(operand) if is_half_precision(node.dtype()) => self.widen_node(operand).cast(DType::F32),
            ExprKind::Bitcast(_) => node.map_operands(&mut |operand| match operand.kind() {
                ExprKind::Cast(source) => self.widen_node(source).cast(operand.dtype()),
                _ => self.widen_node(operand).cast(operand.dtype()),
            }),
            _ if is_precision_independent(node)
                && node.iter_operands().all(|x| self.widen_node(x).dtype() == x.dtype()) =>
            {
                node.map_operands(&mut |operand| self.widen_node(operand))
            }
            _ => node.map_operands(&mut |operand| widen_to_f32(self.widen_node(operand))),
        };
        self.nodes.insert(node.clone(), widened.clone());
        widened
    }
}

/// Whether a node gives the same result in any float type that holds its operands.
fn is_precision_independent(node: &Expr) -> bool {
    match node.kind() {
        ExprKind::Unary(op, _) => matches!(op, UnaryOp::Neg | UnaryOp::Abs),
        ExprKind::Binary(op, _) => matches!(op, BinaryOp::Min | BinaryOp::Max),
        ExprKind::MulAdd(_) | ExprKind::Sum(..) => false,
        _ => true,
    }
}
