//! The registers of a warp, and operations on all their lanes at once.

use multiversion::multiversion;
use tilery_base::gpu::WARP_SIZE;

/// A set of a warp's threads, one bit for each.
pub type LaneMask = u32;

pub type Row = [u32; WARP_SIZE];

/// Represents undefined bits: a NaN as any float, and out of range as an index.
pub const POISON: u32 = 0x7fff_7fff;

/// Like `array::from_fn`, which is not inlined in test builds, and then not vectorized.
#[inline(always)]
pub fn build_array<T: Copy, const N: usize>(item: impl Fn(usize) -> T) -> [T; N] {
    let (mut items, mut index) = ([item(0); N], 0);
    while index < N {
        items[index] = item(index);
        index += 1;
    }
    items
}

#[inline(always)]
pub fn iter_lanes(mut lanes: LaneMask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (lanes != 0).then(|| get_first_lane(lanes));
        lanes &= lanes.wrapping_sub(1);
        lane
    })
}

#[inline(always)]
pub fn get_first_lane(lanes: LaneMask) -> usize {
    lanes.trailing_zeros() as usize % WARP_SIZE
}

#[inline(always)]
pub fn build_lane_mask(predicate: impl Fn(usize) -> bool) -> LaneMask {
    let mut lanes = 0;
    for lane in 0..WARP_SIZE {
        lanes |= LaneMask::from(predicate(lane)) << lane;
    }
    lanes
}

/// The rows that hold the halves of an operand. Constants have rows too, and a predicate is a row's lowest bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register {
    pub low: u32,
    /// Row 0, which holds zeros, if there are only 32 bits.
    pub high: u32,
}

impl Register {
    pub const ZERO: Register = Register { low: 0, high: 0 };

    pub fn is_wide(self) -> bool {
        self.high != 0
    }
}

#[derive(Clone)]
#[repr(align(64))]
struct AlignedRow(Row);

#[derive(Clone)]
pub struct RegisterFile(Vec<AlignedRow>);

impl RegisterFile {
    pub fn new(rows: u32) -> RegisterFile {
        RegisterFile((0..rows).map(|row| AlignedRow([if row == 0 { 0 } else { POISON }; WARP_SIZE])).collect())
    }

    #[inline(always)]
    fn get_row(&self, row: u32) -> &Row {
        &self.0[row as usize].0
    }

    #[inline(always)]
    pub fn get(&self, register: Register) -> &Row {
        self.get_row(register.low)
    }

    #[inline(always)]
    pub fn get_wide(&self, register: Register) -> [u64; WARP_SIZE] {
        let (low, high) = (self.get_row(register.low), self.get_row(register.high));
        build_array(|lane| u64::from(high[lane]) << 32 | u64::from(low[lane]))
    }

    #[inline(always)]
    pub fn get_true_lanes(&self, predicate: Register) -> LaneMask {
        let row = self.get(predicate);
        build_lane_mask(|lane| row[lane] & 1 != 0)
    }

    #[inline(always)]
    fn set_row(&mut self, row: u32, values: &Row, lanes: LaneMask) {
        let row = &mut self.0[row as usize].0;
        if lanes == LaneMask::MAX { *row = *values } else { blend_lanes(row, values, lanes) }
    }

    #[inline(always)]
    pub fn set(&mut self, register: Register, values: &Row, lanes: LaneMask) {
        self.set_row(register.low, values, lanes);
    }

    pub fn copy_register(&mut self, destination: Register, source: Register, lanes: LaneMask) {
        self.set_row(destination.low, &{ *self.get_row(source.low) }, lanes);
        if destination.is_wide() {
            self.set_row(destination.high, &{ *self.get_row(source.high) }, lanes);
        }
    }

    /// Also for a narrow register, which takes the low half.
    #[inline(always)]
    pub fn set_wide(&mut self, register: Register, values: &[u64; WARP_SIZE], lanes: LaneMask) {
        self.set_row(register.low, &build_array(|lane| values[lane] as u32), lanes);
        if register.is_wide() {
            self.set_row(register.high, &build_array(|lane| (values[lane] >> 32) as u32), lanes);
        }
    }
}

