use tilery_simulator::TrapKind::{self, *};
use tilery_simulator::{Device, Module, Options};

use crate::{assert_thread_results, build_ptx, launch_with_input, run_kernel};

#[track_caller]
fn assert_traps(kind: TrapKind, body: &str, blocks: u32, threads: u32) {
    let trap = run_kernel(body, blocks, threads).err().unwrap_or_else(|| panic!("no trap in {body}"));
    assert_eq!(trap.kind, kind, "{trap}");
}

#[track_caller]
fn assert_no_trap(body: &str, blocks: u32, threads: u32) {
    run_kernel(body, blocks, threads).unwrap_or_else(|trap| panic!("{trap}"));
}

#[test]
fn trap_reports_line_block_and_thread() {
    let trap = run_kernel("setp.eq.s32 %p0, %b, 2;\n@%p0 ld.global.b32\t%r0, [%my_in+3960];", 3, 64).unwrap_err();
    assert_eq!(
        trap.to_string(),
        "test, line 17 (`@%p0 ld.global.b32 %r0, [%my_in+3960];`), block 2, thread 34: \
         a read of 4 bytes at offset 4096 of a global buffer (4096 bytes) is out of bounds"
    );
}

#[test]
fn out_of_bounds_access_traps() {
    for body in [
        "ld.global.b8 %h0, [%in+-1];",
        "st.global.b8 [%out+4096], 1;",
        "ld.global.b32 %r0, [0];",
        "ld.global.b32 %r0, [%s];",
        "st.shared.b32 [%s+4096], 1;",
        "st.shared.b32 [%s+-4], 1;",
        "st.local.b32 [depot+16], 1;",
        "ld.const.v2.b32 {%r0, %r1}, [primes+8];",
        "cp.async.ca.shared.global [%s], [%in+4096], 4;",
        "cp.async.ca.shared.global [%s+4096], [%in], 4, 0;",
        "ldmatrix.sync.aligned.m8n8.x1.b16 {%r0}, [%in];",
    ] {
        assert_traps(OutOfBounds, body, 1, 32);
    }
}

#[test]
fn misaligned_access_traps() {
    for body in [
        "ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%in+8];",
        "st.shared.b16 [%s+1], 1;",
        "st.local.b32 [depot+2], 1;",
        "cp.async.cg.shared.global [%s], [%in+4], 16, 4;",
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s+8];",
    ] {
        assert_traps(Misaligned, body, 1, 32);
    }
}

#[test]
fn uninitialized_read_traps() {
    assert_traps(Uninitialized, "ld.global.b32 %r0, [%out];", 1, 1);
    assert_traps(Uninitialized, "st.shared.b16 [%s], 1; ld.shared.b32 %r0, [%s];", 1, 1);
    assert_traps(
        Uninitialized,
        "setp.eq.s32 %p0, %t, 0; @%p0 st.local.b32 [depot], 1; ld.local.b32 %r0, [depot];",
        1,
        2,
    );
    assert_traps(Uninitialized, "setp.eq.s32 %p0, %b, 0; @%p0 st.shared.b32 [%s], 1; ld.shared.b32 %r0, [%s];", 2, 1);
}

#[test]
fn unused_vector_elements_skip_bounds_check() {
    let load = |address| format!("ld.const.v4.b32 {{%r1, %r2, %r0, %r3}}, [{address}];");
    assert_thread_results(&load("primes"), 2, |_| 5);
    assert_traps(OutOfBounds, &format!("{} add.s32 %r0, %r0, %r3;", load("primes")), 1, 1);
    assert_traps(Misaligned, &format!("{} add.s32 %r0, %r0, 1;", load("primes+-4")), 1, 1);
}

const WRITE: &str = "st.shared.b32 [%my_s], %t;";
const OVERWRITE: &str = "st.shared.b32 [%my_s], -1;";

fn build_neighbor_read(distance: u32) -> String {
    format!("xor.b32 %r1, %t, {distance}; mad.lo.s32 %r1, %r1, 4, %s; ld.shared.b32 %r0, [%r1];")
}

