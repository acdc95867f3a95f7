//! Every row of the instruction table against its description.

use fastrand::Rng;
use tilery_base::{Isa, Target};
use tilery_codegen::{ListingFormat, generate_listing};
use tilery_ir::{Func, Instruction, InstructionOperation, Scope, interpret, parse, verify_func};
use tilery_schedule::ErrorKind::InvalidArgument;
use tilery_schedule::{Intrinsic, Schedule, Trace};
use tilery_simulator::InstructionClass;

use crate::fuzz::native::NativeKernel;
use crate::simulated::SimulatedKernel;
use crate::support::{
    build_staged_script, decode_values, find_block, generate_inputs, get_innermost_loops, is_replayable,
    parse_schedule, split_loop,
};

/// Saved by the first release: `Intrinsic.matrix_product("float16")` applied to its own description.
const VERSION_1_TRACE: &str = include_str!("trace_v1_tensorize.json");

fn get_dot_instructions() -> impl Iterator<Item = &'static Instruction> {
    Instruction::ALL.iter().filter(|instruction| instruction.as_dot().is_some())
}

/// The description of `instruction`, tensorized with it.
fn tensorize_description(instruction: &Instruction) -> Schedule {
    let description = instruction.build_description();
    let mut schedule = Schedule::new(description.clone());
    let [lane, _] = get_innermost_loops(&schedule, "product");
    schedule.tensorize(&lane, &instruction.into()).unwrap();
    assert!(is_replayable(&description, &schedule).unwrap());
    schedule
}

/// Half of the bytes are extreme, so that sums saturate and wrap.
fn generate_full_range_arrays(func: &Func, random: &mut Rng) -> Vec<Vec<u8>> {
    let mut generate_byte = |_| if random.bool() { random.u8(..) } else { [0, 0x7f, 0x80, 0xff][random.usize(..4)] };
    let byte_counts = func.params.iter().map(|x| x.count_elements().constant_term() as usize * x.dtype().byte_width());
    byte_counts.map(|count| (0..count).map(&mut generate_byte).collect()).collect()
}

fn run_interpreter(func: &Func, mut arrays: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    interpret(func, &mut arrays, &[]).unwrap();
    arrays
}

fn expand_dots(func: &Func) -> Func {
    let body = func.body.iter().map(|stmt| stmt.map_exprs(&mut |expr| expr.expand_dots())).collect();
    Func { body, ..func.clone() }
}

#[test]
fn find_by_name_returns_each_instruction() {
    for instruction in Instruction::ALL {
        assert_eq!(Intrinsic::from(instruction).get_instruction(), Some(instruction));
    }
}

/// Native code uses the instruction if the host has it, and the expansion otherwise.
#[test]
fn dot_instructions_compute_their_descriptions() {
    let mut random = Rng::with_seed(0);
    for instruction in get_dot_instructions() {
        let (description, tensorized) =
            (instruction.build_description(), tensorize_description(instruction).into_func());
        verify_func(&tensorized).unwrap();
        let (reparsed, expanded) = (parse(&tensorized.to_string()).unwrap(), expand_dots(&tensorized));
        assert_eq!(reparsed.to_string(), tensorized.to_string());
        let native = NativeKernel::compile(&tensorized).unwrap();
        for _ in 0..50 {
            let arrays = generate_full_range_arrays(&description, &mut random);
            let expected = run_interpreter(&description, arrays.clone());
            assert_eq!(native.run(&arrays, &[]).unwrap(), expected, "{} as native code", instruction.name);
            for func in [&reparsed, &expanded] {
                assert_eq!(run_interpreter(func, arrays.clone()), expected, "{func}");
            }
        }
    }
}

#[test]
fn a_dot_instruction_is_emitted_exactly_when_the_target_supports_it() {
    for instruction in get_dot_instructions() {
        let func = tensorize_description(instruction).into_func();
        let mnemonic = instruction.name.split('_').next().unwrap();
        let is_emitted = |func: &Func, target: &Target| {
            generate_listing(func, target, ListingFormat::Asm).unwrap().contains(mnemonic)
        };
        let baselines = [Isa::Avx2, Isa::Avx512, Isa::Neon].map(Target::from_isa);
        let extended = baselines.clone().map(|target| target.with_features(instruction.required_features.to_vec()));
        let target = extended.iter().find(|target| instruction.is_supported(target));
        let target = target.unwrap_or_else(|| panic!("no ISA enables the features of {}", instruction.name));
        assert!(is_emitted(&func, target), "{}", instruction.name);
        let baseline = Target::from_isa(target.isa);
        assert_eq!(is_emitted(&func, &baseline), instruction.is_supported(&baseline), "{}", instruction.name);
    }
}

