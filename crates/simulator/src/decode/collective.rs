//! Decodes the instructions that several threads execute together.

use super::{DecodeResult, Decoder, reject_unknown_instruction};
use crate::module::{Collective, MmaOp, Op, Shuffle, StateSpace, Vote};
use crate::syntax::Operand;
use crate::types::{Float, Integer, Scalar, Type};

impl Decoder<'_> {
    fn build_collective(&mut self, members: &Operand, op: Collective) -> DecodeResult<Op> {
        Ok(Op::Collective { members: Some(self.decode_input(members, Type::U32)?), op: Box::new(op) })
    }

    pub(super) fn decode_barrier(&mut self) -> DecodeResult<Op> {
        self.require_modifiers(&["sync"])?;
        if self.take_modifier("warp") {
            let [members] = self.expect_operands()?;
            return self.build_collective(members, Collective::Sync);
        }
        self.take_modifier("cta");
        self.take_modifier("aligned");
        match self.operands {
            [Operand::Bits(0..16)] => Ok(Op::Barrier),
            _ => Err("only barriers of a whole block are simulated".into()),
        }
    }

    pub(super) fn decode_shuffle(&mut self) -> DecodeResult<Op> {
        self.require_modifiers(&["sync", "b32"])?;
        let modes =
            [("up", Shuffle::Up), ("down", Shuffle::Down), ("bfly", Shuffle::Butterfly), ("idx", Shuffle::Index)];
        let mode = self.take_modifier_from(&modes).map_or_else(reject_unknown_instruction, Ok)?;
        let [destination, value, lane, bounds, members] = self.expect_operands()?;
        let (destination, in_range) = match destination {
            Operand::List(pair) if pair.len() == 2 => (&pair[0], Some(self.decode_output(&pair[1], Type::PREDICATE)?)),
            _ => (destination, None),
        };
        let [value, lane, bounds] = [value, lane, bounds].map(|operand| self.decode_input(operand, Type::U32));
        let destination = self.decode_output(destination, Type::U32)?;
        self.build_collective(
            members,
            Collective::Shuffle { mode, destination, in_range, value: value?, lane: lane?, bounds: bounds? },
        )
    }

    pub(super) fn decode_vote(&mut self) -> DecodeResult<Op> {
        self.require_modifiers(&["sync"])?;
        let modes = [("all", Vote::All), ("any", Vote::Any), ("uni", Vote::Uniform), ("ballot", Vote::Ballot)];
        let mode = self.take_modifier_from(&modes).map_or_else(reject_unknown_instruction, Ok)?;
        let (ty, [destination, predicate, members]) = (self.take_type()?, self.expect_operands()?);
        let vote = Collective::Vote {
            mode,
            destination: self.decode_output(destination, ty)?,
            predicate: self.decode_predicate(predicate)?,
        };
        self.build_collective(members, vote)
    }

    pub(super) fn decode_ldmatrix(&mut self) -> DecodeResult<Op> {
        self.require_modifiers(&["sync", "aligned", "m8n8", "b16"])?;
        let count =
            self.take_modifier_from(&[("x1", 1), ("x2", 2), ("x4", 4)]).map_or_else(reject_unknown_instruction, Ok)?;
        let (space @ (StateSpace::Shared | StateSpace::Generic), [destinations, source]) =
            (self.take_state_space(), self.expect_operands()?)
        else {
            return reject_unknown_instruction();
        };
        let (source, destinations) =
            (self.decode_address(source, space)?, self.decode_outputs(destinations, Type::U32, count)?);
        let op = Collective::LoadMatrix { source, transposed: self.take_modifier("trans"), destinations };
        Ok(Op::Collective { members: None, op: Box::new(op) })
    }

    pub(super) fn decode_mma(&mut self) -> DecodeResult<Op> {
        self.require_modifiers(&["sync", "aligned", "row", "col"])?;
        let shapes = [("m16n8k4", 4), ("m16n8k8", 8), ("m16n8k16", 16), ("m16n8k32", 32)];
        let k = self.take_modifier_from(&shapes).map_or_else(reject_unknown_instruction, Ok)?;
        let (d_type, a_type, b_type, c_type) =
            (self.take_type()?, self.take_type()?, self.take_type()?, self.take_type()?);
        let (accumulator_type, saturate) = match (a_type.scalar, b_type.scalar) {
            (Scalar::Float(Float::F16 | Float::Bf16 | Float::Tf32), _) if a_type == b_type && !a_type.packed => {
                (Scalar::Float(Float::F32), false)
            }
            (Scalar::Integer(Integer { bits: 8, .. }), Scalar::Integer(Integer { bits: 8, .. })) => {
                (Scalar::Integer(Integer::S32), self.take_modifier("satfinite"))
            }
            _ => return reject_unknown_instruction(),
        };
        let b_count = k * a_type.get_byte_width() / 16;
        if d_type.scalar != accumulator_type || c_type.scalar != accumulator_type || !(1..=2).contains(&b_count) {
            return reject_unknown_instruction();
        }
        let [d, a, b, c] = self.expect_operands()?;
        let (a, b) = (self.decode_inputs(a, Type::U32, 2 * b_count)?, self.decode_inputs(b, Type::U32, b_count)?);
        let (c, d) = (self.decode_inputs(c, c_type, 4)?, self.decode_outputs(d, d_type, 4)?);
        let op = Collective::Mma(MmaOp { a_type, b_type, saturate, d, a, b, c });
        Ok(Op::Collective { members: None, op: Box::new(op) })
    }
}