#[test]
fn shared_memory_race_traps() {
    for distance in [1, 32] {
        let read = build_neighbor_read(distance);
        assert_traps(Race, &format!("{OVERWRITE} bar.sync 0; {WRITE} {read}"), 1, 64);
        assert_traps(Race, &format!("{WRITE} bar.sync 0; {read} {OVERWRITE}"), 1, 64);
        assert_thread_results(&format!("{WRITE} bar.sync 0; {read} bar.sync 0; {OVERWRITE}"), 64, |t| t ^ distance);
    }
    assert_traps(Race, "st.shared.b32 [%s], %t;", 1, 2);
    assert_traps(Race, "shr.u32 %r0, %t, 5; st.shared.b32 [%s], %r0;", 1, 64);
    // The writer is also the last to read.
    let many_readers = "bar.sync 0; ld.shared.b32 %r0, [%s]; setp.eq.s32 %p0, %t, 32; @%p0 st.shared.b32 [%s], 9;";
    assert_traps(Race, &format!("{WRITE} {many_readers}"), 1, 33);
    assert_traps(
        Race,
        &format!("{WRITE} bar.sync 0; ld.shared.v2.b64 {{%d0, %d1}}, [%s]; st.shared.b8 [%my_s+1], 9;"),
        1,
        4,
    );
}

#[test]
fn warp_barriers_order_only_their_members() {
    let exchange = |sync: &str, distance| {
        format!("{OVERWRITE} bar.sync 0; {WRITE} {sync} {} {sync} {OVERWRITE}", build_neighbor_read(distance))
    };
    let halves = "and.b32 %r2, %t, 16; shl.b32 %r2, 0xffff, %r2; bar.warp.sync %r2;";
    assert_no_trap(&exchange("bar.warp.sync -1;", 16), 2, 64);
    assert_no_trap(&exchange(halves, 8), 2, 64);
    assert_traps(Race, &exchange("bar.warp.sync -1;", 32), 1, 64);
    assert_traps(Race, &exchange(halves, 16), 1, 32);
    assert_traps(Race, &exchange("shfl.sync.bfly.b32 %r2, %t, 1, 31, -1;", 1), 1, 32);
}

#[test]
fn race_free_accesses_do_not_trap() {
    assert_no_trap("st.shared.b32 [%s], 7; ld.shared.b32 %r0, [%s]; st.global.b32 [%out], %r0;", 3, 70);
    assert_no_trap("add.s32 %r0, %s, %t; st.shared.b8 [%r0], %t; ld.shared.b8 %h0, [%r0];", 2, 70);
    assert_no_trap("st.volatile.global.b32 [%out], %t; st.relaxed.sys.global.b32 [%out], %b;", 2, 70);
    assert_no_trap("st.global.b32 [%my_out], %t; bar.sync 0; ld.global.b32 %r0, [%out];", 1, 70);
}

#[test]
fn global_memory_race_traps() {
    assert_traps(Race, "st.global.b32 [%my_out], %t; ld.global.b32 %r0, [%out];", 1, 2);
    assert_traps(Race, "bar.sync 0; st.global.b32 [%out], %b; bar.sync 0;", 2, 1);
    assert_traps(
        Race,
        "setp.eq.s32 %p0, %b, 0; @%p0 st.global.b32 [%in], 5; bar.sync 0; ld.global.b32 %r0, [%in];",
        2,
        1,
    );
    assert_traps(
        Race,
        "ld.global.b32 %r0, [%in]; bar.sync 0; setp.eq.s32 %p0, %b, 1; @%p0 st.global.b32 [%in], 5;",
        2,
        64,
    );
    assert_traps(Race, "st.volatile.global.b32 [%out], %t; ld.global.b32 %r0, [%out];", 1, 2);
    launch_with_input(Options::FAST, "st.global.b32 [%out], %b;", 2, 1, &[]).unwrap();
}

#[test]
fn write_to_read_only_memory_traps() {
    assert_traps(ReadOnly, "ld.global.nc.b32 %r0, [%in]; bar.sync 0; st.global.b32 [%in], 1;", 1, 1);
    assert_traps(ReadOnly, "st.global.b32 [%in], 1; bar.sync 0; ld.global.nc.b32 %r0, [%in];", 1, 1);
    assert_traps(ReadOnly, "st.global.b32 [table], 1;", 1, 1);
    assert_no_trap("ld.global.nc.b32 %r0, [%in]; st.global.b32 [%in+4], 9;", 1, 1);
}

