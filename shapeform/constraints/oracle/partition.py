"""Partition the domain of a constraint into boxes on which the fit is a polynomial.

Under a transform such as ``log``, boxes are bisected until that holds up to rounding error.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.constraints.oracle import bernstein
from shapeform.constraints.oracle.expression_analysis import (
    Breakpoint,
    compute_degree,
    find_breakpoints,
)
from shapeform.design.bound_constraint import BoundConstraint, LinearFunctional
from shapeform.errors import format_list
from shapeform.formula import Linear, MaxMinSpec, TermSpec
from shapeform.formula.cycles import parse_cycle
from shapeform.formula.nodes import Node, get_constant
from shapeform.terms.base import PiecewiseStructure

MAX_DEGREE = 12
MAX_LEVELS = 500  # of the effects in a constraint's domain, since each may need many cuts
_SCAN_POINTS, _BISECTIONS = 2_049, 70  # grid size and iterations for root finding
_REMAINDER_RTOL = 1e-13  # interpolation error, relative to an expression's magnitude
_WIDTH_RTOL = 1e-6  # relative to an interval's distance from zero
_MAX_REFINEMENTS, _MAX_INTERVALS = 90, 5_000
_MAX_PERIODIC_KNOTS = 10_000  # over all periods; each is a column of the root scan


@dataclass(frozen=True)
class Summand:
    """A summand of the fit: a polynomial of ``degrees`` in ``nodes``, between ``knots``."""

    nodes: tuple[Node, ...]
    degrees: tuple[int, ...]
    knots: tuple[Breakpoint, ...] = ()


@dataclass(frozen=True)
class Partition:
    """One column's ``edges``, between which the fit has ``degree``, ``exact`` or approximately.

    ``jumps`` marks a discontinuity at some edge.
    """

    edges: Array
    degree: int
    exact: bool
    jumps: bool


def list_summands(
    constraint: BoundConstraint, structures: Mapping[int, PiecewiseStructure | None]
) -> Iterator[Summand]:
    """Return the summands that ``constraint`` involves. ``structures`` is keyed by term index."""
    graph = constraint.domain.design.graph
    summands = [Summand(product, (0,) * len(product)) for product in graph.effect_products]
    for random in graph.random.values():
        degrees = (0,) * len(random.product) + (1,)
        summands += [Summand((*random.product, node), degrees) for node in random.slopes]
    _check_effects(constraint)
    for index, term in enumerate(graph.terms):
        if isinstance(term, Linear):
            summands += [Summand(product, (1,) * len(product)) for product in term.products]
        elif isinstance(term, TermSpec) and constraint.get_functionals(term.expressions):
            summands += _expand_term(constraint, term, structures[index])
    return (summand for summand in summands if constraint.get_functionals(summand.nodes))


def _check_effects(constraint: BoundConstraint) -> None:
    design, levels = constraint.domain.design, 0
    expressions = [*design.graph.effects, *(t.expressions for t in design.graph.random.values())]
    effects = design.effects + design.random
    for product, nodes, effect in zip(design.graph.effect_products, expressions, effects):
        columns = constraint.domain.get_column_indices(product)
        if any(
            columns - set(functional.fixed_values)
            for functional in constraint.get_functionals(nodes)
        ):
            levels += len(effect.combinations)
    if levels and constraint.condition.is_equality:
        raise constraint.make_error(
            "it would hold at every level of the fixed or random effects, and so erase them. "
            "State a difference, such as fit(x=1) - fit(x=0) == 2"
        )
    if levels > MAX_LEVELS:
        raise constraint.make_error(
            f"it ranges over {levels:,} levels of fixed or random effects, and the limit is "
            f"{MAX_LEVELS}. A slope, a coefficient or a difference of two fits has no such limit"
        )


def _expand_term(
    constraint: BoundConstraint, term: TermSpec, structure: PiecewiseStructure | None
) -> Iterator[Summand]:
    by = (term.by,) if term.by else ()
    if structure is None:
        numeric = constraint.domain.get_column_indices(term.covariates) & set(constraint.ranges)
        for functional in constraint.get_functionals(term.expressions):
            if functional.derivative_column is not None or numeric - set(functional.fixed_values):
                raise constraint.make_error(
                    f"{term.label} bends along slanted lines, so only its values at single points "
                    "can be checked. Name all its columns, or use spline() or tc()"
                )
        yield Summand(term.expressions, (0,) * len(term.expressions))
        return
    if isinstance(term, MaxMinSpec) and term.pieces is None:
        _check_slope_domain(constraint, term)
    for axes in structure.covariate_sets:
        nodes = tuple(term.covariates[j] for j in axes)
        degrees = tuple(structure.degrees[j] for j in axes)
        knots = [Breakpoint(n, structure.knots[j], not d) for n, j, d in zip(nodes, axes, degrees)]
        yield Summand(nodes + by, degrees + (0,) * len(by), tuple(knots))


def _check_slope_domain(constraint: BoundConstraint, term: TermSpec) -> None:
    """Without ``pieces`` the search ignores constraints, so a subrange would fix entire
    segments.
    """
    for functional in constraint.get_functionals(term.expressions):
        if functional.derivative_column is not None:
            span = constraint.ranges[functional.derivative_column]
            data = constraint.domain.ranges[functional.derivative_column]
            if (
                span[0] > data[0]
                or span[1] < data[1]
                or functional.derivative_column in functional.fixed_values
            ):
                raise constraint.make_error(
                    f"the breakpoints of {term.label} cannot follow a slope that is known on part "
                    "of the data's range. Give pieces=, or use spline() or tc()"
                )


def build_partition(constraint: BoundConstraint, summands: list[Summand], column: int) -> Partition:
    """Return the partition of ``column`` for the ``summands`` of ``constraint``.

    It covers both the constraint's and the data's range, so that a single point has a slope too.
    """
    domain, name = constraint.domain, constraint.domain.names[column]
    fixed = [r.fixed_values[column] for r in constraint.functionals if column in r.fixed_values]
    covered = np.concatenate([domain.ranges[column], constraint.ranges[column], fixed])
    limits = np.array([covered.min(), covered.max()])
    edges, max_degree, jumps, varying = [limits], 0.0, False, []
    for summand in summands:
        corners = [
            b for node in summand.nodes for b in find_breakpoints(node, domain.design.states)
        ]
        for functional in constraint.get_functionals(summand.nodes):
            if column in functional.fixed_values and column != functional.derivative_column:
                continue
            for break_ in (*summand.knots, *corners):
                if column in domain.get_column_indices([break_.node]):
                    _check_break(constraint, functional, break_, column)
                    edges.append(_find_roots(constraint, functional, break_, column, limits))
                    jumps |= break_.jumps
            degrees = {
                n: d * compute_degree(n, name) for n, d in zip(summand.nodes, summand.degrees) if d
            }
            max_degree = max(max_degree, sum(degrees.values()))
            varying += [(functional, node) for node, d in degrees.items() if d]
    points = np.unique(np.concatenate(edges))
    if max_degree <= MAX_DEGREE:
        return Partition(points, int(max_degree), True, jumps)
    for functional, node in varying:
        points = _refine_edges(constraint, functional, node, column, points)
    return Partition(points, MAX_DEGREE, False, jumps)


def _check_break(
    constraint: BoundConstraint, functional: LinearFunctional, break_: Breakpoint, column: int
) -> None:
    names = constraint.domain.names
    if break_.jumps and functional.derivative_column == column:
        raise constraint.make_error(f"the fit jumps along {names[column]}, so it has no slope")
    if (
        others := constraint.domain.get_column_indices([break_.node])
        - set(functional.fixed_values)
        - {column}
    ):
        raise constraint.make_error(
            f"the fit bends along {break_.node}, which moves with "
            f"{format_list(names[j] for j in sorted({column, *others}))} at once, so it cannot be "
            "checked everywhere. Make that expression a column of the data"
        )


def _find_roots(
    constraint: BoundConstraint,
    functional: LinearFunctional,
    break_: Breakpoint,
    column: int,
    limits: Array,
) -> Array:
    """Return the values of ``column`` where an expression reaches or leaves a breakpoint value."""

    cycle, values = parse_cycle(break_.node), break_.values

    def evaluate(x: Array) -> Array:
        return constraint.domain.evaluate_expression(
            cycle.position if cycle else break_.node, constraint.build_line(functional, column, x)
        )

    # Literals join the grid, so that a test such as x == 3 is found.
    literals = [x for x in _list_constants(break_.node) if limits[0] < x < limits[1]]
    scan = np.union1d(np.linspace(limits[0], limits[1], _SCAN_POINTS), np.array(literals))
    scanned = evaluate(scan)
    if cycle:  # the knots recur in each period
        first, last = np.array([scanned.min(), scanned.max()]) // cycle.period
        if (last - first) * len(values) > _MAX_PERIODIC_KNOTS:
            raise constraint.make_error(
                f"it ranges over {last - first:,.0f} periods of {break_.node}, which is too many. "
                "Use a column that holds the phase"
            )
        values = np.add.outer(cycle.period * np.arange(first, last + 1), values[:-1]).ravel()
    if np.array_equal(scanned, scan):  # the identity function needs no bisection
        return values[(limits[0] <= values) & (values <= limits[1])]
    signs = np.sign(scanned[:, None] - values)
    step, value_index = np.nonzero(np.diff(signs, axis=0))
    if not len(step):
        return np.zeros(0)
    low = scan[step]
    high = scan[step + 1]
    sign = signs[step, value_index]
    value = values[value_index]
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        before = np.sign(evaluate(middle) - value) == sign
        low, high = np.where(before, middle, low), np.where(before, high, middle)
    return np.where(sign == 0, low, high)


def _list_constants(node: Node) -> list[float]:
    number = get_constant(node)
    return [x for c in node.children for x in _list_constants(c)] if number is None else [number]


def _refine_edges(
    constraint: BoundConstraint, functional: LinearFunctional, node: Node, column: int, edges: Array
) -> Array:
    """Bisect the intervals until the expression ``node`` and its cube are polynomials on each."""
    for _ in range(_MAX_REFINEMENTS):
        widths = np.diff(edges)
        x = edges[:-1, None] + widths[:, None] * bernstein.get_chebyshev_points(MAX_DEGREE)
        values = constraint.domain.evaluate_expression(
            node, constraint.build_line(functional, column, x.ravel())
        )
        values = values.reshape(*x.shape, -1) / (np.abs(values).max() or 1)
        remainder = bernstein.estimate_remainder(np.dstack([values, values**3]), 1).max(axis=1)
        unresolved = (remainder > _REMAINDER_RTOL) & (widths > _WIDTH_RTOL * np.abs(edges[1:]))
        if not unresolved.any() or len(edges) > _MAX_INTERVALS:
            break
        edges = np.union1d(edges, (edges[:-1] + widths / 2)[unresolved])
    return edges
