"""Fits the polynomials of src/math and prints src/math/tables.rs. Needs mpmath.

Each fit is a weighted least-squares problem, reweighted toward the minimax error (Lawson's method).
Coefficients are rounded one at a time, and the rest are refitted to compensate.
"""

import struct
import sys
from collections.abc import Callable

from mpmath import mp, mpf

mp.prec = 200
POINT_COUNT = 120
Function = Callable[[mpf], mpf]
Scale = Callable[[mpf, list[mpf]], mpf]


def round_to_precision(value: mpf, bits: int) -> float:
    return struct.unpack("f", struct.pack("f", float(value)))[0] if bits == 32 else float(value)


def fit_minimax(
    basis: list[Function], target: Function, scale: Scale, span: tuple[float, float], bits: int
) -> list[float]:
    """The combination of `basis` nearest to `target`, with errors measured in units of `scale`."""
    low, high = span
    points = [low + (high - low) * (1 - mp.cospi(mpf(2 * i + 1) / (2 * POINT_COUNT))) / 2 for i in range(POINT_COUNT)]
    rows = [[function(x) for function in basis] for x in points]
    targets = [target(x) for x in points]
    lawson_weights = [mpf(1)] * POINT_COUNT
    solution = [mpf(0)] * len(basis)
    for fixed in range(len(basis)):
        for _ in range(30 if fixed == 0 else 4):
            weights = [e / scale(x, solution) ** 2 for e, x in zip(lawson_weights, points, strict=True)]
            rest = [y - mp.fdot(row[:fixed], solution[:fixed]) for row, y in zip(rows, targets, strict=True)]
            columns = list(zip(*rows, strict=True))[fixed:]
            weighted = [[w * value for w, value in zip(weights, column, strict=True)] for column in columns]
            normal = mp.matrix([[mp.fdot(a, b) for b in columns] for a in weighted])
            solution[fixed:] = mp.lu_solve(normal, mp.matrix([mp.fdot(a, rest) for a in weighted]))
            residuals = [mp.fdot(row, solution) - y for row, y in zip(rows, targets, strict=True)]
            errors = [abs(r / scale(x, solution)) for r, x in zip(residuals, points, strict=True)]
            lawson_weights = [
                e * mp.sqrt(error / max(errors)) + 1e-9 for e, error in zip(lawson_weights, errors, strict=True)
            ]
        solution[fixed] = mpf(round_to_precision(solution[fixed], bits))
    print(f"{len(basis)} terms, error {float(max(errors)):.1e}", file=sys.stderr)
    return [float(value) for value in solution]


def build_monomials(first: int, count: int, step: int = 1) -> list[Function]:
    return [lambda x, n=first + step * k: x**n for k in range(count)]


def fit_series(
    f: Function, known: Function, basis: list[Function], span: tuple[float, float], bits: int
) -> list[float]:
    """Fits `f` minus its `known` leading terms, minimizing the relative error."""
    return fit_minimax(basis, lambda x: f(x) - known(x), lambda x, _: f(x), span, bits)


def fit_erf_ratio(p_count: int, q_count: int) -> tuple[list[float], list[float]]:
    """P and Q such that erf(x) = 2 w / (1 + w w), where w = x P(x x) / (1 + x x Q(x x))."""

    def compute_ratio(x: mpf) -> mpf:
        return mp.erf(x) / (1 + mp.sqrt(1 - mp.erf(x) ** 2))

    def compute_scale(x: mpf, solution: list[mpf]) -> mpf:
        slope = 2 * (1 - compute_ratio(x) ** 2) / (1 + compute_ratio(x) ** 2) ** 2
        return mp.erf(x) / slope * (1 + x * x * mp.polyval(solution[p_count:][::-1], x * x))

    basis = build_monomials(1, p_count, 2) + [
        lambda x, power=power: -power(x) * compute_ratio(x) for power in build_monomials(2, q_count, 2)
    ]
    solution = fit_minimax(basis, compute_ratio, compute_scale, (0, 4), 32)
    return solution[:p_count], solution[p_count:]