#[test]
fn access_to_in_flight_copy_traps() {
    let copy = format!("{OVERWRITE} bar.sync 0; cp.async.ca.shared.global [%my_s], [%my_in], 4;");
    let read = build_neighbor_read(1);
    assert_traps(InFlight, &format!("{copy} cp.async.commit_group; bar.sync 0; {read}"), 1, 32);
    assert_traps(InFlight, &format!("{copy} cp.async.wait_group 0; bar.sync 0; {read}"), 1, 32);
    assert_traps(InFlight, &format!("{copy} cp.async.commit_group; cp.async.wait_group 1; bar.sync 0; {read}"), 1, 32);
    assert_traps(InFlight, &format!("{copy} {OVERWRITE}"), 1, 32);
    assert_traps(Race, &format!("{copy} bar.sync 0; cp.async.wait_all; {read}"), 1, 32);
    assert_traps(Race, &format!("{WRITE} bar.sync 0; {read} cp.async.ca.shared.global [%my_s], [%in], 4;"), 1, 32);
    assert_traps(Illegal, "cp.async.ca.shared.global [%s], [%in], 4, 8;", 1, 1);
    assert_thread_results(&format!("{copy} cp.async.wait_all; bar.sync 0; {read}"), 32, |t| t ^ 1);
}

#[test]
fn divergent_collective_traps() {
    for collective in [
        "bar.sync 0;",
        "bar.warp.sync -1;",
        "shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;",
        "vote.sync.any.pred %p1, %p0, -1;",
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s];",
        "mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%r0, %r1, %r2, %r3}, {0, 0}, {0}, {0, 0, 0, 0};",
    ] {
        assert_traps(Divergence, &format!("setp.eq.s32 %p0, %t, 7; @%p0 ret; {collective}"), 1, 32);
        assert_traps(Divergence, &format!("setp.eq.s32 %p0, %t, 7; @%p0 {collective} @!%p0 {collective}"), 1, 32);
    }
    assert_traps(Divergence, "setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 0;", 1, 64);
    assert_traps(Divergence, "setp.lt.u32 %p0, %t, 32; @!%p0 bar.sync 0;", 1, 64);
    assert_traps(Divergence, "setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 0; @!%p0 bar.sync 0;", 1, 64);
    assert_traps(Divergence, "shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;", 1, 48);
    assert_traps(Divergence, "shfl.sync.bfly.b32 %r0, %t, 1, 31, 0xffff;", 1, 32);
    assert_traps(Illegal, "trap;", 1, 1);
}

#[test]
fn launch_rejects_invalid_configuration() {
    let module = Module::parse(&build_ptx("").replace("out) {", "out) .maxntid 2000, 1, 1 {")).unwrap();
    let fixed = Module::parse(".entry test() .reqntid 64 { ret; }").unwrap();
    let mut device = Device::default();
    for result in [
        device.launch_kernel(&module, "test", 1, 1025, 0, &[0, 0]),
        device.launch_kernel(&module, "test", 0, 1, 0, &[0, 0]),
        device.launch_kernel(&module, "test", 1, 1, 228 << 10, &[0, 0]),
        device.launch_kernel(&module, "test", 1, 1, 0, &[0]),
        device.launch_kernel(&module, "other", 1, 1, 0, &[0, 0]),
        device.launch_kernel(&fixed, "test", 1, 32, 0, &[]),
    ] {
        assert_eq!(result.unwrap_err().kind, Launch);
    }
}

#[test]
fn use_after_free_traps() {
    let module = Module::parse(&build_ptx("ld.global.b8 %h0, [%in];")).unwrap();
    let mut device = Device::default();
    let (source, copy) = (device.upload(&[1, 2]), device.allocate(2));
    device.copy_memory(copy, source + 1, 1).unwrap();
    device.free(source).unwrap();
    let mut bytes = [0; 2];
    device.read_memory(copy, &mut bytes).unwrap();
    assert_eq!(bytes, [2, 0xff]);
    assert_eq!(device.launch_kernel(&module, "test", 1, 1, 0, &[source, 0]).unwrap_err().kind, OutOfBounds);
    assert!(device.free(source).is_err() && device.write_memory(copy + 1, &[0, 0]).is_err());
}
