use half::{bf16, f16};
use tilery_simulator::{Module, Options};

use crate::{assert_thread_results, build_ptx, launch_with_input, run_kernel};

/// Each case is an instruction without its destination, and the expected bits of the result.
#[track_caller]
fn assert_results(result: &str, cases: &[(&str, u64)]) {
    let store = match result {
        "%p0" => "selp.b64 %d0, 1, 0, %p0;",
        "%h0" => "cvt.u64.u16 %d0, %h0;",
        "%r0" => "cvt.u64.u32 %d0, %r0;",
        _ => "",
    };
    for (instruction, expected) in cases {
        let (opcode, operands) = instruction.split_once(' ').unwrap();
        let (words, _) =
            run_kernel(&format!("{opcode} {result}, {operands}; {store} st.global.b64 [%out], %d0;"), 1, 1).unwrap();
        let actual = u64::from(words[1]) << 32 | u64::from(words[0]);
        assert_eq!(actual, *expected, "{instruction} returned {actual:#x}");
    }
}

#[test]
fn integer_instructions_match_isa() {
    assert_results(
        "%h0",
        &[
            ("add.s16 0x7fff, 2", 0x8001),
            ("mul.hi.s16 -2, 0x4000", 0xffff),
            ("mul.hi.u16 -2, 0x4000", 0x3fff),
            ("shr.s16 0x8000, 0x10000", 0xffff),
            ("shr.u16 -1, 4", 0x0fff),
            ("min.s16 0x8000, 1", 0x8000),
            ("div.s16 0xfff9, 2", 0xfffd),
            ("abs.s16 0xfff9", 7),
        ],
    );
    assert_results(
        "%r0",
        &[
            ("sub.s32 1, 2", 0xffff_ffff),
            ("neg.s32 5", 0xffff_fffb),
            ("mad.lo.s32 -3, 4, 20", 8),
            ("mul.hi.s32 -1, 2", 0xffff_ffff),
            ("mul.hi.u32 -1, 2", 1),
            ("mul.wide.s16 -2, 3", 0xffff_fffa),
            ("rem.s32 -7, 2", 0xffff_ffff),
            ("div.u32 -7, 2", 0x7fff_fffc),
            ("div.s32 0x80000000, -1", 0x8000_0000),
            ("max.s32 -1, 1", 1),
            ("max.u32 -1, 1", 0xffff_ffff),
            ("min.relu.s32 -1, 1", 0),
            ("max.s16x2.relu 0xfffe0002, 0xffff0003", 3),
            ("shl.b32 1, 32", 0),
            ("shr.s32 -8, 100", 0xffff_ffff),
            ("shr.u32 -8, 32", 0),
            ("add.s16x2 0x0001ffff, 0x00010001", 0x0002_0000),
            ("min.s16x2 0x0001ffff, 0x00020001", 0x0001_ffff),
            ("dp4a.u32.s32 0xff010203, 0xff010101, 1000", 751),
            ("dp2a.hi.s32.u32 0xffff0002, 0xff030000, 300", 51),
        ],
    );
    assert_results(
        "%d0",
        &[
            ("add.s64 0xffffffff, 1", 1 << 32),
            ("mul.wide.s32 -1, 2", -2i64 as u64),
            ("mul.wide.u32 -1, 2", 0x1_ffff_fffe),
            ("mul.hi.u64 -1, -1", -2i64 as u64),
            ("mul.hi.s64 -1, -1", 0),
            ("shr.s64 -256, 4", -16i64 as u64),
            ("shl.b64 1, 64", 0),
            ("div.u64 -1, 2", u64::MAX / 2),
            ("min.s64 -1, 1", u64::MAX),
        ],
    );
}

