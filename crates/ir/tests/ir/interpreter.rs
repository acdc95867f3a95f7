use tilery_ir::Trap;

use crate::run_kernel;

#[test]
fn invalid_accesses_trap() {
    let get_trap_message = |body| run_kernel(body).unwrap_err().to_string();
    assert_eq!(get_trap_message("for i in range(4): B[i] = A[i + 1]"), "A[4] is outside the buffer's shape [4]");
    assert_eq!(get_trap_message("W[0] = 1\nB[0] = W[1]"), "W[1] is read before anything is written to it");
    assert_eq!(get_trap_message("B[0] = A[I[2]]"), "an index is out of range for axis 0 of A");
    assert_eq!(get_trap_message("B[I[3]] = 1"), "an index is out of range for axis 0 of B");
    assert_eq!(get_trap_message("B[0] = I[0] // I[1]"), "integer division by zero");
    let oversized_loop = "for i in range(5):\n with T.block('b'):\n  v = T.axis.S(4, i)";
    assert_eq!(get_trap_message(oversized_loop), "axis v of block \"b\" is bound to 4, outside its extent 4");
}

#[test]
fn if_then_else_evaluates_only_selected_branch() {
    assert_eq!(run_kernel("for i in range(4): B[i] = A[i + 1] if i < 3 else 9"), Ok(vec![2.0, 3.0, 4.0, 9.0]));
    assert_eq!(run_kernel("for i in range(4): B[i] = I[i] != 0 and 6 // I[i] > 1"), Ok(vec![1.0, 0.0, 0.0, 0.0]));
    assert!(run_kernel("for i in range(4): B[i] = T.Select(i < 3, A[i + 1], 9)").is_err());
}

#[test]
fn races_trap() {
    for body in [
        "for i in T.parallel(4): B[0] = A[i]",
        "for i in T.parallel(4): B[0] += A[i]",
        "for i in T.vectorized(3): B[i] = B[i + 1] + 1",
        "for i in T.thread_binding(3, 'threadIdx.x'): B[i + 1] = B[i]",
        "for i in T.parallel(4): W[0] = A[i]\nB[0] = W[0]",
        "for i in T.parallel(4):\n if i == 0: W[0] = 1\n B[i] = W[0]",
        "for k in range(2):\n for i in T.parallel(4):\n  if k == 0: W[0] = A[i]\n  else: B[i] = W[0]",
        "for i in T.parallel(4):\n with T.block(''):\n  k = T.axis.R(4, i)\n  B[0] += A[k]",
    ] {
        assert!(matches!(run_kernel(body), Err(Trap::Race { .. })), "{body}");
    }
}

#[test]
fn race_detector_allows_private_buffers_equal_writes_and_lane_reductions() {
    assert_eq!(run_kernel("for i in T.parallel(4):\n W[0] = A[i]\n B[i] = W[0]"), Ok(vec![1.0, 2.0, 3.0, 4.0]));
    assert_eq!(run_kernel("for i in T.parallel(4): B[0] = A[1]"), Ok(vec![2.0, 0.0, 0.0, 0.0]));
    let lanes = "for i in T.vectorized(4):\n with T.block(''):\n  k = T.axis.R(4, i)\n  with T.init(): B[0] = 5\n  B[0] += A[k]";
    assert_eq!(run_kernel(lanes), Ok(vec![15.0, 0.0, 0.0, 0.0]));
    assert_eq!(run_kernel("for k in range(2):\n for i in T.parallel(4): B[(i + k) % 4] += 1"), Ok(vec![2.0; 4]));
}
