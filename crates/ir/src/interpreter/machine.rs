//! Runs a resolved function.

use super::program::{
    Access, Binding, Check, Factor, Node, NodeId, NodeKind, Program, ResolvedCond, ResolvedIndex, Step,
};
use super::races::{Race, RaceDetector};
use super::{Trap, allocate_zeroed, evaluate_shape};
use crate::{AxisKind, BinaryOp, Block, Buffer, DType, ExprKind, Func, Scalar, Var};

/// Boxed, so that the results of the hot functions stay small.
type TrapResult<T> = Result<T, Box<Trap>>;

struct Array<'a> {
    buffer: &'a Buffer,
    shape: Vec<i64>,
    element_count: usize,
    bytes: &'a mut [u8],
    /// Which elements are initialized. `None` for a parameter.
    written: Option<Vec<bool>>,
}

struct Machine<'a> {
    program: &'a Program<'a>,
    arrays: Vec<Array<'a>>,
    /// Indices, and the bits of named values.
    slots: Vec<i64>,
    detectors: Vec<RaceDetector>,
    /// For each shared node, its value and the evaluation that computed it.
    memo: Vec<(Scalar, u64)>,
    evaluation_id: u64,
    should_stop: &'a dyn Fn() -> bool,
    /// Counts the iterations of all loops. `should_stop` is polled each time it wraps.
    iteration_count: u16,
}

pub fn run_program(
    func: &Func,
    program: &Program,
    params: Vec<&mut [u8]>,
    sizes: &[i64],
    should_stop: &dyn Fn() -> bool,
) -> Result<(), Trap> {
    let get_size = |var: &Var| func.sizes.iter().position(|size| size == var).map(|size_index| sizes[size_index]);
    let allocate_storage =
        |temp: &Buffer| allocate_zeroed(temp, evaluate_shape(temp, &get_size)?.1 * temp.dtype().byte_width());
    let mut temps: Vec<Vec<u8>> = func.temps.iter().map(allocate_storage).collect::<Result<_, _>>()?;
    let memory = params
        .into_iter()
        .map(|bytes| (bytes, false))
        .chain(temps.iter_mut().map(|temp_bytes| (&mut temp_bytes[..], true)));
    let mut arrays = Vec::new();
    for (buffer, (bytes, is_temp)) in func.params.iter().chain(&func.temps).zip(memory) {
        let (shape, count) = evaluate_shape(buffer, &get_size)?;
        let expected_bytes = count * buffer.dtype().byte_width();
        if bytes.len() != expected_bytes {
            return Err(Trap::InvalidArguments(format!(
                "{buffer:?} takes {expected_bytes} bytes, not {}",
                bytes.len()
            )));
        }
        arrays.push(Array {
            buffer,
            shape,
            element_count: count,
            bytes,
            written: is_temp.then(|| allocate_zeroed(buffer, count)).transpose()?,
        });
    }
    let mut detectors = Vec::new();
    for monitor in &program.monitors {
        let array = &arrays[monitor.buffer];
        detectors.push(RaceDetector::new(allocate_zeroed(array.buffer, array.element_count)?, monitor.may_be_private));
    }
    let mut slots = sizes.to_vec();
    slots.resize(program.slot_count, 0);
    let memo = vec![(false.into(), 0); program.nodes.len()];
    Machine { program, arrays, slots, detectors, memo, evaluation_id: 0, should_stop, iteration_count: 0 }
        .run_steps(&program.body)
        .map_err(|trap| *trap)
}

