//! Decodes statements into instructions. A modifier that no decoder consumes is an error, so none is ignored.

mod collective;
mod convert;
mod float;
mod integer;
mod movement;
mod register_allocator;

use rustc_hash::FxHashMap;

use crate::counters::InstructionClass;
use crate::error::ParseError;
use crate::flow;
use crate::memory::{LOCAL_BASE, SHARED_BASE};
use crate::module::{Instruction, Kernel, Op, Predicate, Preset};
use crate::registers::Register;
use crate::syntax::{Entry, Operand, Source, Statement};
use crate::types::{Scalar, Type};
use register_allocator::RegisterAllocator;

type DecodeResult<T> = Result<T, String>;

fn reject_unknown_instruction<T>() -> DecodeResult<T> {
    Err("unknown instruction".into())
}

pub fn decode_kernel(source: &Source, entry: &Entry) -> Result<Kernel, ParseError> {
    let mut labels = FxHashMap::default();
    for (index, statement) in entry.statements.iter().enumerate().filter(|(_, statement)| statement.is_label) {
        if labels.insert(statement.opcode, index).is_some() {
            return Err(ParseError {
                line: statement.line,
                message: format!("duplicate label `{}`", statement.opcode),
            });
        }
    }
    let mut decoder = Decoder {
        source,
        entry,
        labels,
        allocator: RegisterAllocator::new(entry),
        modifiers: Vec::new(),
        operands: &[],
    };
    let mut instructions = Vec::new();
    for (index, statement) in entry.statements.iter().enumerate() {
        let make_error =
            |cause| ParseError { line: statement.line, message: format!("`{}`: {cause}", statement.opcode) };
        instructions.push(decoder.decode_instruction(statement).map_err(make_error)?);
        decoder.allocator.end_statement(index);
    }
    let line = instructions.last().map_or(1, |last| last.line);
    instructions.push(Instruction { line, class: InstructionClass::Control, guard: None, op: Op::Exit });
    Ok(Kernel {
        parameter_count: entry.parameters.len(),
        required_threads: entry.required_threads,
        max_threads: entry.max_threads,
        local_bytes: entry.local_bytes,
        row_count: decoder.allocator.row_count,
        presets: decoder.allocator.presets,
        ranks: flow::compute_schedule_ranks(&instructions),
        instructions,
    })
}

struct Decoder<'a> {
    source: &'a Source<'a>,
    entry: &'a Entry<'a>,
    labels: FxHashMap<&'a str, usize>,
    allocator: RegisterAllocator,
    /// The modifiers of the current statement that have not been consumed.
    modifiers: Vec<&'a str>,
    operands: &'a [Operand<'a>],
}

impl<'a> Decoder<'a> {
    fn decode_instruction(&mut self, statement: &'a Statement<'a>) -> DecodeResult<Instruction> {
        let mut parts = statement.opcode.split('.');
        let name = parts.next().unwrap_or_default();
        (self.modifiers, self.operands) = (parts.collect(), &statement.operands);
        let guard = statement.guard.as_ref().map(|guard| self.decode_predicate(guard)).transpose()?;
        let (class, op) =
            if statement.is_label { (InstructionClass::Control, Op::Label) } else { self.decode_op(name)? };
        match self.modifiers.first() {
            Some(modifier) => Err(format!("unknown modifier `.{modifier}`")),
            None => Ok(Instruction { line: statement.line, class, guard, op }),
        }
    }

    fn decode_op(&mut self, name: &str) -> DecodeResult<(InstructionClass, Op)> {
        Ok(match name {
            "bra" | "brx" | "ret" | "exit" | "trap" => (InstructionClass::Control, self.decode_jump(name)?),
            "bar" | "barrier" => (InstructionClass::Control, self.decode_barrier()?),
            "shfl" => (InstructionClass::Shuffle, self.decode_shuffle()?),
            "vote" => (InstructionClass::Shuffle, self.decode_vote()?),
            "ldmatrix" => (InstructionClass::SharedLoad, self.decode_ldmatrix()?),
            "mma" => (InstructionClass::Matrix, self.decode_mma()?),
            "ld" => self.decode_load()?,
            "st" => self.decode_store()?,
            "cp" => self.decode_cp_async()?,
            "mov" => (InstructionClass::Move, Op::Compute(self.decode_mov()?)),
            "cvta" => (InstructionClass::Move, Op::Compute(self.decode_cvta()?)),
            "selp" => (InstructionClass::Integer, Op::Compute(self.decode_selp()?)),
            "cvt" => (InstructionClass::Conversion, Op::Compute(self.decode_cvt()?)),
            _ => {
                let ty = self.take_type()?;
                match ty.scalar {
                    Scalar::Float(float) => {
                        (InstructionClass::Float, Op::Compute(self.decode_float_op(name, ty, float)?))
                    }
                    Scalar::Integer(integer) => {
                        (InstructionClass::Integer, Op::Compute(self.decode_integer_op(name, ty, integer)?))
                    }
                    Scalar::Predicate => (InstructionClass::Integer, Op::Compute(self.decode_logic_op(name, ty)?)),
                }
            }
        })
    }

