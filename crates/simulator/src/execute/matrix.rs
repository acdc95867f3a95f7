//! `ldmatrix` and `mma`, with the layouts of "Warp Level Matrix Multiply-Accumulate Instructions" in the PTX ISA.
//!
//! There, a lane's *group* is its index divided by four, and its *member* index in the group is the remainder.

use multiversion::multiversion;
use tilery_base::gpu::WARP_SIZE;

use super::BlockExecutor;
use super::access::{WarpAccess, compute_addresses, get_element_bytes};
use crate::error::{ExecutionResult, LaneTrap, TrapKind};
use crate::memory::{AccessKind, SHARED_WINDOW, split_address};
use crate::module::{Address, MmaOp, StateSpace};
use crate::registers::{LaneMask, Register, RegisterFile, Row, build_array, iter_lanes};
use crate::types::{Float, Scalar, Type, decode_f16, to_canonical_bits};

impl BlockExecutor<'_> {
    /// Lane 8m + r supplies the address of row r of matrix m. A group receives a row, or a column if `transposed`.
    pub(super) fn load_matrices(
        &mut self,
        registers: &mut RegisterFile,
        source: Address,
        transposed: bool,
        destinations: &[Register],
    ) -> ExecutionResult {
        let (addresses, lanes) =
            (&compute_addresses(registers, source), LaneMask::MAX >> (WARP_SIZE - 8 * destinations.len()));
        if source.space == StateSpace::Generic
            && let Some(lane) =
                iter_lanes(lanes).find(|&lane| split_address(addresses[lane]).0 != split_address(SHARED_WINDOW).0)
        {
            return Err(LaneTrap::new(TrapKind::OutOfBounds, lane, "a matrix must be in shared memory"));
        }
        let mut rows = [[0; 16]; WARP_SIZE];
        let warp_access = WarpAccess {
            space: source.space,
            addresses,
            lanes,
            bytes: 16,
            access: AccessKind::Read,
            can_pair_lanes: false,
        };
        self.read_memory(warp_access, &mut rows)?;
        for (&register, rows) in destinations.iter().zip(rows.as_chunks::<8>().0) {
            let element = |row: usize, column| u32::from(u16::from_le_bytes(get_element_bytes(&rows[row], column)));
            let fragment = match transposed {
                false => build_array(|lane| u32::from_le_bytes(get_element_bytes(&rows[lane / 4], lane % 4))),
                true => build_array(|lane| element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16),
            };
            registers.set(register, &fragment, LaneMask::MAX);
        }
        Ok(())
    }
}

/// For each lane, the `element`th value of a register, counted from its low bits.
#[inline(always)]
fn unpack_fragment_elements(row: &Row, ty: Type, element: u32) -> [f32; WARP_SIZE] {
    let shift = element * ty.get_bit_width();
    match ty.scalar {
        Scalar::Float(Float::F16) => build_array(|lane| decode_f16(row[lane] >> shift)),
        Scalar::Float(Float::Bf16) => build_array(|lane| f32::from_bits(row[lane] >> shift << 16)),
        Scalar::Float(_) => build_array(|lane| f32::from_bits(row[lane] & !0x1fff)),
        _ if ty.as_integer().signed => build_array(|lane| f32::from((row[lane] >> shift) as i8)),
        _ => build_array(|lane| f32::from((row[lane] >> shift) as u8)),
    }
}

/// With n values per register, value e of a lane's register r is at
///
/// | | row | column |
/// |---|---|---|
/// | A | group + 8 (r mod 2) | 4n (r div 2) + n member + e |
/// | B | 4n r + n member + e | group |
/// | C, D | group + 8 (r div 2) | 2 member + r mod 2 |
///
/// The multiplications are exact in float32, and so is the accumulation of 8-bit operands. The ISA leaves other
/// rounding unspecified.
#[multiversion(targets("x86_64+avx2+fma"))]
pub fn execute_mma(registers: &mut RegisterFile, op: &MmaOp) {
    let mut accumulators = [[0f32; 8]; 16];
    for (&b, a) in op.b.iter().zip(op.a.as_chunks::<2>().0) {
        for element in 0..32 / op.a_type.get_bit_width() {
            let b = unpack_fragment_elements(registers.get(b), op.b_type, element);
            let b_rows: [[f32; 8]; 4] = build_array(|member| build_array(|group| b[4 * group + member]));
            for (&a, accumulators) in a.iter().zip(accumulators.as_chunks_mut::<8>().0) {
                let a = unpack_fragment_elements(registers.get(a), op.a_type, element);
                for (accumulators, a_row) in accumulators.iter_mut().zip(a.as_chunks::<4>().0) {
                    for (a, b_row) in a_row.iter().zip(&b_rows) {
                        *accumulators = build_array(|column| accumulators[column] + a * b_row[column]);
                    }
                }
            }
        }
    }
    let results: [Row; 4] = build_array(|r| {
        let (c, sum) =
            (registers.get(op.c[r]), |lane: usize| accumulators[lane / 4 + 8 * (r / 2)][lane % 4 * 2 + r % 2]);
        match op.a_type.scalar {
            Scalar::Float(_) => build_array(|lane| to_canonical_bits(f32::from_bits(c[lane]) + sum(lane))),
            _ if op.saturate => build_array(|lane| (c[lane] as i32).saturating_add(sum(lane) as i32) as u32),
            _ => build_array(|lane| c[lane].wrapping_add_signed(sum(lane) as i32)),
        }
    });
    op.d.iter().zip(&results).for_each(|(&d, result)| registers.set(d, result, LaneMask::MAX));
}
