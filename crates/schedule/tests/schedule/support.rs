use tilery_ir::analysis::plan_allocations;
use tilery_ir::{BlockId, Func, Index, Scalar, Var, interpret, parse, structural_equal, verify_func};
use tilery_schedule::{ErrorKind, Result, Schedule, Trace};

/// A schedule of a script, and the function that it starts from.
pub fn parse_schedule(script: &str) -> (Func, Schedule) {
    let func = parse(script).unwrap_or_else(|error| panic!("{error}"));
    (func.clone(), Schedule::new(func))
}

/// A script with one nest for each stage, given as its block's name, axis kinds, extents and body. The axes are
/// `i`, `j`, `k`. A body `start; step` has an init.
pub fn build_staged_script(params: &str, temps: &[&str], stages: &[(&str, &str, &str, &str)]) -> String {
    let mut script = format!("def main({params}):\n");
    for (name, shape) in temps.iter().filter_map(|temp| temp.split_once(": ")) {
        script += &format!("    {name} = T.alloc_buffer({shape})\n");
    }
    for (name, kinds, extents, body) in stages {
        let axes = &["i", "j", "k"][..kinds.len()];
        let loop_vars = axes.join("0, ") + "0";
        script += &format!("    for {loop_vars} in T.grid({extents}):\n        with T.block({name:?}):\n");
        script += &format!("            {} = T.axis.remap({kinds:?}, [{loop_vars}])\n", axes.join(", "));
        script += &match body.split_once("; ") {
            Some((start, step)) => format!("            with T.init():\n                {start}\n            {step}\n"),
            None => format!("            {body}\n"),
        };
    }
    script
}

pub fn find_block(s: &Schedule, name: &str) -> BlockId {
    s.get_block(name).unwrap()
}

/// Checks that a step is rejected with `kind`, and leaves the schedule unchanged.
pub fn assert_rejected<T>(s: &mut Schedule, kind: ErrorKind, step: impl FnOnce(&mut Schedule) -> Result<T>) {
    let before = (s.func().to_string(), s.trace());
    let Err(error) = step(s) else { panic!("accepted:\n{}", s.func()) };
    assert_eq!(error.kind, kind, "{error}");
    assert_eq!((s.func().to_string(), s.trace()), before);
}

/// Factors for `split_loop`, where zero stands for the inferred one.
pub fn to_factors(values: &[i64]) -> Vec<Option<Index>> {
    values.iter().map(|value| (*value != 0).then(|| Index::from(*value))).collect()
}

pub fn split_loop<const N: usize>(s: &mut Schedule, var: &Var, values: [i64; N]) -> [Var; N] {
    s.split(var, &to_factors(&values)).unwrap().try_into().unwrap()
}

/// The `N` innermost loops of a block.
pub fn get_innermost_loops<const N: usize>(s: &Schedule, block: &str) -> [Var; N] {
    let all = s.get_loops(&s.get_block(block).unwrap()).unwrap();
    all[all.len() - N..].to_vec().try_into().unwrap()
}

pub fn clone_vars(vars: &[&Var]) -> Vec<Var> {
    vars.iter().copied().cloned().collect()
}

/// Parameters filled with small integers, whose sums are exact in any order.
pub fn generate_inputs(func: &Func, sizes: &[i64], rng: &mut fastrand::Rng) -> Vec<Vec<u8>> {
    let size = |var: &Var| Some(sizes[func.sizes.iter().position(|known| known == var)?]);
    let mut arrays = Vec::new();
    for param in &func.params {
        let count = param.count_elements().evaluate(&size).unwrap() as usize;
        let mut bytes = vec![0; count * param.dtype().byte_width()];
        (0..count).for_each(|element_index| {
            Scalar::from_int(param.dtype(), rng.i128(-3..=3)).write_element(&mut bytes, element_index)
        });
        arrays.push(bytes);
    }
    arrays
}

/// Numbers rather than bits, since the sign of a zero depends on the order of a sum.
pub fn decode_values(func: &Func, arrays: &[Vec<u8>]) -> Vec<f64> {
    let mut values = Vec::new();
    for (dtype, bytes) in func.params.iter().map(|param| param.dtype()).zip(arrays) {
        values.extend(
            (0..bytes.len() / dtype.byte_width())
                .map(|element_index| Scalar::read_element(dtype, bytes, element_index).to_f64()),
        );
    }
    values
}

/// Whether the schedule's saved trace turns `original` into the same function.
pub fn is_replayable(original: &Func, s: &Schedule) -> Result<bool> {
    let mut replayed = Schedule::new(original.clone());
    Trace::from_json(&s.trace().to_json())?.apply(&mut replayed)?;
    Ok(structural_equal(replayed.func(), s.func()))
}

pub fn assert_same_results(original: &Func, s: &Schedule, sizes: &[i64]) {
    let run = |func: &Func| {
        let mut arrays = generate_inputs(func, sizes, &mut fastrand::Rng::with_seed(1));
        interpret(func, &mut arrays, sizes).unwrap_or_else(|trap| panic!("{trap} at sizes {sizes:?}\n{func}"));
        decode_values(func, &arrays)
    };
    assert!(run(original) == run(s.func()), "the results differ at sizes {sizes:?}\n{}", s.func());
    if verify_func(original).is_ok() {
        verify_func(s.func()).unwrap_or_else(|invalid| panic!("{invalid}"));
    }
    assert!(is_replayable(original, s).unwrap());
}

/// How many times a block runs, under its loops of constant or enclosing extents.
pub fn count_instances(s: &Schedule, name: &str) -> usize {
    fn count_in_loops(s: &Schedule, id: &BlockId, loops: &[Var], known: &mut Vec<(Var, i64)>) -> usize {
        let value = |var: &Var| Some(known.iter().find(|(other, _)| other == var)?.1);
        let [var, inner @ ..] = loops else {
            return s.lookup_block(id).unwrap().predicate.evaluate(&value).unwrap().into();
        };
        let mut total = 0;
        for iteration in 0..s.extent(var).unwrap().evaluate(&value).unwrap() {
            known.push((var.clone(), iteration));
            total += count_in_loops(s, id, inner, known);
            known.pop();
        }
        total
    }
    let id = find_block(s, name);
    count_in_loops(s, &id, &s.get_loops(&id).unwrap(), &mut Vec::new())
}

/// `C = A @ B`, of 13 by 29 and 29 by 19.
pub fn build_matmul_schedule() -> (Func, Schedule) {
    let params = "A: T.Buffer((13, 29)), B: T.Buffer((29, 19)), C: T.Buffer((13, 19))";
    parse_schedule(&build_staged_script(
        params,
        &[],
        &[("C", "SSR", "13, 19, 29", "C[i, j] = 0.0; C[i, j] = C[i, j] + A[i, k] * B[k, j]")],
    ))
}

/// `B = 2 * A` over 64 elements, then `C[i] = consumer` over `extent`.
pub fn build_chain_schedule(extent: &str, consumer: &str) -> (Func, Schedule) {
    let stages = [("B", "S", "64", "B[i] = A[i] * 2.0"), ("C", "S", extent, &format!("C[i] = {consumer}"))];
    parse_schedule(&build_staged_script(&format!("A: T.Buffer(64), C: T.Buffer({extent})"), &["B: 64"], &stages))
}

/// The extents of a temporary once lowering has shrunk it.
pub fn format_allocation_extents(s: &Schedule, name: &str) -> String {
    let all = plan_allocations(s.func());
    format!("{:?}", all.iter().find(|allocation| allocation.buffer.name() == name).unwrap().extents)
}