#[inline(never)]
fn blend_lanes(row: &mut Row, values: &Row, lanes: LaneMask) {
    for lane in 0..WARP_SIZE {
        let mask = u32::from(lanes & 1 << lane != 0).wrapping_neg();
        row[lane] = values[lane] & mask | row[lane] & !mask;
    }
}

/// An instruction that accesses only registers.
pub type RegisterOp = Box<dyn Fn(&mut RegisterFile, LaneMask) + Send + Sync>;

/// The per-lane operation. It also receives the values of inactive lanes, so it must accept any input.
pub trait LaneOperation<T, const N: usize>: Fn([T; N]) -> T + Send + Sync + 'static {}

impl<T, const N: usize, F: Fn([T; N]) -> T + Send + Sync + 'static> LaneOperation<T, N> for F {}

/// Builds a vectorized operation on operands of at most 32 bits.
pub fn build_narrow_op<const N: usize>(
    destination: Register,
    sources: [Register; N],
    operation: impl LaneOperation<u32, N>,
) -> RegisterOp {
    Box::new(move |registers, lanes| apply_narrow_op(registers, lanes, destination, &sources, &operation))
}

/// Builds a vectorized operation on operands of any width.
pub fn build_wide_op<const N: usize>(
    destination: Register,
    sources: [Register; N],
    operation: impl LaneOperation<u64, N>,
) -> RegisterOp {
    Box::new(move |registers, lanes| apply_wide_op(registers, lanes, destination, &sources, &operation))
}

/// Builds a lane-by-lane operation on operands of any width. It compiles much faster, so rare or non-vectorizable
/// instructions use it.
pub fn build_scalar_op<const N: usize>(
    destination: Register,
    sources: [Register; N],
    operation: impl LaneOperation<u64, N>,
) -> RegisterOp {
    Box::new(move |registers, lanes| apply_scalar_op(registers, lanes, destination, &sources, &operation))
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn apply_narrow_op<const N: usize, F: LaneOperation<u32, N>>(
    registers: &mut RegisterFile,
    lanes: LaneMask,
    destination: Register,
    sources: &[Register; N],
    operation: &F,
) {
    let rows: [&Row; N] = build_array(|operand| registers.get(sources[operand]));
    let mut results = [0; WARP_SIZE];
    for (lane, result) in results.iter_mut().enumerate() {
        *result = operation(build_array(|operand| rows[operand][lane]));
    }
    registers.set(destination, &results, lanes);
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn apply_wide_op<const N: usize, F: LaneOperation<u64, N>>(
    registers: &mut RegisterFile,
    lanes: LaneMask,
    destination: Register,
    sources: &[Register; N],
    operation: &F,
) {
    let lows: [&Row; N] = build_array(|operand| registers.get_row(sources[operand].low));
    let highs: [&Row; N] = build_array(|operand| registers.get_row(sources[operand].high));
    let mut results = [0; WARP_SIZE];
    for (lane, result) in results.iter_mut().enumerate() {
        *result =
            operation(build_array(|operand| u64::from(highs[operand][lane]) << 32 | u64::from(lows[operand][lane])));
    }
    registers.set_wide(destination, &results, lanes);
}

#[inline(never)]
fn apply_scalar_op<const N: usize>(
    registers: &mut RegisterFile,
    lanes: LaneMask,
    destination: Register,
    sources: &[Register; N],
    operation: &dyn LaneOperation<u64, N>,
) {
    let operands = sources.map(|register| registers.get_wide(register));
    let mut results = [0; WARP_SIZE];
    for lane in iter_lanes(lanes) {
        results[lane] = operation(build_array(|operand| operands[operand][lane]));
    }
    registers.set_wide(destination, &results, lanes);
}

/// Combines the parts of an instruction with several results, none of which is also an operand.
pub fn sequence_ops(parts: Vec<RegisterOp>) -> RegisterOp {
    Box::new(move |registers, lanes| parts.iter().for_each(|part| part(registers, lanes)))
}

/// Applies `operation` to both halves of packed operands.
pub fn apply_to_halves<const N: usize>(operands: [u64; N], operation: impl Fn([u64; N]) -> u64) -> u64 {
    operation(operands) & 0xffff | operation(operands.map(|operand| operand >> 16)) << 16
}
