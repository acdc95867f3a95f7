use tilery_base::gpu::{Launch, Module, Parameter, Step};
use tilery_simulator::{Buffer, Device, TrapKind};

const PTX: &str = "
    .entry copy(.param .u64 to, .param .u64 from) {
        .reg .b64 %d<3>;
        ld.param.b64 %d0, [to]; ld.param.b64 %d1, [from];
        ld.global.nc.b8 %d2, [%d1]; st.global.b8 [%d0], %d2;
    }
    .entry append(.param .u64 to, .param .u64 from, .param .u64 at, .param .u64 limit, .param .u64 status) {
        .reg .pred %p;
        .reg .b64 %d<6>;
        ld.param.b64 %d0, [to]; ld.param.b64 %d1, [from]; ld.param.b64 %d2, [at];
        ld.param.s32 %d3, [limit]; ld.param.b64 %d4, [status];
        setp.ge.s64 %p, %d2, %d3; @%p st.global.b32 [%d4], 4; @%p ret;
        ld.global.b8 %d5, [%d1]; add.s64 %d5, %d5, %d2; add.s64 %d0, %d0, %d2; st.global.b8 [%d0], %d5;
    }";

#[test]
fn steps_share_workspace_and_report_status() {
    let launch = |entry: &str, blocks, parameters: &[Parameter]| {
        Step::Launch(Launch {
            entry: entry.into(),
            block_count_index: blocks,
            threads_per_block: 1,
            shared_bytes: 0,
            parameters: parameters.into(),
        })
    };
    let (workspace, status) = (Parameter::Workspace, Parameter::Status);
    let append =
        launch("append", 2, &[Parameter::Buffer(1), workspace, Parameter::LoopCounter(0), Parameter::Size(0), status]);
    let steps = vec![
        launch("copy", 2, &[workspace, Parameter::Buffer(0)]),
        launch("never", 3, &[]),
        Step::Repeat { count: 1, body: vec![append] },
    ];
    let module = Module { ptx: PTX.into(), steps };
    let run = |limit, count| {
        let mut output = [0; 3];
        let buffers = &mut [Buffer::Input(&[7]), Buffer::Output(&mut output)];
        let result = Device::default().run_module(&module, buffers, &[limit, count, 1, -1], 1);
        result.map(|result| (result.status, result.counters.launches, output)).map_err(|trap| trap.kind)
    };
    assert_eq!(run(3, 3), Ok((0, 4, [7, 8, 9])));
    assert_eq!(run(2, 3), Ok((4, 4, [7, 8, 0xff])));
    assert_eq!(run(3, 2), Err(TrapKind::Uninitialized));
}