#[test]
fn bit_field_instructions_match_isa() {
    assert_results(
        "%r0",
        &[
            ("clz.b32 1", 31),
            ("clz.b64 0", 64),
            ("popc.b64 -1", 64),
            ("brev.b32 6", 0x6000_0000),
            ("bfe.u32 0xabcd, 4, 8", 0xbc),
            ("bfe.s32 0xabcd, 4, 8", 0xffff_ffbc),
            ("bfe.s32 0x80000000, 40, 1", 0xffff_ffff),
            ("bfe.s32 -1, 3, 0", 0),
            ("bfi.b32 0xff, 0x1000, 4, 4", 0x10f0),
            ("prmt.b32 0x83020100, 0x07060504, 0xb751U", 0xff07_0501),
            ("shf.l.wrap.b32 0xf0000000, 1, 36", 0x1f),
            ("shf.r.clamp.b32 1, 2, 36", 2),
            ("szext.wrap.s32 0x18, 36", 0xffff_fff8),
            ("szext.clamp.u32 0x18, 36", 0x18),
            ("bmsk.clamp.b32 4, 40", 0xffff_fff0),
            ("mov.b32 {1, -1}", 0xffff_0001),
        ],
    );
    assert_thread_results(
        "mov.b32 %r1, 0x80010002; { .reg .b16 t; mov.b32 {t, %h0}, %r1; } cvt.s32.s16 %r0, %h0;",
        1,
        |_| 0xffff_8001,
    );
    assert_thread_results("mov.b64 %d0, {7, %t}; mov.b64 {_, %r0}, %d0;", 3, |t| t);
}

#[test]
fn float_instructions_match_isa() {
    assert_results(
        "%r0",
        &[
            // (1 + 2^-23)^2 - (1 + 2^-22) is lost unless the operation is fused.
            ("fma.rn.f32 0f3F800001, 0f3F800001, 0fBF800002", 0x2880_0000),
            ("div.rn.f32 1.0, 3.0", 0x3eaa_aaab),
            ("sqrt.rn.f32 -1.0", 0x7fff_ffff),
            ("max.f32 0f7FC00000, 1.0", 0x3f80_0000),
            ("max.f32 1.0, 0f7FC00000", 0x3f80_0000),
            ("max.NaN.f32 1.0, 0f7FC00000", 0x7fff_ffff),
            ("min.f32 0.0, -0.0", 0x8000_0000),
            ("max.f32 -0.0, 0.0", 0),
            ("add.f32 0f00000001, 0f00000001", 2),
            ("add.ftz.f32 0f00000001, 0f00000001", 0),
            ("add.sat.f32 1.0, 1.0", 0x3f80_0000),
            ("copysign.f32 -1.0, 2.0", 0xc000_0000),
            ("ex2.approx.ftz.f32 3.0", 0x4100_0000),
            ("add.rn.f16x2 0x3c004000, 0x3c004000", 0x4000_4400),
        ],
    );
    // 1.5 × (1 + 2^-7) is a tie, which the smallest addend breaks.
    assert_results("%h0", &[("fma.rn.bf16 0x3fc0, 0x3f81, 0x8080", 0x3fc1), ("mul.rn.bf16 0x3fc0, 0x3f81", 0x3fc2)]);
    assert_results("%h0", &[("fma.rn.relu.f16 0x3c00, 0xbc00, 0", 0)]);
    assert_results("%d0", &[("rcp.rn.f64 4.0", 0.25f64.to_bits()), ("fma.rn.f64 2.0, 3.0, 1.0", 7f64.to_bits())]);
}

#[test]
fn comparison_instructions_match_isa() {
    assert_results(
        "%p0",
        &[
            ("setp.lt.s32 -1, 0", 1),
            ("setp.lt.u32 -1, 0", 0),
            ("setp.ge.s64 0x100000000, 1", 1),
            ("setp.eq.b16 -1, 0xffff", 1),
            ("setp.ne.f32 0f7FC00000, 0.0", 0),
            ("setp.neu.f32 0f7FC00000, 0.0", 1),
            ("setp.equ.f64 0.0, -0.0", 1),
            ("setp.num.f32 1.0, 2.0", 1),
            ("setp.nan.f16 0x7e00, 0", 1),
            ("testp.infinite.f32 0fFF800000", 1),
            ("not.pred -1", 0),
        ],
    );
    assert_thread_results(
        "setp.lt.f16x2 %p0|%p1, 0x3c000000, 0x00003c00; selp.b32 %r0, 1, 0, %p0; @%p1 mov.b32 %r0, 2;",
        1,
        |_| 1,
    );
}

