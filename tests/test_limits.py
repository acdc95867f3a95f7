"""Small files and inputs that exceed resource limits, run under a memory limit."""

import pytest
from samples import run_python

RUN_WITH_MEMORY_LIMIT = """
    import resource, time
    from samples import ADD, serialize_model
    tilery.compile(ADD)
    model, feeds = serialize_model(sys.argv[1]), eval(sys.argv[2])
    mapped = int(open("/proc/self/statm").read().split()[0]) * 4096
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (4 << 30),) * 2)
    try:
        tilery.compile(model).run(feeds)
    except tilery.Error as error:
        print(type(error).__name__, error)
"""
DEEP = "g (float x) => (float y) { y = Neg(x) }"
for _ in range(26):
    DEEP = f"g () => (float y) {{ y = If(c) <then_branch = {DEEP}, else_branch = e () => (float z) {{ z = Neg(x) }}> }}"

CASES = {
    "a terabyte constant": (
        "g () => (float[] y) <int64[2] s = {1000000, 250000}> { y = ConstantOfShape(s) }",
        "{}",
        "limit",
    ),
    "a terabyte by broadcasting": (
        "g (float[n, 1] a, float[1, m] b) => (float[n, m] y) { y = Add(a, b) }",
        "{'a': np.ones((500_000, 1), 'f'), 'b': np.ones((1, 500_000), 'f')}",
        "limit",
    ),
    "a size that overflows": (
        "g (int64[3] s) => (float[?, ?, ?] y) { y = ConstantOfShape(s) }",
        "{'s': [2**31] * 3}",
        "limit",
    ),
    "a negative size": ("g (int64[1] s) => (float[?] y) { y = ConstantOfShape(s) }", "{'s': [-5]}", "negative"),
    "more than the cap": (
        "g (int64[1] s) => (float[?] y) { y = ConstantOfShape(s) }",
        "{'s': [2**32]}",
        "out of memory",
    ),
    "too many axes": (f"g (float[{', '.join(['1'] * 40)}] x) => (float[] y) {{ y = Neg(x) }}", "{}", "limit"),
    "nested too deep": (DEEP.replace("g ()", "g (bool c, float x)", 1), "{}", "nest"),
}


@pytest.mark.parametrize(("model", "feeds", "reason"), CASES.values(), ids=CASES)
def test_model_exceeding_limits_is_rejected(model, feeds, reason):
    refusal = run_python(RUN_WITH_MEMORY_LIMIT, model, feeds)
    assert reason in refusal and "InternalError" not in refusal, refusal
