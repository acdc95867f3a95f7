//! The memory plan of one segment.
//!
//! The arena is a sequence of slots, each as large as its largest allocation. Tensors are assigned to slots here; the
//! slot offsets are expressions of the sizes. A tensor takes the most recently freed slot, which is still in the cache,
//! unless that would grow the arena or occupy a much larger slot.

use tilery_base::abi::ALIGNMENT;
use tilery_ir::Index;
use tilery_rules::cost::MEMORY_PLAN_DIMENSION;
use tilery_runtime::program::{SizeId, SizeOp};

use super::sizes::SizeTableBuilder;

/// The maximum ratio of a slot's size to its tensor's.
const MAX_OVERSIZE_RATIO: i64 = 64;
/// The maximum number of free slots searched, which keeps planning linear.
const MAX_SEARCHED_SLOTS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub usize);

#[derive(Default)]
pub struct ArenaPlan {
    slots: Vec<SlotAllocations>,
    /// Most recently freed last.
    free_slots: Vec<Slot>,
}

#[derive(Default)]
struct SlotAllocations {
    bytes: Vec<SizeId>,
    estimated_bytes: i64,
}

#[derive(Clone, Copy)]
pub struct SlotRange {
    pub start: SizeId,
    bytes: SizeId,
}

impl SlotRange {
    /// Returns the offset of an allocation, which is centered in the slot. Threads partition tensors by rows, so each
    /// then writes memory that it used last, and avoids transferring it from another core's cache.
    pub fn compute_centered_offset(self, bytes: SizeId, sizes: &mut SizeTableBuilder) -> SizeId {
        let negated_bytes = sizes.emit_op_with_constant(SizeOp::Mul, bytes, -1);
        let unused_bytes = sizes.emit_op(SizeOp::Add, self.bytes, negated_bytes);
        let cache_line_count = sizes.emit_op_with_constant(SizeOp::Div, unused_bytes, 2 * ALIGNMENT as i64);
        let margin = sizes.emit_op_with_constant(SizeOp::Mul, cache_line_count, ALIGNMENT as i64);
        sizes.emit_op(SizeOp::Add, self.start, margin)
    }
}

impl ArenaPlan {
    /// `bytes` and `estimate` are the same size, as a run-time size and as a compile-time expression.
    pub fn allocate_slot(&mut self, bytes: SizeId, estimate: &Index) -> Slot {
        let required_bytes =
            estimate.evaluate(&|_| Some(MEMORY_PLAN_DIMENSION)).unwrap_or(i64::MAX).max(ALIGNMENT as i64);
        let recent = || {
            self.free_slots
                .iter()
                .map(|slot| self.slots[slot.0].estimated_bytes)
                .enumerate()
                .rev()
                .take(MAX_SEARCHED_SLOTS)
        };
        let fitting = recent()
            .find(|&(_, capacity)| capacity >= required_bytes && capacity / MAX_OVERSIZE_RATIO <= required_bytes);
        let find_min_growth =
            || recent().filter(|&(_, capacity)| capacity < required_bytes).min_by_key(|&(_, capacity)| -capacity);
        let slot = match fitting.or_else(find_min_growth) {
            Some((index, _)) => self.free_slots.remove(index),
            None => {
                self.slots.push(SlotAllocations::default());
                Slot(self.slots.len() - 1)
            }
        };
        let allocations = &mut self.slots[slot.0];
        allocations.bytes.push(bytes);
        allocations.estimated_bytes = allocations.estimated_bytes.max(required_bytes);
        slot
    }

    pub fn free_slot(&mut self, slot: Slot) {
        self.free_slots.push(slot);
    }

    /// Returns the range of each slot, and the size of the arena.
    pub fn compute_layout(self, sizes: &mut SizeTableBuilder) -> (Vec<SlotRange>, SizeId) {
        let mut end = sizes.intern_constant(0);
        let assign_range = |SlotAllocations { mut bytes, .. }| {
            bytes.sort_by_key(|size| size.0);
            bytes.dedup();
            let slot_bytes = bytes
                .into_iter()
                .fold(sizes.intern_constant(0), |max_bytes, size| sizes.emit_op(SizeOp::Max, max_bytes, size));
            let padded = sizes.emit_op_with_constant(SizeOp::Add, slot_bytes, ALIGNMENT as i64 - 1);
            let cache_line_count = sizes.emit_op_with_constant(SizeOp::Div, padded, ALIGNMENT as i64);
            let rounded = sizes.emit_op_with_constant(SizeOp::Mul, cache_line_count, ALIGNMENT as i64);
            let start = end;
            end = sizes.emit_op(SizeOp::Add, start, rounded);
            SlotRange { start, bytes: slot_bytes }
        };
        (self.slots.into_iter().map(assign_range).collect(), end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allocate_slot_reuses_most_recent_fitting_slot() {
        let (mut plan, mut sizes) = (ArenaPlan::default(), SizeTableBuilder::default());
        let mut allocate =
            |plan: &mut ArenaPlan, bytes: i64| plan.allocate_slot(sizes.intern_constant(bytes), &bytes.into());
        let [first, second, small] = [100_000, 100_000, 1000].map(|bytes| allocate(&mut plan, bytes));
        [first, second, small].into_iter().for_each(|slot| plan.free_slot(slot));
        assert_eq!(allocate(&mut plan, 90_000), second);
        assert_eq!(allocate(&mut plan, 200_001), first, "the largest slot grows least");
        plan.free_slot(second);
        assert_eq!(allocate(&mut plan, 100), small, "a small tensor does not occupy a much larger slot");

        let (spans, total) = plan.compute_layout(&mut sizes);
        let mut offsets: Vec<SizeId> = spans.iter().map(|span| span.start).collect();
        offsets.push(spans[second.0].compute_centered_offset(sizes.intern_constant(90_000), &mut sizes));
        let table = sizes.into_table();
        let values: Vec<i64> = offsets.iter().chain([&total]).map(|size| table[size.0 as usize]).collect();
        assert_eq!(values, [0, 200_064, 300_096, 200_064 + 4992, 301_120]);
    }
}