#[test]
fn conversion_instructions_match_isa() {
    assert_results(
        "%r0",
        &[
            ("cvt.s32.s8 0x180", 0xffff_ff80),
            ("cvt.s8.s32 0x180", 0xffff_ff80),
            ("cvt.sat.u8.s32 -5", 0),
            ("cvt.sat.s8.s32 300", 127),
            ("cvt.rni.s32.f32 2.5", 2),
            ("cvt.rmi.s32.f32 -0.5", 0xffff_ffff),
            ("cvt.rzi.s32.f32 0f7F800000", 0x7fff_ffff),
            ("cvt.rzi.u32.f32 -3.0", 0),
            ("cvt.rzi.s32.f32 0f7FC00000", 0),
            ("cvt.rzi.s32.f64 0d7FF8000000000000", 0x8000_0000),
            ("cvt.rpi.f32.f32 -0.5", 0x8000_0000),
            ("cvt.rn.f32.s32 0", 0),
            ("cvt.rn.f32.s32 16777217", 0x4b80_0000),
            ("cvt.rm.f32.s32 -16777217", 0xcb80_0001),
            ("cvt.rn.f32.u64 0x8000008000000001", 0x5f00_0001),
            ("cvt.rz.f32.u64 -1", 0x5f7f_ffff),
            ("cvt.rna.tf32.f32 0f3F801000", 0x3f80_2000),
            ("cvt.rn.tf32.f32 0f3F801000", 0x3f80_0000),
            ("cvt.rn.f16x2.f32 1.0, 2.0", 0x3c00_4000),
            ("cvt.rn.relu.bf16x2.f32 1.0, -2.0", 0x3f80_0000),
        ],
    );
    assert_results(
        "%h0",
        &[
            ("cvt.rn.f16.f32 65520.0", 0x7c00),
            ("cvt.rz.f16.f32 70000.0", 0x7bff),
            ("cvt.rn.satfinite.f16.f32 -70000.0", 0xfbff),
            ("cvt.rn.f16.f64 0d3FF0020000000001", 0x3c01),
        ],
    );
    assert_results("%d0", &[("cvt.rzi.s64.f32 0f7FC00000", 1 << 63), ("cvt.rn.f64.u64 -1", 0x43f0 << 48)]);
}

#[test]
fn conversion_rounding_matches_host() {
    let words: Vec<u32> = (0..1024u32).map(|i| i.wrapping_mul(0x9e37_79b9) & !0 << (i % 16)).collect();
    type Reference = fn(u32) -> u32;
    let cases: [(&str, Reference); 5] = [
        ("shr.u32 %r0, %r0, 16; cvt.u16.u32 %h0, %r0; cvt.f32.f16 %r0, %h0;", |x| {
            let half = f16::from_bits((x >> 16) as u16);
            if half.is_nan() { 0x7fff_ffff } else { half.to_f32().to_bits() }
        }),
        ("cvt.rn.f16.f32 %h0, %r0; cvt.u32.u16 %r0, %h0;", |x| f16::from_f32(f32::from_bits(x)).to_bits().into()),
        ("cvt.rn.bf16.f32 %h0, %r0; cvt.u32.u16 %r0, %h0;", |x| bf16::from_f32(f32::from_bits(x)).to_bits().into()),
        ("cvt.rn.f32.s32 %r0, %r0;", |x| (x as i32 as f32).to_bits()),
        ("mul.wide.u32 %d0, %r0, %r0; cvt.rn.f32.s64 %r0, %d0;", |x| (u64::from(x).pow(2) as i64 as f32).to_bits()),
    ];
    for (conversion, reference) in cases {
        let body = format!("ld.global.b32 %r0, [%my_in]; {conversion} st.global.b32 [%my_out], %r0;");
        let (actual, _) = launch_with_input(Options::default(), &body, 1, 1024, &words).unwrap();
        for (&word, actual) in words.iter().zip(actual).filter(|(word, _)| !f32::from_bits(**word).is_nan()) {
            assert_eq!(actual, reference(word), "{conversion} of {word:#x}");
        }
    }
}

#[test]
fn parse_error_names_unsupported_construct() {
    for (body, expected_message) in [
        ("wgmma.fence.sync.aligned;", "`wgmma.fence.sync.aligned`: unknown instruction"),
        ("sad.u32 %r0, 1, 2, 3;", "`sad.u32`: unknown instruction"),
        ("add.rz.f32 %r0, 1.0, 2.0;", "unknown modifier `.rz`"),
        ("add.s64 %r0, 1, 2;", "32 bits cannot hold an operand of 64"),
        ("add.s32 %r16, 1, 2;", "`%r16`"),
        ("bra nowhere;", "`nowhere`"),
        ("ld.param.b64 %d0, [out+8];", "parameter"),
        (".shared .b8 more[4];", "`.shared`"),
    ] {
        let error = Module::parse(&build_ptx(body)).err().unwrap();
        assert!(error.line == 16 && error.message.contains(expected_message), "{error}");
    }
}
