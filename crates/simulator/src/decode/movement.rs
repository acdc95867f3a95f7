//! Decodes moves between registers, and to and from memory.

use super::{DecodeResult, Decoder, get_vector_elements, reject_unknown_instruction};
use crate::counters::InstructionClass;
use crate::memory::{AccessKind, LOCAL_WINDOW, SHARED_WINDOW};
use crate::module::{Address, MemoryOp, Op, Preset, StateSpace};
use crate::registers::{Register, RegisterOp, build_narrow_op, build_wide_op, sequence_ops};
use crate::syntax::Operand;
use crate::types::{Integer, Type};

/// Sets `destination` to the `field` that starts at bit `start` of `source`.
fn build_extract_op(destination: Register, source: Register, start: u32, field: Integer) -> RegisterOp {
    build_wide_op(destination, [source], move |[a]| field.extend_to_u64(a.wrapping_shr(start)))
}

fn build_copy_op(destination: Register, source: Register) -> RegisterOp {
    Box::new(move |registers, lanes| registers.copy_register(destination, source, lanes))
}

fn build_memory_op(class: InstructionClass, op: MemoryOp) -> DecodeResult<(InstructionClass, Op)> {
    Ok((class, Op::Memory(Box::new(op))))
}

impl Decoder<'_> {
    pub(super) fn decode_mov(&mut self) -> DecodeResult<RegisterOp> {
        let ty = self.take_type()?;
        let part = |parts: &[Operand]| match parts.len() {
            count @ (1 | 2 | 4) => Ok(Type::new_unsigned(ty.get_bit_width() / count as u32)),
            _ => reject_unknown_instruction(),
        };
        Ok(match self.expect_operands()? {
            [destination @ Operand::List(parts), source] => {
                let (part, source) = (part(parts)?, self.decode_input(source, ty)?);
                let parts = self.decode_outputs(destination, part, parts.len())?.into_iter().zip(0..);
                sequence_ops(
                    parts
                        .map(|(destination, index)| {
                            build_extract_op(destination, source, index * part.get_bit_width(), part.as_integer())
                        })
                        .collect(),
                )
            }
            [destination, source @ Operand::List(parts)] => {
                let part = part(parts)?;
                let (source, bits, mask) = (
                    self.decode_inputs(source, part, parts.len())?,
                    part.get_bit_width(),
                    part.as_integer().get_value_mask(),
                );
                let source = std::array::from_fn(|index| source.get(index).copied().unwrap_or(Register::ZERO));
                build_wide_op(self.decode_output(destination, ty)?, source, move |parts: [u64; 4]| {
                    parts.into_iter().rev().fold(0, |packed, part| packed.wrapping_shl(bits) | part & mask)
                })
            }
            [destination, source] => {
                build_copy_op(self.decode_output(destination, ty)?, self.decode_input(source, ty)?)
            }
        })
    }

    pub(super) fn decode_selp(&mut self) -> DecodeResult<RegisterOp> {
        let ty = self.take_type()?;
        let (destination, source) = self.decode_operands(ty, [ty, ty, Type::PREDICATE])?;
        Ok(if destination.is_wide() {
            build_wide_op(destination, source, |[a, b, predicate]| if predicate & 1 != 0 { a } else { b })
        } else {
            build_narrow_op(destination, source, |[a, b, predicate]| if predicate & 1 != 0 { a } else { b })
        })
    }

    pub(super) fn decode_cvta(&mut self) -> DecodeResult<RegisterOp> {
        self.require_modifiers(&["u64"])?;
        let (destination, [source]) = self.decode_operands(Type::U64, [Type::U64])?;
        let is_from_generic = self.take_modifier("to");
        let window = match self.take_state_space() {
            StateSpace::Generic => return reject_unknown_instruction(),
            StateSpace::Global => return Ok(build_copy_op(destination, source)),
            StateSpace::Shared => SHARED_WINDOW,
            StateSpace::Local => LOCAL_WINDOW,
        };
        let distance = if is_from_generic { window.wrapping_neg() } else { window };
        Ok(build_wide_op(destination, [source], move |[address]| address.wrapping_add(distance)))
    }

    pub(super) fn take_state_space(&mut self) -> StateSpace {
        let spaces = [
            ("global", StateSpace::Global),
            ("const", StateSpace::Global),
            ("shared", StateSpace::Shared),
            ("shared::cta", StateSpace::Shared),
            ("local", StateSpace::Local),
        ];
        self.take_modifier_from(&spaces).unwrap_or(StateSpace::Generic)
    }

    pub(super) fn decode_address(&mut self, operand: &Operand, space: StateSpace) -> DecodeResult<Address> {
        let Operand::Address(base, offset) = operand else { return Err("an address needs brackets".into()) };
        let ty = if matches!(**base, Operand::Register(_)) { Type::U32 } else { Type::U64 };
        Ok(Address { space, base: self.decode_input(base, ty)?, offset: *offset })
    }

    /// Cache hints do not affect results.
    fn skip_cache_hints(&mut self) {
        let is_hint = |name: &str| {
            matches!(name, "ca" | "cg" | "cs" | "wb" | "wt" | "L2::64B" | "L2::128B" | "L2::256B")
                || name.starts_with("L1::")
        };
        while self.take_modifier_with(|name| is_hint(name).then_some(())).is_some() {}
    }

    /// Consumes the modifiers of a strong access, which does not race with another strong access.
    fn take_strong_modifiers(&mut self) -> bool {
        self.take_modifier("volatile")
            || (self.take_modifier("relaxed") && (self.take_modifier("sys") || self.take_modifier("gpu")))
    }

    /// Consumes the element type and element count of a load or store.
    fn take_vector_type(&mut self) -> DecodeResult<(Type, usize)> {
        self.skip_cache_hints();
        let (ty, count) = (self.take_type()?, self.take_modifier_from(&[("v2", 2), ("v4", 4)]).unwrap_or(1));
        if (1..=16).contains(&(ty.get_byte_width() * count)) { Ok((ty, count)) } else { reject_unknown_instruction() }
    }

    pub(super) fn decode_load(&mut self) -> DecodeResult<(InstructionClass, Op)> {
        let ((ty, count), [destination, source]) = (self.take_vector_type()?, self.expect_operands()?);
        let used: Vec<usize> = (get_vector_elements(destination, count)?.iter().enumerate())
            .filter_map(|(index, destination)| self.allocator.is_used(destination).then_some(index))
            .collect();
        let destination = self.decode_outputs(destination, ty, count)?;
        if self.take_modifier("param") {
            return Ok((InstructionClass::Move, Op::Compute(self.decode_parameter_load(destination, source, ty)?)));
        }
        let space = self.take_state_space();
        let access = match space {
            StateSpace::Global if self.take_modifier("nc") => AccessKind::NonCoherentRead,
            _ if self.take_strong_modifiers() => AccessKind::StrongRead,
            _ => AccessKind::Read,
        };
        let class = match space {
            StateSpace::Generic | StateSpace::Global => InstructionClass::GlobalLoad,
            StateSpace::Shared => InstructionClass::SharedLoad,
            StateSpace::Local => InstructionClass::Local,
        };
        let used_elements = (1..count).contains(&used.len()).then_some(used);
        build_memory_op(
            class,
            MemoryOp::Load {
                source: self.decode_address(source, space)?,
                access,
                ty,
                destinations: destination,
                used_elements,
            },
        )
    }

    fn decode_parameter_load(
        &mut self,
        destination: Vec<Register>,
        source: &Operand,
        ty: Type,
    ) -> DecodeResult<RegisterOp> {
        let bytes = (destination.len() * ty.get_byte_width()) as i64;
        if let &Operand::Address(ref base, offset @ 0..8) = source
            && let Operand::Name(name) = **base
            && let Some(index) = self.entry.parameters.iter().position(|parameter| *parameter == name)
            && offset + bytes <= 8
            && offset % bytes == 0
        {
            let source = self.allocator.assign_preset(Preset::Parameter(index), true);
            let element = |(destination, index): (Register, u32)| match ty.get_bit_width() {
                64 => build_copy_op(destination, source),
                bits => build_extract_op(destination, source, 8 * offset as u32 + index * bits, ty.as_integer()),
            };
            return Ok(sequence_ops(destination.into_iter().zip(0..).map(element).collect()));
        }
        // LLVM selects between the addresses of two parameters, where the source selects between their values.
        if let (Operand::Address(base, 0), &[destination], 64) = (source, &destination[..], ty.get_bit_width()) {
            let (address, value) = (self.decode_input(base, Type::U64)?, self.allocator.allocate_temporary(true));
            let mut steps = Vec::new();
            for parameter_index in 0..self.entry.parameters.len() {
                let source = [address, self.allocator.assign_preset(Preset::Parameter(parameter_index), true), value];
                steps.push(build_wide_op(value, source, move |[index, parameter_value, previous_value]| {
                    if index == 8 * parameter_index as u64 { parameter_value } else { previous_value }
                }));
            }
            steps.push(build_copy_op(destination, value));
            return Ok(sequence_ops(steps));
        }
        Err("the address is not an aligned part of a parameter".into())
    }

    pub(super) fn decode_store(&mut self) -> DecodeResult<(InstructionClass, Op)> {
        let ((ty, count), [destination, source], space) =
            (self.take_vector_type()?, self.expect_operands()?, self.take_state_space());
        let access = if self.take_strong_modifiers() { AccessKind::StrongWrite } else { AccessKind::Write };
        let class = match space {
            StateSpace::Generic | StateSpace::Global => InstructionClass::GlobalStore,
            StateSpace::Shared => InstructionClass::SharedStore,
            StateSpace::Local => InstructionClass::Local,
        };
        build_memory_op(
            class,
            MemoryOp::Store {
                destination: self.decode_address(destination, space)?,
                access,
                ty,
                sources: self.decode_inputs(source, ty, count)?,
            },
        )
    }

    pub(super) fn decode_cp_async(&mut self) -> DecodeResult<(InstructionClass, Op)> {
        self.require_modifiers(&["async"])?;
        let operands = self.operands;
        let (destination, source, bytes, source_bytes) = match operands {
            [] if self.take_modifier("commit_group") => {
                return build_memory_op(InstructionClass::Control, MemoryOp::Commit);
            }
            [] if self.take_modifier("wait_all") => {
                return build_memory_op(InstructionClass::Control, MemoryOp::WaitAll);
            }
            &[Operand::Bits(groups)] if self.take_modifier("wait_group") => {
                return build_memory_op(InstructionClass::Control, MemoryOp::Wait(groups as u32));
            }
            [destination, source, bytes] => (destination, source, bytes, bytes),
            [destination, source, bytes, source_bytes] => (destination, source, bytes, source_bytes),
            _ => return reject_unknown_instruction(),
        };
        let bytes = match *bytes {
            Operand::Bits(16) if self.take_modifier("cg") => 16,
            Operand::Bits(bytes @ (4 | 8 | 16)) if self.take_modifier("ca") => bytes as usize,
            _ => return Err("copies 16 bytes, or with `.ca` 4 or 8".into()),
        };
        self.skip_cache_hints();
        if (self.take_state_space(), self.take_state_space()) != (StateSpace::Shared, StateSpace::Global) {
            return reject_unknown_instruction();
        }
        let (destination, source) =
            (self.decode_address(destination, StateSpace::Shared)?, self.decode_address(source, StateSpace::Global)?);
        let source_bytes = self.decode_input(source_bytes, Type::U32)?;
        build_memory_op(InstructionClass::AsyncCopy, MemoryOp::CopyAsync { destination, source, bytes, source_bytes })
    }
}