    fn decode_jump(&mut self, name: &str) -> DecodeResult<Op> {
        self.take_modifier("uni");
        Ok(match (name, self.operands) {
            ("bra", [Operand::Name(label)]) => Op::Branch(self.resolve_label(label)?),
            ("brx", [index, Operand::Name(table)]) if self.take_modifier("idx") => {
                let labels = self.entry.branch_tables.get(table).ok_or(format!("unknown table `{table}`"))?;
                let targets = labels.iter().map(|label| self.resolve_label(label)).collect::<DecodeResult<_>>()?;
                Op::BranchTable(self.decode_input(index, Type::U32)?, targets)
            }
            ("ret" | "exit", []) => Op::Exit,
            ("trap", []) => Op::Trap,
            _ => return reject_unknown_instruction(),
        })
    }

    fn resolve_label(&self, name: &str) -> DecodeResult<usize> {
        self.labels.get(name).copied().ok_or_else(|| format!("unknown label `{name}`"))
    }

    fn take_modifier(&mut self, modifier: &str) -> bool {
        self.take_modifier_from(&[(modifier, ())]).is_some()
    }

    fn require_modifiers(&mut self, modifiers: &[&str]) -> DecodeResult<()> {
        if modifiers.iter().all(|modifier| self.take_modifier(modifier)) {
            Ok(())
        } else {
            reject_unknown_instruction()
        }
    }

