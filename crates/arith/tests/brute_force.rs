//! Random expressions over small ranges, negatives included, checked at every point.

use fastrand::Rng;
use tilery_arith::{Cond, Constraints, Index, Op, Var};

/// An unnormalized expression tree: the reference that the normal form must agree with.
enum Tree {
    Const(i64),
    Var(usize),
    Add(Box<[Tree; 2]>),
    Mul(Box<[Tree; 2]>),
    Op(Op, Box<[Tree; 2]>),
}

impl Tree {
    fn generate_random(rng: &mut Rng, depth: u32) -> Tree {
        if depth == 0 {
            return if rng.u8(..4) == 0 { Tree::Const(rng.i64(-8..=8)) } else { Tree::Var(rng.usize(..4)) };
        }
        let choice = rng.u8(..12);
        let left = Tree::generate_random(rng, depth - 1);
        let right = match choice {
            4..10 if rng.u8(..4) > 0 => Tree::Const([2, 3, 4, 6, 8, 12, -2, -1][rng.usize(..8)]),
            _ => {
                let depth = rng.u32(..depth);
                Tree::generate_random(rng, depth)
            }
        };
        let operands = Box::new([left, right]);
        match choice {
            0..4 => Tree::Add(operands),
            4..6 => Tree::Mul(operands),
            6..8 => Tree::Op(Op::Div, operands),
            8..10 => Tree::Op(Op::Mod, operands),
            10 => Tree::Op(Op::Min, operands),
            _ => Tree::Op(Op::Max, operands),
        }
    }

    fn evaluate(&self, point: &[i64]) -> Option<i64> {
        match self {
            Tree::Const(value) => Some(*value),
            Tree::Var(var) => Some(point[*var]),
            Tree::Add(operands) => Some(operands[0].evaluate(point)? + operands[1].evaluate(point)?),
            Tree::Mul(operands) => Some(operands[0].evaluate(point)? * operands[1].evaluate(point)?),
            Tree::Op(op, operands) => op.evaluate(operands[0].evaluate(point)?, operands[1].evaluate(point)?),
        }
    }

    fn to_index(&self, vars: &[Var]) -> Index {
        match self {
            Tree::Const(value) => (*value).into(),
            Tree::Var(var) => (&vars[*var]).into(),
            Tree::Add(operands) => operands[0].to_index(vars) + operands[1].to_index(vars),
            Tree::Mul(operands) => operands[0].to_index(vars) * operands[1].to_index(vars),
            Tree::Op(op, operands) => op.apply(&operands[0].to_index(vars), &operands[1].to_index(vars)),
        }
    }
}

/// A size `n`, then loops `i` (possibly negative), `j` (possibly bounded by `n`) and `k`, under a guard.
struct Domain {
    vars: Vec<Var>,
    constraints: Constraints,
    points: Vec<[i64; 4]>,
}

impl Domain {
    fn generate_random(rng: &mut Rng) -> Domain {
        let vars = vec![Var::size("n"), Var::new("i"), Var::new("j"), Var::new("k")];
        let (first, count, width) = (rng.i64(-4..=1).min(0), rng.i64(1..=6), rng.i64(1..=4));
        let rows = if rng.bool() { Index::from(&vars[0]) } else { rng.i64(1..=4).into() };
        let guard =
            if rng.bool() { Cond::TRUE } else { (&vars[2] * width + &vars[3]).less_than(&vars[0] + rng.i64(0..6)) };
        let mut constraints = Constraints::default();
        constraints.bind_range(&vars[1], &first.into(), &(first + count - 1).into());
        constraints.bind_var(&vars[2], &rows);
        constraints.bind_var(&vars[3], &width.into());
        constraints.assume(&guard);
        let mut domain = Domain { vars, constraints, points: vec![] };
        let inside = Index::from(&domain.vars[2]).less_than(rows) & guard;
        for flat in 0..6 * count * 6 * width {
            let point = [flat % 6, flat / 6 % count + first, flat / 6 / count % 6, flat / 36 / count];
            if inside.evaluate(&domain.build_lookup(&point)) == Some(true) {
                domain.points.push(point);
            }
        }
        domain
    }

    fn build_lookup(&self, point: &[i64; 4]) -> impl Fn(&Var) -> Option<i64> {
        move |var| Some(point[self.vars.iter().position(|known| known == var)?])
    }
}

