//! Allocates rows of the register file to virtual registers.
//!
//! LLVM gives each value a new register, and one row for each would overflow the host's caches. So a register that is
//! live within one basic block frees its rows after its last use.

use rustc_hash::FxHashMap;

use crate::module::Preset;
use crate::registers::Register;
use crate::syntax::{Entry, Operand};

pub struct RegisterAllocator {
    pub row_count: u32,
    pub presets: Vec<(Register, Preset)>,
    preset_registers: FxHashMap<(Preset, bool), Register>,
    assigned: Vec<Option<Register>>,
    is_block_local: Vec<bool>,
    reference_counts: Vec<u32>,
    /// For each statement, the block-local registers whose last use it is.
    last_uses: Vec<Vec<usize>>,
    free_rows: Vec<u32>,
}

impl RegisterAllocator {
    pub fn new(entry: &Entry) -> RegisterAllocator {
        // For each register, the basic block that defines it before any use, and the last statement that references it.
        let mut live_ranges: Vec<Option<(Option<usize>, usize)>> = vec![None; entry.registers.len()];
        let (mut block, mut reference_counts) = (0, vec![0; live_ranges.len()]);
        for (statement_index, statement) in entry.statements.iter().enumerate() {
            block += usize::from(statement.is_label);
            let branches = statement.opcode.starts_with("bra") || statement.opcode.starts_with("brx");
            let has_result = statement.guard.is_none() && !branches && !statement.opcode.starts_with("bar");
            let result =
                statement.operands.first().filter(|first| has_result && !matches!(first, Operand::Address(..)));
            let inputs = statement.operands.iter().skip(result.iter().len()).chain(&statement.guard);
            for (operand, is_definition) in
                inputs.map(|input| (input, false)).chain(result.map(|result| (result, true)))
            {
                operand.visit_registers(&mut |register| {
                    reference_counts[register] += 1;
                    let defining_block = live_ranges[register]
                        .map_or(is_definition.then_some(block), |(defining_block, _)| defining_block);
                    live_ranges[register] =
                        Some((defining_block.filter(|&defining_block| defining_block == block), statement_index));
                });
            }
            block += usize::from(branches);
        }
        let mut last_uses = vec![Vec::new(); entry.statements.len()];
        let mut is_block_local = vec![false; live_ranges.len()];
        for (register, live_range) in live_ranges.iter().enumerate() {
            if let Some((Some(_), last)) = *live_range {
                is_block_local[register] = true;
                last_uses[last].push(register);
            }
        }
        RegisterAllocator {
            row_count: 1,
            presets: Vec::new(),
            preset_registers: FxHashMap::default(),
            assigned: vec![None; live_ranges.len()],
            is_block_local,
            reference_counts,
            last_uses,
            free_rows: Vec::new(),
        }
    }

    fn allocate_rows(&mut self, wide: bool, reuse: bool) -> Register {
        let mut row = || {
            self.free_rows.pop_if(|_| reuse).unwrap_or_else(|| {
                self.row_count += 1;
                self.row_count - 1
            })
        };
        Register { low: row(), high: if wide { row() } else { 0 } }
    }

    /// Whether anything reads this result.
    pub fn is_used(&self, result: &Operand) -> bool {
        matches!(*result, Operand::Register(index) if self.reference_counts[index] > 1)
    }

    pub fn allocate_temporary(&mut self, wide: bool) -> Register {
        self.allocate_rows(wide, false)
    }

    pub fn assign_register(&mut self, index: usize, wide: bool) -> Register {
        let register = self.assigned[index].unwrap_or_else(|| self.allocate_rows(wide, self.is_block_local[index]));
        *self.assigned[index].insert(register)
    }

    pub fn assign_preset(&mut self, preset: Preset, wide: bool) -> Register {
        self.preset_registers.get(&(preset, wide)).copied().unwrap_or_else(|| {
            let register = self.allocate_temporary(wide);
            self.preset_registers.insert((preset, wide), register);
            self.presets.push((register, preset));
            register
        })
    }

    pub fn end_statement(&mut self, statement_index: usize) {
        for register in self.last_uses[statement_index].iter().filter_map(|&index| self.assigned[index]) {
            self.free_rows.push(register.low);
            self.free_rows.extend(register.is_wide().then_some(register.high));
        }
    }
}
