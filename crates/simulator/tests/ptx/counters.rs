use tilery_simulator::InstructionClass;

use crate::run_kernel;

#[test]
fn global_loads_count_sectors() {
    for (stride, offset, sectors) in [(4, 0, 4), (4, 4, 5), (-4, 124, 4), (0, 0, 1), (64, 0, 32)] {
        let body = format!("mad.wide.s32 %d0, %t, {stride}, %in; ld.global.b32 %r0, [%d0+{offset}];");
        let (_, counters) = run_kernel(&body, 1, 32).unwrap();
        assert_eq!((counters.global_sectors, counters.global_bytes), (sectors, 128), "{body}");
    }
}

#[test]
fn shared_stores_count_bank_conflicts() {
    let (word, vector) = ("st.shared.b32 [%r0], 0;", "st.shared.v2.b64 [%r0], {0, 0};");
    for (store, stride, expected) in [
        (word, 4, (1, 1)),
        (word, 0, (1, 1)),
        (word, 8, (2, 1)),
        (word, 128, (32, 1)),
        (word, 132, (1, 1)),
        ("st.shared.b8 [%r0], 0;", 1, (1, 1)),
        (vector, 16, (4, 4)),
        (vector, 64, (16, 4)),
        (vector, 80, (4, 4)),
    ] {
        let (_, counters) = run_kernel(&format!("mad.lo.s32 %r0, %t, {stride}, %s; {store}"), 1, 32).unwrap();
        assert_eq!((counters.shared_wavefronts, counters.ideal_shared_wavefronts), expected, "{store} by {stride}");
    }
}

#[test]
fn diverged_lanes_reconverge_after_loop() {
    let body = "mov.b32 %r0, 0; bra.uni again;
        done: add.f32 %r1, 1.0, 1.0; bar.sync 0; ret;
        again: add.s32 %r0, %r0, 1; setp.le.u32 %p0, %r0, %t; @%p0 bra more; bra.uni done;
        more: bra.uni again;";
    let (_, counters) = run_kernel(body, 3, 64).unwrap();
    assert_eq!((counters.get_instruction_count(InstructionClass::Float), counters.barriers), (6, 3));
}