impl Machine<'_> {
    fn run_steps(&mut self, steps: &[Step]) -> TrapResult<()> {
        for step in steps {
            match step {
                Step::Loop { var, extent, monitors, body } => {
                    for iteration in 0..self.evaluate_index(extent)? {
                        monitors.iter().for_each(|monitor| self.detectors[*monitor].start_iteration(iteration == 0));
                        self.iteration_count = self.iteration_count.wrapping_add(1);
                        if self.iteration_count == 0 && (self.should_stop)() {
                            return Err(Trap::Stopped.into());
                        }
                        self.slots[*var] = iteration;
                        self.run_steps(body)?;
                    }
                }
                Step::Block { source, predicate, axes, init, body } => {
                    if self.evaluate_cond(predicate)? {
                        if self.bind_axes(source, axes)? {
                            self.run_steps(init)?;
                        }
                        self.run_steps(body)?;
                    }
                }
                Step::Store(access, value) => {
                    let value = self.evaluate_root(*value)?;
                    self.store_element(access, value)?;
                }
                Step::If(cond, then, otherwise) => {
                    let holds = self.evaluate_root(*cond)?.is_true();
                    self.run_steps(if holds { then } else { otherwise })?;
                }
                Step::Let(slot, value, body) => {
                    self.slots[*slot] = self.evaluate_root(*value)?.bits().cast_signed();
                    self.run_steps(body)?;
                }
                Step::Checked(check, body) => {
                    self.evaluation_id += 1;
                    self.check_index(check)?;
                    self.run_steps(body)?;
                }
            }
        }
        Ok(())
    }

    /// Returns whether every reduction axis is zero.
    fn bind_axes(&mut self, block: &Block, axes: &[Binding]) -> TrapResult<bool> {
        let mut is_first = true;
        for axis in axes {
            let (value, extent) = (self.evaluate_index(&axis.value)?, self.evaluate_index(&axis.extent)?);
            if !(0..extent).contains(&value) {
                let (block, axis) = (block.name.clone(), axis.source.var.name().into());
                return Err(Trap::AxisOutOfRange { block, axis, value, extent }.into());
            }
            self.slots[axis.var] = value;
            is_first &= axis.source.kind != AxisKind::Reduce || value == 0;
        }
        Ok(is_first)
    }

    fn check_index(&mut self, check: &Check) -> TrapResult<()> {
        let value = self.evaluate_node(check.value)?.to_int();
        if !(0..self.evaluate_index(&check.extent)?.into()).contains(&value) {
            return Err(Trap::CheckFailure(check.source.error_message.clone()).into());
        }
        self.slots[check.var] = value as i64;
        Ok(())
    }

    fn evaluate_root(&mut self, root: NodeId) -> TrapResult<Scalar> {
        self.evaluation_id += 1;
        self.evaluate_node(root)
    }

    fn evaluate_node(&mut self, id: NodeId) -> TrapResult<Scalar> {
        let node = &self.program.nodes[id];
        if !node.is_shared {
            return self.compute_node(node);
        }
        if self.memo[id].1 != self.evaluation_id {
            self.memo[id] = (self.compute_node(node)?, self.evaluation_id);
        }
        Ok(self.memo[id].0)
    }

    fn compute_node(&mut self, node: &Node) -> TrapResult<Scalar> {
        let dtype = node.source.dtype();
        let [a, b, c] = match &node.kind {
            NodeKind::Index(index) => return Ok(Scalar::from_int(DType::I64, self.evaluate_index(index)?.into())),
            NodeKind::Cond(cond) => return Ok(self.evaluate_cond(cond)?.into()),
            NodeKind::Local(slot) => return Ok(Scalar::from_bits(dtype, self.slots[*slot].cast_unsigned())),
            NodeKind::Load(access) => return self.load_element(access),
            NodeKind::Checked(check, body) => return self.check_index(check).and_then(|()| self.evaluate_node(*body)),
            NodeKind::InlineSum(var, extent, term) => {
                return (0..self.evaluate_index(extent)?).try_fold(Scalar::from_int(dtype, 0), |total, step| {
                    self.slots[*var] = step;
                    Ok(BinaryOp::Add.apply(total, self.evaluate_root(*term)?).expect("only a division can fail"))
                });
            }
            NodeKind::Operands(operands) => *operands,
        };
        Ok(match node.source.kind() {
            ExprKind::Const(value) => *value,
            ExprKind::Unary(op, _) => op.apply(self.evaluate_node(a)?),
            ExprKind::Binary(op, _) => match op.apply(self.evaluate_node(a)?, self.evaluate_node(b)?) {
                Some(value) => value,
                None => return Err(Trap::DivisionByZero.into()),
            },
            ExprKind::Compare(op, _) => op.apply(self.evaluate_node(a)?, self.evaluate_node(b)?).into(),
            ExprKind::MulAdd(_) => self.evaluate_node(a)?.mul_add(self.evaluate_node(b)?, self.evaluate_node(c)?),
            ExprKind::Cast(_) => self.evaluate_node(a)?.cast(dtype),
            ExprKind::Bitcast(_) => Scalar::from_bits(dtype, self.evaluate_node(a)?.bits()),
            ExprKind::Select(_) => {
                let (holds, then, otherwise) =
                    (self.evaluate_node(a)?.is_true(), self.evaluate_node(b)?, self.evaluate_node(c)?);
                if holds { then } else { otherwise }
            }
            ExprKind::IfThenElse(_) => {
                let holds = self.evaluate_node(a)?.is_true();
                self.evaluate_node(if holds { b } else { c })?
            }
            _ => unreachable!("the other nodes are resolved to kinds of their own"),
        })
    }

    fn load_element(&mut self, access: &Access) -> TrapResult<Scalar> {
        let offset = self.compute_offset(access)?;
        let array = &self.arrays[access.buffer];
        if !array.is_written(offset) {
            return Err(
                Trap::Uninitialized { buffer: array.get_name(), indices: array.unflatten_offset(offset) }.into()
            );
        }
        let value = Scalar::read_element(array.buffer.dtype(), array.bytes, offset);
        self.check_races(access, |detector| detector.record_read(offset))?;
        Ok(value)
    }

    fn store_element(&mut self, access: &Access, value: Scalar) -> TrapResult<()> {
        let offset = self.compute_offset(access)?;
        let array = &mut self.arrays[access.buffer];
        let changes_value =
            !array.is_written(offset) || Scalar::read_element(value.dtype(), array.bytes, offset) != value;
        value.write_element(array.bytes, offset);
        if let Some(written) = &mut array.written {
            written[offset] = true;
        }
        self.check_races(access, |detector| detector.record_write(offset, changes_value))
    }

    fn check_races(
        &mut self,
        access: &Access,
        record: impl Fn(&mut RaceDetector) -> Result<(), Race>,
    ) -> TrapResult<()> {
        for &monitor in &access.monitors {
            if let Err(Race(offset)) = record(&mut self.detectors[monitor]) {
                let (var, array) = (self.program.monitors[monitor].var.name().into(), &self.arrays[access.buffer]);
                return Err(
                    Trap::Race { var, buffer: array.get_name(), indices: array.unflatten_offset(offset) }.into()
                );
            }
        }
        Ok(())
    }

    fn compute_offset(&self, access: &Access) -> TrapResult<usize> {
        let (array, mut offset) = (&self.arrays[access.buffer], 0);
        for (index, &extent) in access.indices.iter().zip(&array.shape) {
            let index = self.evaluate_index(index)?;
            if !(0..extent).contains(&index) {
                let indices =
                    access.indices.iter().map(|index| self.evaluate_index(index)).collect::<TrapResult<_>>()?;
                return Err(Trap::OutOfBounds { buffer: array.get_name(), indices, shape: array.shape.clone() }.into());
            }
            offset = offset * extent as usize + index as usize;
        }
        Ok(offset)
    }

    fn evaluate_index(&self, index: &ResolvedIndex) -> TrapResult<i64> {
        self.try_evaluate_index(index).ok_or_else(|| Trap::UndefinedIndex.into())
    }

    fn try_evaluate_index(&self, index: &ResolvedIndex) -> Option<i64> {
        let mut total = index.constant;
        for (coefficient, slot) in &index.linear {
            total = total.checked_add(coefficient.checked_mul(self.slots[*slot])?)?;
        }
        for (coefficient, factors) in &index.products {
            let multiply = |product: i64, factor: &Factor| match factor {
                Factor::Slot(slot) => product.checked_mul(self.slots[*slot]),
                Factor::Op(op, operands) => product.checked_mul(
                    op.evaluate(self.try_evaluate_index(&operands[0])?, self.try_evaluate_index(&operands[1])?)?,
                ),
            };
            total = total.checked_add(factors.iter().try_fold(*coefficient, multiply)?)?;
        }
        Some(total)
    }

    fn evaluate_cond(&self, cond: &ResolvedCond) -> TrapResult<bool> {
        match cond {
            ResolvedCond::NonNegative(index) => Ok(self.evaluate_index(index)? >= 0),
            ResolvedCond::Zero(index) => Ok(self.evaluate_index(index)? == 0),
            ResolvedCond::NonZero(index) => Ok(self.evaluate_index(index)? != 0),
            ResolvedCond::All(parts) => parts.iter().try_fold(true, |all, part| Ok(all && self.evaluate_cond(part)?)),
            ResolvedCond::Any(parts) => parts.iter().try_fold(false, |any, part| Ok(any || self.evaluate_cond(part)?)),
        }
    }
}

impl Array<'_> {
    fn get_name(&self) -> String {
        self.buffer.name().into()
    }

    fn is_written(&self, offset: usize) -> bool {
        self.written.as_ref().is_none_or(|written| written[offset])
    }

    fn unflatten_offset(&self, offset: usize) -> Vec<i64> {
        let stride = |axis: usize| self.shape[axis + 1..].iter().product::<i64>();
        (0..self.shape.len()).map(|axis| offset as i64 / stride(axis) % self.shape[axis]).collect()
    }
}
