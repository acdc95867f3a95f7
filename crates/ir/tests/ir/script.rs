use fastrand::Rng;
use tilery_ir::te::{Tensor, create_func};
use tilery_ir::{DType, Expr, Scalar, parse, structural_equal, verify_func};

use crate::{build_script, interpret_func, parse_kernel, run_kernel};

const PRINTED_SCRIPTS: [&str; 2] = [include_str!("scripts/matmul.tir"), include_str!("scripts/operators.tir")];
const TVM_SCRIPT: &str = include_str!("scripts/pasted.tir");

#[test]
fn printed_scripts_round_trip() {
    for text in PRINTED_SCRIPTS {
        let func = parse(text).unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(func.to_string(), text);
        verify_func(&func).unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
fn inline_sum_prints_verifies_and_runs() {
    let text = "@T.prim_func\ndef prefix(X: T.Buffer((4,), \"float32\"), Y: T.Buffer((4,), \"float32\")):\n    \
        for i in range(4):\n        Y[i] = T.inline_sum(i + 1, lambda k: (t := X[k] + X[0]) * t)\n";
    let func = parse(text).unwrap_or_else(|error| panic!("{error}"));
    assert_eq!(func.to_string(), text);
    verify_func(&func).unwrap();
    assert_eq!(interpret_func(&func, &[&[1.0, 2.0, 3.0, 4.0], &[0.0; 4]], &[]), Ok(vec![4.0, 13.0, 29.0, 54.0]));
    assert!(verify_func(&parse(&text.replace("i + 1", "i + 2")).unwrap()).is_err());
}

#[test]
fn parser_accepts_tvm_dialect() {
    let func = parse(TVM_SCRIPT).unwrap_or_else(|error| panic!("{error}"));
    verify_func(&func).unwrap();
    assert_eq!((func.name.as_str(), format!("{:?}", func.sizes)), ("row_sums", "[m, n]".into()));
    assert_eq!(
        interpret_func(&func, &[&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[1.0, 0.0], &[9.0; 2]], &[3, 2]),
        Ok(vec![39.0, 15.0])
    );
}

#[test]
fn structural_equal_ignores_whitespace_bom_comments_and_names() {
    let text = PRINTED_SCRIPTS[0];
    for variant in [
        text.replace('\n', "\r\n"),
        text.replace("    ", "\t"),
        format!("\u{feff}{text}"),
        text.replace('\n', "  # größe\n\n"),
        text.replace("total", "合計").replace("vi", "ñ"),
        text.replace("B[vr, 0:24]", "B[vr, vj]"),
        text.replace("i_0 * 4 + i_1", "2 * i_0 + i_1 + i_0 * 2"),
    ] {
        assert!(structural_equal(&parse(text).unwrap(), &parse(&variant).unwrap()), "{variant}");
    }
}

#[test]
fn structural_equal_detects_semantic_changes() {
    let text = PRINTED_SCRIPTS[0];
    for (old, new) in [("T.parallel", "range"), ("0.0", "-0.0"), ("\"local", "\"shared"), ("< n", "<= n"), ("SR", "SS")]
    {
        assert!(!structural_equal(&parse(text).unwrap(), &parse(&text.replace(old, new)).unwrap()), "{new}");
    }
}

#[test]
fn literals_follow_python_semantics_and_adopt_operand_dtype() {
    let body =
        "B[0] = -7 // 2 + 1 / 4\nB[1] = I[0] * 0.5\nB[2] = I[2] % 3\nfor i in range(7, 1, -3): B[3] = B[3] * 10 + i";
    assert_eq!(run_kernel(body), Ok(vec![-3.75, 1.5, 2.0, 74.0]));
    let body =
        "x = A[0]\nA[0] = 7\nB[0] = x\nB[1] = T.log2(A[3] * 2)\nfor i in range(200): B[2] = T.Cast('int8', I[0]) + i";
    assert_eq!(run_kernel(body), Ok(vec![1.0, 3.0, 202.0, 0.0]));
}

#[test]
fn parse_errors_report_line_column_and_cause() {
    for (body, line, column, cause) in [
        ("B[0] = (1 +", 3, 13, "unexpected EOF"),
        ("é = 1; B[0] = é + x", 3, 20, "x is not defined"),
        ("B[0, 0] = 1", 3, 2, "has 1 axes"),
        ("I[0] = A[0]", 3, 9, "cast it first"),
        ("I[0] = 2 ** 31", 3, 9, "does not fit in int32"),
        ("B[0] = I[0] / I[1]", 3, 9, "use //"),
        ("B[A[0]] = 1", 3, 2, "not an integer"),
        ("s = A[0]\nfor i in range(4): s = s + 1", 4, 21, "only a buffer's elements can change"),
        ("while True: pass", 3, 2, "no such statement"),
        ("B[0] = __import__('os').getpid()", 3, 9, "expected one of the functions in T"),
        ("for i in range(I[0]): pass", 3, 17, "loop variables, sizes and constants"),
    ] {
        let error = parse(&build_script(body)).unwrap_err();
        assert!(error.message.contains(cause) && (error.line, error.column) == (line, column), "{body}: {error}");
    }
}

#[test]
fn arbitrary_names_and_constants_round_trip() {
    let mut rng = Rng::with_seed(1);
    for dtype in DType::ALL {
        let names = ["for", "T", "a.b/c", "a_b_c", "1", "", "ﬁ", "fi", "\"\n\\"];
        let inputs = names.map(|name| Tensor::placeholder(name, dtype, &[2.into()]));
        let constants: Vec<Expr> = (0..200).map(|_| Scalar::from_bits(dtype, rng.u64(..)).into()).collect();
        let output = Tensor::compute("\"\"\"\n", &[2.into()], |indices| {
            inputs.iter().map(|input| input.at(indices)).chain(constants).reduce(|a, b| a.max(b)).unwrap()
        });
        let func = create_func("my kernel", &inputs, &[output]).unwrap();
        assert_eq!(parse(&func.to_string()).unwrap().to_string(), func.to_string());
    }
}

#[test]
fn shared_subexpressions_are_printed_once() {
    let input = Tensor::placeholder("x", DType::F64, &[]);
    let output = Tensor::compute("y", &[], |indices| (0..200).fold(input.at(indices), |x, _| &x + &x));
    let text = create_func("doubling", &[input], &[output]).unwrap().to_string();
    assert!(text.len() < 5000);
    assert_eq!(interpret_func(&parse(&text).unwrap(), &[&[1.0], &[0.0]], &[]), Ok(vec![2f64.powi(200)]));
}

#[test]
fn parser_accepts_scripts_at_limits_and_rejects_larger() {
    let sum = |terms: usize| format!("B[0] = A[0]{}", " + A[0]".repeat(terms));
    let lets = |count: usize| format!("x = A[0]\n{}B[0] = x", "x = x + 1\n".repeat(count));
    for (body, result) in [(sum(1000), 1001.0), (lets(499), 500.0)] {
        let func = parse_kernel(&body);
        verify_func(&func).unwrap();
        assert!(structural_equal(&func, &parse(&func.to_string()).unwrap()));
        assert_eq!(run_kernel(&body).unwrap()[0], result);
    }
    let nested = |open: &str, close: &str, depth| format!("B[0] = {}1{}", open.repeat(depth), close.repeat(depth));
    for body in [
        sum(1001),
        lets(500),
        nested("-", "", 40_000),
        nested("[", "]", 20_000),
        nested("(", ")", 1_000_000),
        nested("lambda a, b: ", "", 9000),
        format!("if A[0] > 0: pass\n{}", "elif A[0] > 0: pass\n".repeat(5000)),
        format!("for i in range(4):\n x = i\n{}", " x = x // 3 + x % 5 * x\n".repeat(99)),
        "pass\n".repeat(1 << 20),
    ] {
        assert!(parse(&build_script(&body)).is_err());
    }
}

#[test]
fn mutated_scripts_are_rejected_or_round_trip() {
    let tokens = |text: &'static str| text.split_inclusive(|c: char| !c.is_alphanumeric()).collect::<Vec<_>>();
    let seeds = [PRINTED_SCRIPTS[0], PRINTED_SCRIPTS[1], TVM_SCRIPT].map(tokens);
    let extras = ["0", "-", "9223372036854775807 ", "1e999 ", "//", "é", "\0", "\t", "'", "()", "None", "*", "True "];
    let (mut rng, mut accepted, cases) = (Rng::with_seed(7), 0, crate::get_case_count(6000));
    for case in 0..cases {
        let mut parts = seeds[case % seeds.len()].clone();
        for _ in 0..rng.usize(1..3) {
            let (token_index, other_index) = (rng.usize(..parts.len()), rng.usize(..parts.len()));
            let has_same_suffix = |part: &&&str| part.chars().last() == parts[token_index].chars().last();
            match rng.u8(..6) {
                0 => drop(parts.remove(token_index)),
                1 => parts.insert(token_index, extras[other_index % extras.len()]),
                2 => parts.swap(token_index, other_index),
                _ => {
                    parts[token_index] = parts[other_index..].iter().find(has_same_suffix).copied().unwrap_or_default()
                }
            }
        }
        let text = parts.concat();
        if let Ok(func) = parse(&text) {
            accepted += 1;
            let reparsed = parse(&func.to_string()).unwrap_or_else(|error| panic!("{text}\n{error}"));
            assert!(structural_equal(&func, &reparsed), "{func}\n{reparsed}");
            assert_eq!(verify_func(&func).is_ok(), verify_func(&reparsed).is_ok(), "{text}");
        }
    }
    assert!(accepted > cases / 50, "only {accepted} were accepted");
}