def split_constant(value: mpf, count: int, bits: int) -> list[float]:
    """Floats that add up to `value`."""
    found: list[float] = []
    for _ in range(count):
        found.append(round_to_precision(value - mp.fsum(found), bits))
    return found


def compute_two_atanh(s: mpf) -> mpf:
    return 2 * mp.atanh(s)


def build_tables(bits: int) -> dict[str, list[float]]:
    def select_term_count(single: int, double: int) -> int:
        return single if bits == 32 else double

    return {
        "ln_2": split_constant(mp.ln2, 2, bits),
        "half_pi": split_constant(mp.pi / 2, 3, bits),
        "exp": fit_series(mp.exp, lambda r: 1, build_monomials(1, select_term_count(7, 13)), (-0.6932, 0.6932), bits),
        "expm1": fit_series(
            mp.expm1, lambda r: r, build_monomials(2, select_term_count(5, 11)), (-0.3467, 0.3467), bits
        ),
        "tanh": fit_series(mp.tanh, lambda r: r, build_monomials(3, select_term_count(2, 6), 2), (0, 0.1734), bits),
        "log": fit_series(
            compute_two_atanh, lambda s: 2 * s, build_monomials(3, select_term_count(3, 7), 2), (0, 0.1716), bits
        ),
        "sin": fit_series(mp.sin, lambda r: r, build_monomials(3, select_term_count(3, 6), 2), (0, 0.795), bits),
        "cos": fit_series(mp.cos, lambda r: 1, build_monomials(2, select_term_count(4, 7), 2), (0, 0.795), bits),
        "atan": fit_series(mp.atan, lambda t: t, build_monomials(3, select_term_count(8, 20), 2), (0, 1), bits),
    }


def fit_erf_tail() -> list[float]:
    """R such that erf(a) = 1 - exp(-a a) R((a - 2) / (a + 2))."""
    basis = [lambda a, power=power: mp.exp(-a * a) * power((a - 2) / (a + 2)) for power in build_monomials(0, 15)]
    return fit_minimax(basis, mp.erfc, lambda a, _: 1, (1, 6), 64)


def compute_two_over_pi_chunks() -> list[float]:
    """2^200 times 2 / pi, in pieces of 53 bits."""
    with mp.workprec(1400):
        chunks = [int(mp.ldexp(2 / mp.pi, 53 * k)) % 2**53 for k in range(1, 23)]
        return [float(mp.ldexp(chunk, 200 - 53 * k)) for k, chunk in enumerate(chunks, 1)]


def main() -> None:
    print("//! Generated by `tools/fit_math.py`. Polynomials start with their lowest power.\n")
    print("#![allow(clippy::approx_constant)]\n\nuse super::format::Tables;\n")
    for name, bits in [("SINGLE", 32), ("DOUBLE", 64)]:
        fields = ", ".join(f"{field}: &{values}" for field, values in build_tables(bits).items())
        print(f"pub const {name}: Tables = Tables {{ {fields} }};\n")
    numerator, denominator = fit_erf_ratio(4, 4)
    for name, values in {
        "ERF_NUMERATOR": numerator,
        "ERF_DENOMINATOR": denominator,
        "ERF_NEAR": fit_series(mp.erf, lambda x: x, build_monomials(1, 12, 2), (0, 1), 64),
        "ERF_FAR": fit_erf_tail(),
        "TWO_THIRDS": split_constant(mpf(2) / 3, 2, 64),
        "LOG_TAIL": fit_series(
            compute_two_atanh, lambda s: 2 * s + 2 * s**3 / 3, build_monomials(5, 8, 2), (0, 0.1716), 64
        ),
        "TWO_OVER_PI": compute_two_over_pi_chunks(),
    }.items():
        print(f"pub const {name}: [f64; {len(values)}] = {values};\n")


if __name__ == "__main__":
    main()