#[test]
fn simplification_bounds_and_proofs_match_brute_force() {
    let case_count = std::env::var("TILERY_FUZZ_CASES").map_or(6000, |count| count.parse().unwrap());
    let mut proof_count = 0;
    for seed in 0..case_count {
        let rng = &mut Rng::with_seed(seed);
        let (domain, depth) = (Domain::generate_random(rng), rng.u32(1..=4));
        let (tree, constraints) = (Tree::generate_random(rng, depth), &domain.constraints);
        let values: Option<Vec<i64>> = domain.points.iter().map(|point| tree.evaluate(point)).collect();
        let Some(values) = values.filter(|values| !values.is_empty()) else { continue };
        let index = tree.to_index(&domain.vars);
        let simplified = constraints.simplify_index(&index);
        let interval = constraints.compute_interval(&index);
        let varying = &domain.vars[rng.usize(1..4)..];
        let (lower, upper) =
            (constraints.compute_lower_bound(&index, varying), constraints.compute_upper_bound(&index, varying));
        let cond = if rng.bool() { index.less_than(rng.i64(-3..6)) } else { index.equals(rng.i64(-1..3)) };
        let decided = constraints.simplify_cond(&cond);
        for (point, &value) in domain.points.iter().zip(&values) {
            let (lookup, case) = (domain.build_lookup(point), || format!("seed {seed}: {index} at {point:?}"));
            assert_eq!(index.evaluate(&lookup), Some(value), "{}", case());
            assert_eq!(simplified.evaluate(&lookup), Some(value), "{} as {simplified}", case());
            assert!((interval.min..=interval.max).contains(&value), "{} in {interval:?}", case());
            assert!(
                lower.iter().all(|limit| limit.evaluate(&lookup).is_some_and(|limit| limit <= value)),
                "{} over {lower:?}",
                case()
            );
            assert!(upper.iter().all(|limit| limit.evaluate(&lookup) >= Some(value)), "{} under {upper:?}", case());
            assert_eq!(decided.evaluate(&lookup), cond.evaluate(&lookup), "{}: {cond} as {decided}", case());
        }
        assert!(lower.iter().chain(&upper).all(|bound| !varying.iter().any(|var| bound.uses_var(var))), "seed {seed}");
        let min_value = values.iter().min().unwrap();
        assert!(!constraints.can_prove(&index.greater_than(*min_value)), "seed {seed}: {index} reaches {min_value}");
        proof_count += u64::from(constraints.can_prove(&index.greater_equal(*min_value)));
    }
    assert!(proof_count > case_count / 2, "only {proof_count} tight bounds were proved");
}

#[test]
fn reshapes_cancel_with_symbolic_sizes() {
    let (batch, length, offset) = (Var::size("batch"), Var::size("length"), Var::new("at"));
    let shapes = [
        vec![Index::from(&batch), Index::from(&length), 12.into(), 32.into()],
        vec![Index::from(&batch), &length - 2, (&length + 1) / 2],
    ];
    for shape in shapes {
        let mut constraints = Constraints::default().with_bound_var(&offset, &shape.iter().product());
        shape.iter().for_each(|extent| constraints.assume(&extent.greater_than(0)));
        let unflattened = Index::from(&offset).unflatten(&shape);
        assert_eq!(constraints.simplify_index(&Index::flatten(&unflattened, &shape)), Index::from(&offset));

        let mut constraints = Constraints::default();
        let axes: Vec<Var> = shape.iter().map(|_| Var::new("axis")).collect();
        axes.iter().zip(&shape).for_each(|(axis, extent)| constraints.bind_var(axis, extent));
        let indices: Vec<Index> = axes.iter().map(Index::from).collect();
        let unflattened = Index::flatten(&indices, &shape).unflatten(&shape);
        assert_eq!(unflattened.iter().map(|index| constraints.simplify_index(index)).collect::<Vec<_>>(), indices);
    }
}

#[test]
fn fused_index_quotient_is_bounded_by_row_count() {
    let (rows, columns, offset) = (Var::size("rows"), Var::size("columns"), Var::new("at"));
    let constraints = Constraints::default().with_bound_var(&offset, &(&rows * &columns));
    assert!(constraints.can_prove(&(&offset / &columns).is_in_range(&rows)));
    assert!(!constraints.can_prove(&(&offset / &columns).is_in_range(&columns)));
}

#[test]
fn overflow_proves_nothing() {
    let huge = Index::from(i64::MAX) * 4;
    assert_eq!(huge.evaluate(&|_| None), None);
    assert!(
        !Constraints::default().can_prove(&huge.greater_equal(0))
            && !Constraints::default().can_prove(&huge.less_than(0))
    );
}