    fn take_modifier_from<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        self.take_modifier_with(|modifier| {
            choices.iter().find(|(name, _)| *name == modifier).map(|&(_, choice)| choice)
        })
    }

    fn take_modifier_with<T>(&mut self, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let (index, parsed) =
            self.modifiers.iter().enumerate().find_map(|(index, name)| Some((index, parse(name)?)))?;
        self.modifiers.remove(index);
        Some(parsed)
    }

    /// Consumes the first remaining type modifier.
    fn take_type(&mut self) -> DecodeResult<Type> {
        self.take_modifier_with(Type::from_name).map_or_else(reject_unknown_instruction, Ok)
    }

    fn expect_operands<const N: usize>(&self) -> DecodeResult<&'a [Operand<'a>; N]> {
        self.operands.try_into().map_err(|_| format!("takes {N} operands"))
    }

    /// Decodes the operands of an instruction that has one result and `N` inputs.
    fn decode_operands<const N: usize>(
        &mut self,
        result: Type,
        inputs: [Type; N],
    ) -> DecodeResult<(Register, [Register; N])> {
        let Some((destination, sources)) = self.operands.split_first().filter(|(_, sources)| sources.len() == N) else {
            return Err(format!("takes {} operands", N + 1));
        };
        let destination = self.decode_output(destination, result)?;
        let mut registers = [destination; N];
        for (index, register) in registers.iter_mut().enumerate() {
            *register = self.decode_input(&sources[index], inputs[index])?;
        }
        Ok((destination, registers))
    }

    fn resolve_register(&mut self, index: usize, ty: Type) -> DecodeResult<Register> {
        let declared = self.entry.registers[index].get_bit_width();
        if declared < ty.get_bit_width() || (declared == 1) != (ty.get_bit_width() == 1) {
            return Err(format!("a register of {declared} bits cannot hold an operand of {} bits", ty.get_bit_width()));
        }
        Ok(self.allocator.assign_register(index, declared == 64))
    }

    fn decode_output(&mut self, operand: &Operand, ty: Type) -> DecodeResult<Register> {
        match operand {
            Operand::Register(index) => self.resolve_register(*index, ty),
            Operand::Name("_") => Ok(self.allocator.allocate_temporary(ty.get_bit_width() == 64)),
            Operand::Name(name) => Err(format!("unknown register `{name}`")),
            _ => Err("a result must be a register".into()),
        }
    }

    fn decode_input(&mut self, operand: &Operand, ty: Type) -> DecodeResult<Register> {
        let preset = match operand {
            Operand::Register(index) => return self.resolve_register(*index, ty),
            Operand::Name(name) => self.resolve_name(name).ok_or_else(|| format!("unknown name `{name}`"))?,
            _ => Preset::Constant(operand.to_constant_bits(ty).ok_or("an operand has the wrong form")?),
        };
        Ok(self.allocator.assign_preset(preset, ty.get_bit_width() == 64))
    }

    fn decode_outputs(&mut self, operand: &Operand, ty: Type, count: usize) -> DecodeResult<Vec<Register>> {
        get_vector_elements(operand, count)?.iter().map(|element| self.decode_output(element, ty)).collect()
    }

    fn decode_inputs(&mut self, operand: &Operand, ty: Type, count: usize) -> DecodeResult<Vec<Register>> {
        get_vector_elements(operand, count)?.iter().map(|element| self.decode_input(element, ty)).collect()
    }

    fn decode_predicate(&mut self, operand: &Operand) -> DecodeResult<Predicate> {
        let (operand, negated) = if let Operand::Not(inner) = operand { (&**inner, true) } else { (operand, false) };
        Ok(Predicate { register: self.decode_input(operand, Type::PREDICATE)?, negated })
    }

    fn resolve_name(&self, name: &str) -> Option<Preset> {
        if let Some(parameter_index) = self.entry.parameters.iter().position(|parameter| *parameter == name) {
            return Some(Preset::Constant(8 * parameter_index as u64));
        }
        Some(match name {
            "%tid.x" => Preset::ThreadIndex,
            "%laneid" => Preset::LaneIndex,
            "%warpid" => Preset::WarpIndex,
            "%ntid.x" => Preset::ThreadCount,
            "%ctaid.x" => Preset::BlockIndex,
            "%nctaid.x" => Preset::BlockCount,
            "%dynamic_smem_size" => Preset::SharedBytes,
            "%tid.y" | "%tid.z" | "%ctaid.y" | "%ctaid.z" => Preset::Constant(0),
            "%ntid.y" | "%ntid.z" | "%nctaid.y" | "%nctaid.z" => Preset::Constant(1),
            "WARP_SZ" => Preset::Constant(32),
            _ if self.source.shared.contains(&name) => Preset::Constant(SHARED_BASE),
            _ => match self.entry.locals.iter().find(|(local, _)| *local == name) {
                Some(&(_, offset)) => Preset::Constant(LOCAL_BASE + offset as u64),
                None => Preset::Array(self.source.arrays.iter().position(|array| array.name == name)?),
            },
        })
    }

    /// Decodes the outcomes for which a `setp` is true.
    fn decode_comparison(&mut self) -> DecodeResult<Comparison> {
        let comparison = self.take_modifier_with(|name| {
            let (ordered, unordered) = match name {
                "nan" => return Some(Comparison { less: false, equal: false, greater: false, unordered: true }),
                _ => name.strip_suffix('u').map_or((name, false), |name| (name, true)),
            };
            let (less, equal, greater) = match ordered {
                "eq" => (false, true, false),
                "ne" => (true, false, true),
                "lt" | "lo" => (true, false, false),
                "le" | "ls" => (true, true, false),
                "gt" | "hi" => (false, false, true),
                "ge" | "hs" => (false, true, true),
                "num" => (true, true, true),
                _ => return None,
            };
            Some(Comparison { less, equal, greater, unordered })
        });
        comparison.map_or_else(reject_unknown_instruction, Ok)
    }
}

fn get_vector_elements<'a>(operand: &'a Operand<'a>, count: usize) -> DecodeResult<&'a [Operand<'a>]> {
    let elements = if let Operand::List(items) = operand { items } else { std::slice::from_ref(operand) };
    if elements.len() == count { Ok(elements) } else { Err(format!("an operand must have {count} elements")) }
}

#[derive(Clone, Copy)]
struct Comparison {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Comparison {
    #[inline(always)]
    fn compare_operands<T: PartialOrd>(self, a: T, b: T) -> bool {
        let (less, equal, greater) = (a < b, a == b, a > b);
        less & self.less | equal & self.equal | greater & self.greater | !(less | equal | greater) & self.unordered
    }
}
