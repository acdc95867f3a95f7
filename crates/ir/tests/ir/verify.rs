use tilery_ir::{parse, verify_func};

use crate::parse_kernel;

#[test]
fn verifier_rejects_functions_not_provably_safe() {
    for (body, reason) in [
        ("for i in range(4): B[i] = A[i + 1]", "A[i + 1] may be out of bounds"),
        ("for i in range(4): B[i - 1] = 0", "B[i - 1] may be out of bounds"),
        ("for i in range(4): B[i] = T.Select(i < 3, A[i + 1], 0)", "out of bounds"),
        ("for i in range(4): B[i] = (x := A[i + 1]) if i < 3 else x + 1", "out of bounds"),
        ("n = T.int64()\nfor i in range(n): B[i] = 0", "out of bounds"),
        ("for i in range(5):\n with T.block(''):\n  v = T.axis.S(4, i)", "may lie outside 0..4"),
        ("for i in range(4): B[i] = 4 // i", "the divisor i may be zero"),
        ("for i in range(4): B[i * 2 ** 40 * 2 ** 22 % 3] = 0", "may not fit in 64 bits"),
        ("B[0] = W[0]", "W is read but never written"),
        ("for i in range(3): W[i] = A[i]\nfor i in range(4): B[i] = W[i]", "W[3] is read before"),
        ("for i in range(2): W[2 * i] = A[i]\nfor i in range(3): B[i] = W[i]", "W[1] is read before"),
        ("for i in range(4): W[0] += A[i]", "W[0] is read before"),
        ("B[0] = W[0]\nW[0] = 1", "W[0] is read before"),
        ("W[0] = 0\nfor i in range(3):\n B[i] = W[i + 1]\n W[i + 1] = 1", "W[1] is read before"),
        ("n = T.int64()\nV = T.alloc_buffer(n + 1)\nfor i in range(n): V[i] = 1\nB[0] = V[n]", "with n = 67"),
        ("n = T.int64()\nfor i in T.unroll(n): B[0] = 0", "no constant bounds"),
        ("for i in T.parallel(4): B[0] += A[i]", "run at once"),
        ("H = T.alloc_buffer((2 ** 40, 2 ** 40))", "larger than any memory"),
    ] {
        let error = verify_func(&parse_kernel(body)).unwrap_err();
        assert!(error.reason.contains(reason), "{body}: {error}");
    }
}

#[test]
fn guards_and_checks_prove_accesses() {
    for body in [
        "for i in range(4): B[i] = A[i + 1] if i < 3 else A[i - 3]",
        "for i in range(9):\n if i < 4 and A[i] > 0: B[i] = 1",
        "W[0] = 0\nfor i in range(3): W[i + 1] = W[i] + A[i]\nB[0] = W[3]",
        "for i in range(4): W[I[i]] = A[i]\nfor i in range(4): B[i] = W[i]",
        "W[0] = 0\nfor i in range(4):\n if A[i] > 0: B[i] = W[i]",
        "for i in range(4): B[I[i]] = A[I[I[i]]]",
        "n = T.int64()\nfor i in T.vectorized(T.min(n, 4)): B[i] = A[i % n]",
    ] {
        verify_func(&parse_kernel(body)).unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
fn fused_symbolic_loops_stay_in_bounds() {
    let script = "def f(A: T.Buffer((n, m))):\n for a, b in T.grid((n * m + 7) // 8, 8):\n  x = a * 8 + b\n  \
        if x < n * m: A[x // m, x % m] = 0";
    verify_func(&parse(script).unwrap()).unwrap();
}

#[test]
fn verifier_underlines_invalid_statement() {
    let error = verify_func(&parse_kernel("B[0] = 1\nB[4] = 2")).unwrap_err();
    assert!(error.script.ends_with("    B[4] = T.float32(2.0)\n    ^^^^^^^^^^^^^^^^^^^^^\n"), "{error}");
}