/// Version 1 tuning records of integer kernels are keyed by the fingerprint of the expansion.
#[test]
fn a_dot_product_has_the_fingerprint_of_its_expansion() {
    let parse_kernel = |value: &str| {
        let params = "A: T.Buffer(8, 'int32'), B: T.Buffer(8, 'int32'), C: T.Buffer(8, 'int32')";
        parse_schedule(&build_staged_script(params, &[], &[("C", "S", "8", &format!("C[i] = {value}"))])).0
    };
    let expansion = "(A[i] << 16 >> 16) * (B[i] << 16 >> 16) + (A[i] << 0 >> 16) * (B[i] << 0 >> 16)";
    assert_eq!(
        parse_kernel("T.dot2_i16(A[i], B[i])").compute_fingerprint(),
        parse_kernel(expansion).compute_fingerprint()
    );
}

/// A matmul with the tile shape of `instruction` and four reduction steps, staged for tensor cores.
fn schedule_staged_matmul(instruction: &Instruction, intrinsic: &Intrinsic) -> (Func, Schedule) {
    let ([left, right, accumulator], depth) =
        (instruction.operation.get_dtypes(), instruction.operation.get_extents()[2]);
    let params = format!(
        "A: T.Buffer((16, {0}), '{left}'), B: T.Buffer((8, {0}), '{right}'), C: T.Buffer((16, 8), '{accumulator}')",
        4 * depth
    );
    let body = format!(
        "C[i, j] = T.{accumulator}(0); C[i, j] += T.Cast('{accumulator}', A[i, k]) * T.Cast('{accumulator}', B[j, k])"
    );
    let (func, mut schedule) =
        parse_schedule(&build_staged_script(&params, &[], &[("C", "SSR", &format!("16, 8, {}", 4 * depth), &body)]));
    let (matmul, [i, j, k]) = (find_block(&schedule, "C"), get_innermost_loops(&schedule, "C"));
    let ([tile, i], [step, k]) = (split_loop(&mut schedule, &i, [0, 16]), split_loop(&mut schedule, &k, [0, depth]));
    schedule.reorder(&[tile.clone(), step.clone(), i.clone(), j, k]).unwrap();
    let write_back = schedule.cache_write(&matmul, 0, Scope::Accumulator).unwrap();
    schedule.reverse_compute_at(&write_back, &tile, false).unwrap();
    for operand in 0..2 {
        let fragment = schedule.cache_read(&matmul, operand, Scope::Fragment).unwrap();
        schedule.compute_at(&fragment, &step, false).unwrap();
    }
    schedule.decompose_reduction(&matmul, &step).unwrap();
    schedule.tensorize(&i, intrinsic).unwrap();
    schedule.bind(&tile, "blockIdx.x".parse().unwrap()).unwrap();
    (func, schedule)
}

#[test]
fn matmul_instructions_compute_their_descriptions() {
    for instruction in Instruction::ALL.iter().filter(|x| matches!(x.operation, InstructionOperation::Matmul { .. })) {
        let (func, schedule) = schedule_staged_matmul(instruction, &instruction.into());
        let arrays = generate_inputs(&func, &[], &mut Rng::with_seed(0));
        let (actual, counts) = SimulatedKernel::compile(schedule.func()).unwrap().run(&arrays, &[]).unwrap();
        assert_eq!(
            decode_values(&func, &actual),
            decode_values(&func, &run_interpreter(&func, arrays)),
            "{}",
            instruction.name
        );
        assert_eq!(counts.get_instruction_count(InstructionClass::Matrix), 4, "{}", instruction.name);
    }
}

#[test]
fn custom_intrinsic_never_matches_builtin_instruction() {
    let instruction = Instruction::find_by_name("mma_m16n8k16_float16").unwrap();
    let description = instruction.build_description();
    let similar_name = Intrinsic::new("mma_m16n8k16_custom", description.clone(), description.clone()).unwrap();
    let mut schedule = Schedule::new(description.clone());
    let [row, _, _] = get_innermost_loops(&schedule, "product");
    schedule.tensorize(&row, &similar_name).unwrap();
    let arrays = generate_inputs(&description, &[], &mut Rng::with_seed(0));
    let (_, counts) = SimulatedKernel::compile(schedule.func()).unwrap().run(&arrays, &[]).unwrap();
    assert_eq!(counts.get_instruction_count(InstructionClass::Matrix), 0);

    let error = Intrinsic::new("mma_m16n8k32_int8", description.clone(), description).unwrap_err();
    assert_eq!(error.kind, InvalidArgument);
}

#[test]
fn a_version_1_trace_selects_the_same_instruction() {
    let instruction = Instruction::find_by_name("mma_m16n8k16_float16").unwrap();
    let mut schedule =
        Schedule::new(parse(&instruction.build_description().to_string().replace("\"product\"", "\"C\"")).unwrap());
    Trace::from_json(VERSION_1_TRACE).unwrap().apply(&mut schedule).unwrap();
    let tensorized = schedule.lookup_block(&find_block(&schedule, "C_o")).unwrap();
    assert_eq!(tensorized.get_matmul_instruction(), Some(instruction));
}
