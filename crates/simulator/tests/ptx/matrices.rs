//! The fragment layouts are written out case by case, as in the PTX ISA.

use half::{bf16, f16};
use tilery_simulator::Options;

use crate::{assert_thread_results, launch_with_input};

/// Maps a lane's group, its index in the group and an element index to a row and a column.
type FragmentLayout = fn(usize, usize, usize) -> (usize, usize);

const A_16_BITS: FragmentLayout = |group, member, i| {
    let row = if i < 2 || (4..6).contains(&i) { group } else { group + 8 };
    (row, member * 2 + (i & 1) + if i < 4 { 0 } else { 8 })
};
const B_16_BITS: FragmentLayout = |group, member, i| (member * 2 + (i & 1) + if i < 2 { 0 } else { 8 }, group);
const A_TF32: FragmentLayout =
    |group, member, i| ([group, group + 8, group, group + 8][i], [member, member, member + 4, member + 4][i]);
const B_TF32: FragmentLayout = |group, member, i| ([member, member + 4][i], group);
const A_8_BITS: FragmentLayout = |group, member, i| {
    let row = if i < 4 || (8..12).contains(&i) { group } else { group + 8 };
    (row, member * 4 + (i & 3) + if i < 8 { 0 } else { 16 })
};
const B_8_BITS: FragmentLayout = |group, member, i| (member * 4 + (i & 3) + if i < 4 { 0 } else { 16 }, group);
const ACCUMULATOR: FragmentLayout = |group, member, i| (if i < 2 { group } else { group + 8 }, member * 2 + (i & 1));

fn encode_element(ty: &str, value: i32) -> u32 {
    match ty {
        "f16" => f16::from_f32(value as f32).to_bits().into(),
        "bf16" => bf16::from_f32(value as f32).to_bits().into(),
        // The low bits must be ignored.
        "tf32" => (value as f32).to_bits() | 0x1fff,
        "f32" => (value as f32).to_bits(),
        "s32" => value as u32,
        _ => u32::from(value as u8),
    }
}

fn assert_mma_result(
    reduction_extent: usize,
    [accumulator_type, a_type, b_type]: [&str; 3],
    a_layout: FragmentLayout,
    b_layout: FragmentLayout,
) {
    let value = |ty: &str, seed: usize| (seed * seed * 31 % 251) as i32 - if ty == "u8" { 0 } else { 125 };
    let a = |(row, column): (usize, usize)| value(a_type, row * 37 + column);
    let b = |(row, column): (usize, usize)| value(b_type, row * 11 + column + 5);
    let c = |(row, column): (usize, usize)| (row * 8 + column) as i32;
    let d = |(row, column)| c((row, column)) + (0..reduction_extent).map(|k| a((row, k)) * b((k, column))).sum::<i32>();
    let register = |ty, count: usize, element: &dyn Fn(usize) -> i32, r: usize| -> u32 {
        (0..count).map(|e| encode_element(ty, element(r * count + e)) << (32 / count * e)).sum()
    };
    let (mut input, mut expected) = (Vec::new(), Vec::new());
    for (group, member) in (0..32).map(|lane| (lane >> 2, lane % 4)) {
        input.extend((0..4).map(|r| register(a_type, reduction_extent / 8, &|i| a(a_layout(group, member, i)), r)));
        input.extend((0..4).map(|i| encode_element(accumulator_type, c(ACCUMULATOR(group, member, i)))));
        input.extend((0..4).map(|r| register(b_type, reduction_extent / 8, &|i| b(b_layout(group, member, i)), r % 2)));
        expected.extend((0..4).map(|i| encode_element(accumulator_type, d(ACCUMULATOR(group, member, i)))));
    }
    let body = format!(
        "mad.wide.u32 %d0, %t, 48, %in; mad.wide.u32 %d1, %t, 16, %out;
        ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%d0];
        ld.global.v4.b32 {{%r4, %r5, %r6, %r7}}, [%d0+16];
        ld.global.v2.b32 {{%r8, %r9}}, [%d0+32];
        mma.sync.aligned.m16n8k{reduction_extent}.row.col.{accumulator_type}.{a_type}.{b_type}.{accumulator_type}
            {{%r4, %r5, %r6, %r7}}, {{%r0, %r1, %r2, %r3}}, {{%r8, %r9}}, {{%r4, %r5, %r6, %r7}};
        st.global.v4.b32 [%d1], {{%r4, %r5, %r6, %r7}};"
    );
    assert_eq!(
        launch_with_input(Options::default(), &body, 1, 32, &input).unwrap().0[..128],
        expected,
        "{a_type} by {b_type}"
    );
}

#[test]
fn mma_matches_reference_matmul() {
    assert_mma_result(16, ["f32", "f16", "f16"], A_16_BITS, B_16_BITS);
    assert_mma_result(16, ["f32", "bf16", "bf16"], A_16_BITS, B_16_BITS);
    assert_mma_result(8, ["f32", "tf32", "tf32"], A_TF32, B_TF32);
    for (a, b) in [("s8", "s8"), ("u8", "s8"), ("s8", "u8"), ("u8", "u8")] {
        assert_mma_result(32, ["s32", a, b], A_8_BITS, B_8_BITS);
    }
}

#[test]
fn ldmatrix_loads_fragment_layouts() {
    // Each element holds its index, and the row addresses are reversed.
    let fill = "mad.lo.s32 %r1, %t, 0x20002, 0x10000; st.shared.b32 [%my_s], %r1; bar.sync 0;
        mov.u32 %r1, %laneid; xor.b32 %r1, %r1, 31; mad.lo.s32 %r1, %r1, 16, %s;";
    let element = |matrix: u32, row: u32, column: u32| (31 - 8 * matrix - row) * 8 + column;
    for (count, registers, matrix) in
        [(1, "%r0", 0), (2, "%r2, %r0", 1), (4, "%r2, %r3, %r0, %r4", 2), (4, "_, _, _, %r0", 3)]
    {
        let load =
            |trans| format!("{fill} ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {{{registers}}}, [%r1];");
        let pair = |t: u32, element: &dyn Fn(u32, u32) -> u32| {
            element(t % 32 / 4, t % 4 * 2) | element(t % 32 / 4, t % 4 * 2 + 1) << 16
        };
        assert_thread_results(&load(""), 128, |t| pair(t, &|row, column| element(matrix, row, column)));
        assert_thread_results(&load(".trans"), 128, |t| pair(t, &|row, column| element(matrix, column, row)));
    }
}
