"""Language models: a KV cache, tied weights, and low-bit weights."""

import numpy as np
import onnxruntime
import pytest
import tilery
from onnx_text import compile_model, generate_normal, parse_model
from samples import assert_close

WORDS, WIDTH, HEADS = 2051, 128, 4
TABLE = generate_normal(WORDS, WIDTH)
PROMPT = np.arange(130)[None] * 13
"""Long enough for its cache to be worth sharing."""
EMPTY = [np.zeros((1, HEADS, 0, WIDTH // HEADS), np.float32)] * 2

DECOMPOSED = """
    q4 = Reshape(q, heads)  k4 = Reshape(k, heads)  v4 = Reshape(v, heads)
    qt = Transpose<perm=[0, 2, 1, 3]>(q4)  kt = Transpose<perm=[0, 2, 1, 3]>(k4)  vt = Transpose<perm=[0, 2, 1, 3]>(v4)
    keys = Concat<axis=2>(past_keys, kt)  values = Concat<axis=-2>(past_values, vt)
    turned = Transpose<perm=[0, 1, 3, 2]>(keys)  scaled = Mul(turned, scale)
    scores = MatMul(qt, scaled)  shares = Softmax(scores)  mixed = MatMul(shares, values)
    back = Transpose<perm=[0, 2, 1, 3]>(mixed)  y = Reshape(back, merged)"""
FUSED = """y, keys, values =
    com.microsoft.MultiHeadAttention<num_heads=4, unidirectional=1>(q, k, v, , , , past_keys, past_values)"""
STANDARD = """y, keys, values =
    Attention<q_num_heads=4, kv_num_heads=4, is_causal=1>(q, k, v, , past_keys, past_values)"""

GROUPED = """cached = Shape<start=2, end=3>(past_keys)  length = Shape<start=1>(tokens)  batch = Shape<end=1>(tokens)
    sum = Add(cached, length)  total = Cast<to=6>(sum)  one = Constant<value=int32 {1}>()
    last = Sub(total, one)  lasts = Expand(last, batch)
    y, keys, values =
    com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=4>(q, k, v, past_keys, past_values, lasts, total)"""
ATTENTIONS = {"written_out": DECOMPOSED, "fused": FUSED, "standard": STANDARD, "grouped": GROUPED}


def build_decoder(attention=DECOMPOSED, head="head = Transpose(table)", **constants):
    text = f"""(int64[b, n] tokens, float[b, 4, p, 32] past_keys, float[b, 4, p, 32] past_values)
        => (float[b, n, {WORDS}] logits, float[b, 4, t, 32] keys, float[b, 4, t, 32] values) {{
        x = Gather(table, tokens)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        {attention}  {head}  logits = MatMul(y, head) }}"""
    weights = dict(zip(["wq", "wk", "wv"], generate_normal(3, WIDTH, WIDTH) / 8, strict=True))
    shapes = {"heads": [0, 0, HEADS, -1], "merged": [0, 0, WIDTH], "scale": np.float32(0.2)}
    return parse_model(text, 23, table=TABLE, **weights, **shapes, **constants).SerializeToString()


def build_feeds(tokens, past):
    return {"tokens": np.array(tokens), "past_keys": past[0], "past_values": past[1]}


def run_step(session, tokens, past):
    logits, *present = session.run(None, build_feeds(tokens, past))
    return logits, present


@pytest.mark.parametrize("attention", ATTENTIONS.values(), ids=ATTENTIONS)
def test_greedy_decoding_compiles_once_and_seldom_moves_the_cache(attention):
    model = build_decoder(attention)
    session, reference_session = tilery.InferenceSession(model), onnxruntime.InferenceSession(model)
    tokens, our_past, their_past, history = PROMPT, EMPTY, EMPTY, []
    for _ in range(80):
        (actual, our_past), (expected, their_past) = (
            run_step(session, tokens, our_past),
            run_step(reference_session, tokens, their_past),
        )
        assert_close(actual, expected)
        tokens = expected[:, -1:].argmax(-1)
        history.append((our_past[0], their_past[0]))
    assert session.model.compilations == 1
    assert len({keys.ctypes.data for keys, _ in history}) == 3, (
        "the prompt's, one with spare capacity, and a larger one"
    )
    for actual, expected in history:
        assert_close(actual, expected)


def test_past_may_be_reused_reordered_or_truncated():
    session, reference_session = tilery.InferenceSession(build_decoder()), onnxruntime.InferenceSession(build_decoder())
    shared_past = run_step(
        session, [[5], [6]], run_step(session, np.concatenate([PROMPT, PROMPT + 1]), [x[[0, 0]] for x in EMPTY])[1]
    )[1]
    pasts = [
        shared_past,
        shared_past,
        [x[::-1] for x in shared_past],
        [x[[1, 1]] for x in shared_past],
        [x[:, :, :-3] for x in shared_past],
    ]
    expected = [run_step(reference_session, [[n], [n + 1]], [x.copy() for x in past]) for n, past in enumerate(pasts)]
    actual = [run_step(session, [[n], [n + 1]], past) for n, past in enumerate(pasts)]
    for (logits, present), (right_logits, right_present) in zip(actual, expected, strict=True):
        assert_close(logits, right_logits)
        assert_close(np.array(present), np.array(right_present))
    with pytest.raises(ValueError, match="read-only"):
        shared_past[0][0] = 0
    assert all(x.flags.writeable and x.flags.c_contiguous for x in actual[3][1]), "its past was the caller's own"


def test_ort_value_cache_grows_in_place_until_exported():
    session = tilery.InferenceSession(build_decoder())
    value = tilery.onnxruntime.OrtValue.ortvalue_from_numpy
    pasts = [[value(x) for x in EMPTY]]
    for tokens in (PROMPT, [[1]], [[2]]):
        pasts.append(session.run_with_ort_values(None, build_feeds(tokens, pasts[-1]) | {"tokens": value(tokens)})[1:])
    older, newer = pasts[-2][0], pasts[-1][0]
    assert np.shares_memory(older, newer)
    before = np.array(older)
    newer.update_inplace(np.zeros(newer.shape(), np.float32))
    assert not newer.numpy().any()
    assert older.numpy().flags.c_contiguous
    np.testing.assert_array_equal(older.numpy(), before)


@pytest.mark.parametrize("head", ["transposed", "copied", "almost copied"])
def test_tied_weights_are_stored_once(head, tmp_path):
    copy = TABLE.T.copy()
    copy[-1, -1] += head == "almost copied"
    model = build_decoder() if head == "transposed" else build_decoder(head="head = Identity(copy)", copy=copy)
    session, tokens = tilery.InferenceSession(model), [[0, WORDS - 1, 17, -2]]
    assert_close(run_step(session, tokens, EMPTY)[0], run_step(onnxruntime.InferenceSession(model), tokens, EMPTY)[0])
    session.model.save(tmp_path / "saved.tilery")
    assert (tmp_path / "saved.tilery").stat().st_size // TABLE.nbytes == (2 if head == "almost copied" else 1)


def test_runtime_top_k_count_does_not_recompile():
    model = compile_model("(float[n] x, int64[1] k) => (float[?] y) { top, indices = TopK(x, k)  y = Softmax(top) }")
    for k in (1, 40, 7):
        exponentials = np.exp(np.sort(generate_normal(50))[::-1][:k])
        assert_close(model.run({"x": generate_normal(50), "k": [k]})["y"], exponentials / exponentials.sum())
    assert model.compilations == 1


@pytest.mark.parametrize(
    ("bits", "block", "zero_points", "accuracy_level"),
    [
        (4, 32, None, 0),
        (4, 128, "packed", 0),
        (4, 16, "floats", 0),
        (2, 32, "packed", 0),
        (8, 64, "packed", 0),
        (4, 32, None, 4),
        (4, 128, "packed", 4),
        (2, 16, "floats", 4),
    ],
)
def test_low_bit_weights_stay_packed(bits, block, zero_points, accuracy_level, tmp_path):
    reduction_extent, columns, rng = 1024, 1001, np.random.default_rng(bits)
    quantized = rng.integers(0, 2**bits, (columns, reduction_extent // block, block), np.uint8)
    scales = generate_normal(columns, reduction_extent // block)
    zeros = rng.integers(0, 2**bits, scales.shape, np.uint8) if zero_points else np.uint8(2 ** (bits - 1))

    def pack_values(values):
        parts = values.reshape(columns, -1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
        return parts.sum(-1, np.uint8)

    constants = {"codes": pack_values(quantized), "scales": scales}
    if zero_points:
        constants["zeros"] = pack_values(zeros) if zero_points == "packed" else zeros.astype(np.float32)
    attributes = f"K={reduction_extent}, N={columns}, bits={bits}, block_size={block}, accuracy_level={accuracy_level}"
    # The heads of an attention reach the matmul as two axes.
    source = parse_model(
        f"""(float[8, n, 128] heads) => (float[n, {columns}] y) {{
            turned = Transpose<perm=[1, 0, 2]>(heads)  x = Flatten(turned)
            y = com.microsoft.MatMulNBits<{attributes}>(x, {", ".join(constants)}) }}""",
        **constants,
    ).SerializeToString()
    model, static_model = tilery.compile(source), tilery.compile(source, shapes={"heads": [8, 19, 128]})
    weights = ((quantized - zeros[..., None].astype(np.float32)) * scales[..., None]).reshape(columns, reduction_extent)
    for rows in (1, 6, 7, 19):
        heads = generate_normal(8, rows, 128)
        heads[3, 0] = 0
        x = heads.transpose(1, 0, 2).reshape(rows, -1, block)
        if accuracy_level == 4:
            block_maxima = np.maximum(abs(x).max(-1, keepdims=True), 1e-30)
            x = np.round(x * (127 / block_maxima)) * (block_maxima / 127)
        assert_close(model.run({"heads": heads})["y"], x.reshape(rows, reduction_extent) @ weights.T)
    assert_close(static_model.run({"heads": heads})["y"], model.run({"heads": heads})["y"])
    heads[0, 0, 0], heads[0, 1, 0] = np.nan, np.inf
    assert np.isfinite(model.run({"heads": heads})["y"]).any(1).tolist() == [False] * 2 + [True] * 17
    for program in (model, static_model):
        program.save(tmp_path / "saved.tilery")
        assert (tmp_path / "saved.tilery").stat().st_size < quantized.size * bits / 8 + 2 * scales.nbytes + 200_000
