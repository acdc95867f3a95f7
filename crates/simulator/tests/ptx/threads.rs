use crate::assert_thread_results;

#[test]
fn diverged_lanes_reconverge_at_shuffle() {
    // The join precedes one of its branches, as it may in LLVM's output.
    let body = "mov.b32 %r0, 0; mov.b32 %r1, %t;
        again: setp.ne.s32 %p0, %r1, 0; @%p0 bra more;
        shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; bra.uni end;
        more: add.s32 %r0, %r0, %r1; add.s32 %r1, %r1, -1; bra.uni again;
        end:";
    assert_thread_results(body, 64, |t| (0..=t ^ 1).sum());
}

#[test]
fn branch_table_selects_target_per_lane() {
    let body = "rem.u32 %r1, %t, 3; cases: .branchtargets one, two, one; brx.idx %r1, cases;
        one: mov.b32 %r0, 1; bra end; two: mov.b32 %r0, 2; end: bar.sync 0;";
    assert_thread_results(body, 40, |t| 1 + u32::from(t % 3 == 1));
}

#[test]
fn inner_scope_shadows_register() {
    assert_thread_results("mov.b32 %r0, 1; { .reg .b32 %r0; mov.b32 %r0, 2; }", 1, |_| 1);
}

#[test]
fn shuffle_modes_read_source_lanes() {
    assert_thread_results("shfl.sync.down.b32 %r0, %t, 3, 31, -1;", 64, |t| if t % 32 < 29 { t + 3 } else { t });
    assert_thread_results("shfl.sync.up.b32 %r0|%p0, %t, 3, 0, -1; @!%p0 mov.b32 %r0, 99;", 32, |t| {
        t.checked_sub(3).unwrap_or(99)
    });
    assert_thread_results("shfl.sync.idx.b32 %r0, %t, 10, 0x181f, -1;", 32, |t| t / 8 * 8 + 2);
    assert_thread_results("shfl.sync.down.b32 %r0, %t, 2, 0x181f, -1;", 32, |t| if t % 8 < 6 { t + 2 } else { t });
    assert_thread_results("shfl.sync.bfly.b32 %r0, %t, 2, 31, 7;", 3, |t| [2, 0x7fff_7fff, 0][t as usize]);
}

#[test]
fn vote_modes_reduce_predicates() {
    assert_thread_results("setp.lt.u32 %p0, %t, 35; vote.sync.ballot.b32 %r0, %p0, -1;", 64, |t| {
        if t < 32 { !0 } else { 7 }
    });
    for (mode, expected) in [("all", [1, 0, 0]), ("any", [1, 1, 0]), ("uni", [1, 0, 1])] {
        let body = format!("setp.ge.u32 %p0, %t, 35; vote.sync.{mode}.pred %p1, !%p0, -1; selp.b32 %r0, 1, 0, %p1;");
        assert_thread_results(&body, 96, |t| expected[t as usize / 32]);
    }
}

#[test]
fn loads_and_stores_address_every_state_space() {
    assert_thread_results("ld.global.nc.b32 %r0, [table+4];", 1, |_| 2);
    assert_thread_results("mov.b64 %d0, primes; mad.wide.u32 %d0, %t, 4, %d0; ld.const.b32 %r0, [%d0];", 3, |t| {
        [2, 3, 5][t as usize]
    });
    assert_thread_results("st.local.v2.b16 [depot+4], {1, -2}; ld.local.s8 %r0, [depot+6];", 40, |_| -2i32 as u32);
    assert_thread_results("ld.global.v2.b64 {%d0, %d1}, [%in+16]; mov.b64 {%r1, %r0}, %d1;", 1, |_| 7);
    let generic = "mov.b64 %d0, depot; cvta.local.u64 %d0, %d0; cvt.u64.u32 %d1, %my_s; cvta.shared.u64 %d1, %d1;
        setp.lt.u32 %p0, %t, 5; selp.b64 %d2, %d0, %d1, %p0; st.b32 [%d2], %t;
        @%p0 ld.local.b32 %r0, [depot]; @!%p0 ld.shared.b32 %r0, [%my_s];";
    assert_thread_results(generic, 40, |t| t);
}

#[test]
fn async_copies_complete_by_group_and_zero_fill() {
    let body = "mad.lo.s32 %r1, %t, 16, %s; mad.wide.u32 %d0, %t, 16, %in; rem.u32 %r2, %t, 5; mul.lo.s32 %r2, %r2, 4;
        cp.async.cg.shared.global [%r1], [%d0], 16, %r2; cp.async.commit_group;
        cp.async.ca.shared.global [%my_s+2048], [%my_in], 4; cp.async.commit_group;
        cp.async.wait_group 1; ld.shared.b32 %r0, [%r1+8];
        cp.async.wait_group 0; ld.shared.b32 %r3, [%my_s+2048]; add.s32 %r0, %r0, %r3;";
    assert_thread_results(body, 64, |t| t + if t % 5 > 2 { 4 * t + 2 } else { 0 });
    assert_thread_results(
        "cp.async.ca.shared.global [%my_s], [0], 4, 0; cp.async.wait_all; ld.shared.b32 %r0, [%my_s];",
        2,
        |_| 0,
    );
}
