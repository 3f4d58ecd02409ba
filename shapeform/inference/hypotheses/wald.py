"""Wald tests of linear restrictions on the coefficients, written as text."""

import re
from collections.abc import Sequence

import numpy as np
from scipy import linalg
from scipy.special import chdtrc, fdtrc

from shapeform.arrays import Array
from shapeform.errors import DataError, FormulaError, format_suggestion
from shapeform.formula.functions import check_depth
from shapeform.formula.nodes import Binary, Column, Node, Number, Unary
from shapeform.formula.parser import parse_nodes
from shapeform.inference.covariance.coefficients import CoefficientCovariance
from shapeform.inference.hypotheses.score_tests import TestResult

# A combination of standardized estimates that varies less than this varies only by rounding.
_MIN_SINGULAR_VALUE = 1e-11


def parse_restrictions(text: str, names: Sequence[str]) -> tuple[Array, Array]:
    """Return ``R`` and ``q`` of ``R @ params = q`` from ``text`` like ``a = 2*b, C(g)[T.x] =
    0``.
    """
    if not isinstance(text, str):
        raise FormulaError("write the restrictions as text, such as 'a = b, c = 0'")
    # Names such as C(g)[T.x] are not expressions, so each becomes a backticked number first.
    aliases = {"".join(name.split()): str(index) for index, name in enumerate(names)}
    options = (r"\s*".join(map(re.escape, name)) for name in sorted(aliases, key=len, reverse=True))
    pattern = rf"(?<![\w.])`?({'|'.join(options)})`?(?![\w.(\[])"
    aliased = re.sub(pattern, lambda m: f"`{aliases[''.join(m[1].split())]}`", text)
    rows = []
    for equation in aliased.split(","):
        sides = [
            _evaluate_affine(_parse_expression(side), names) for side in re.split("==?", equation)
        ]
        rows += [a - b for a, b in zip(sides, sides[1:])] or sides
    matrix = np.array(rows)
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix[:, :-1]) < len(matrix):
        raise FormulaError(f"the restrictions {text!r} are redundant, contradictory or not finite")
    return matrix[:, :-1], -matrix[:, -1]


def _parse_expression(side: str) -> Node:
    (node,) = parse_nodes(side, "filter")
    check_depth(node)
    return node


def _evaluate_affine(node: Node, names: Sequence[str]) -> Array:
    """Return the multiplier in ``node`` of each of ``names``, followed by its constant."""
    coefficients = np.zeros(len(names) + 1)
    match node:
        case Number(value):
            coefficients[-1] = value
            return coefficients
        case Column(name, True) if name.isdecimal() and int(name) < len(names):
            coefficients[int(name)] = 1
            return coefficients
        case Unary("-" | "+" as sign, operand):
            return _evaluate_affine(operand, names) * (-1 if sign == "-" else 1)
        case Binary("+" | "-" | "*" | "/" as operator, left, right):
            a, b = _evaluate_affine(left, names), _evaluate_affine(right, names)
            if operator in "+-":
                return a + b if operator == "+" else a - b
            if not b[:-1].any() and (operator == "*" or b[-1]):
                return a * b[-1] if operator == "*" else a / b[-1]
            if operator == "*" and not a[:-1].any():
                return b * a[-1]
            raise FormulaError("a restriction must be linear in the coefficients")
    raise FormulaError(
        f"there is no coefficient {node.label!r}{format_suggestion(node.label, names)}"
    )


def run_wald_test(
    covariance: CoefficientCovariance,
    raw: Array,
    params: Array,
    matrix: Array,
    targets: Array,
    null: str,
    as_f: bool,
    is_hotelling: bool = False,
) -> TestResult:
    """Test ``matrix @ params = targets``, where the rows of ``matrix`` are independent.

    ``raw`` has the same coefficients as the predictor holds them. With ``is_hotelling`` the F test
    allows for a covariance matrix that is estimated from few units, as Hotelling's T-squared does.
    """
    untestable = DataError(
        f"{null} cannot be tested: it is not identified, or there are too few rows or clusters, "
        "or a condition imposes it"
    )
    if not len(matrix):
        raise untestable
    matrix, targets = _reduce_to_echelon(matrix, targets)
    estimates = matrix @ params
    # The covariance itself is never formed, because that would square its condition number.
    contrasts, factor = covariance.combine_coefficients(matrix, raw)
    if (whitening := compute_whitening_matrix(factor)) is None:
        raise untestable
    z_scores = whitening @ (estimates - targets)
    statistic, count = float(z_scores @ z_scores), len(z_scores)
    if as_f:
        df = covariance.compute_joint_df(whitening @ contrasts)
        if is_hotelling and df < count:
            raise untestable
        if is_hotelling:
            statistic, df = statistic * (df - count + 1) / df, df - count + 1
        pvalue = fdtrc(count, df, statistic / count)
        name = f"F({count}, {round(df, 1):.12g})"
        return TestResult(null, name, statistic / count, float(pvalue))
    return TestResult(null, f"chi2({count})", statistic, float(chdtrc(count, statistic)))


def compute_whitening_matrix(factor: Array) -> Array | None:
    """Return the matrix ``(count, count)`` that whitens estimates with the covariance ``factor``
    ``(count, any)``, or None if their covariance is singular or NaN.
    """
    scale = np.linalg.norm(factor, axis=1)
    if not (scale > 0).all():
        return None
    directions, singular_values, _ = np.linalg.svd(factor / scale[:, None], full_matrices=False)
    if (singular_values > _MIN_SINGULAR_VALUE).sum() < len(factor):
        return None
    return (directions / singular_values).T / scale


def _reduce_to_echelon(matrix: Array, targets: Array) -> tuple[Array, Array]:
    """Return the restrictions in echelon form; those on raw powers are otherwise nearly
    parallel.

    Elimination preserves the relative accuracy of small entries, which a rotation would lose.
    """
    lower, upper = linalg.lu(matrix.T, permute_l=True)
    return lower.T, linalg.solve_triangular(upper, targets, trans="T")


def run_overall_f_test(
    covariance: CoefficientCovariance, params: Array, has_constant: bool
) -> TestResult:
    """Return the F test that all ``params`` except the constant are zero."""
    matrix = np.eye(len(params))[int(covariance.basis.intercept and not covariance.absorbed) :]
    if has_constant and not covariance.basis.intercept:
        raise DataError("the constant is spread over several columns")
    targets = np.zeros(len(matrix))
    return run_wald_test(
        covariance, params, params, matrix, targets, "all slopes are zero", as_f=True
    )
