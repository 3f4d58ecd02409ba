"""Tests that a term is zero, for each kind of term."""

from dataclasses import replace
from functools import partial

import numpy as np

from shapeform.arrays import Array, to_dense
from shapeform.data.deviations import get_deviation_bases
from shapeform.errors import ConfigError
from shapeform.estimation.pipeline import limit_blas_threads
from shapeform.formula import Linear, Random
from shapeform.inference.hypotheses import wald
from shapeform.inference.hypotheses.score_tests import NULLS, TestResult
from shapeform.inference.hypotheses.variance_components import run_variance_test, select_factors
from shapeform.inference.working_model import WorkingModel
from shapeform.program.linear_blocks import RandomEffects
from shapeform.results.analysis import (
    Analysis,
    FitState,
    get_raw_coefficients,
    require_training_data,
    try_compute,
)
from shapeform.results.coefficients import CoefficientResults
from shapeform.selection.smoothing import SmoothModel


def run_zero_test(state: FitState, index: int) -> TestResult:
    """Test that the term of ``state`` at ``index`` in the formula is zero."""
    term = state.design.graph.terms[index]
    hypothesis = f"{term.label} is zero"
    if isinstance(term, Linear):
        is_tested = [column.term_index == index for column in state.design.columns]
        return run_coefficient_test(state, np.array(is_tested), hypothesis)
    if isinstance(term, Random):
        analysis = require_training_data(state, "the test of a random term")
        (tested, others), model = (
            split_random_effects(analysis, [index]),
            analysis.unconstrained_model,
        )
        working = replace(model.working, random=others)
        null = model.rebind(model.bound_model, working)
        with limit_blas_threads():
            return run_variance_test(null.regression, tested, hypothesis, state.metadata.seed)
    if not isinstance(state, Analysis) and not isinstance(test := state.zero_tests[index], str):
        return test
    return require_training_data(state, "test").run_score_test("zero", index)


def run_deviation_test(analysis: Analysis, index: int) -> TestResult:
    """Test that the levels of the pooled term at ``index`` in the formula differ only by constants.

    The null model keeps their random intercepts, and any other term's deviations.
    """
    design, unconstrained = analysis.design, analysis.unconstrained_model
    model, term = unconstrained.bound_model, analysis.shaped_terms[index]
    random = model.random
    assert random and random.axes is not None
    is_tested, rotation = np.zeros(len(random.axes), bool), np.eye(len(random.axes))
    for effect, block in zip(design.graph.random.values(), random.blocks):
        if index in design.graph.get_pooled_terms(effect):
            bases = get_deviation_bases(design.graph, effect, design.states)
            is_tested[block][1:] = [b.term_index == index for b in bases for _ in range(b.size)]
            rotation[block, block] = random.axes[block, block].T  # back to the spline columns
    random = random.rotate_axes(rotation)
    tested = select_factors(random, is_tested).map_rows(lambda a: a[analysis.sample.pattern_index])
    with limit_blas_threads():
        smooth = SmoothModel.fit(replace(model, random=select_factors(random, ~is_tested)))
        eta = smooth.fitted + model.sample.inputs.offset
        working = WorkingModel.from_model(smooth.model, eta, iid=False)
        null = unconstrained.rebind(smooth.model, working)
        hypothesis = f"{term.label} {NULLS['groups']}"
        return run_variance_test(null.regression, tested, hypothesis, analysis.metadata.seed)


def run_factor_tests(state: FitState) -> dict[str, TestResult | str]:
    """Return the test of each linear term that has a factor, or why it is not available."""
    design = state.design
    indices = (
        column.term_index
        for column in design.columns
        if any(name in design.levels for name, _ in column.components)
    )
    return {
        design.graph.terms[index].label: try_compute(partial(run_zero_test, state, index))
        for index in dict.fromkeys(indices)
    }


def run_coefficient_test(state: FitState, is_tested: Array, hypothesis: str) -> TestResult:
    """Test the identified coefficients of the linear columns in the mask ``is_tested``."""
    params = CoefficientResults(state).params
    is_tested = np.pad(is_tested, (len(params) - len(is_tested), 0)) & params.notna().to_numpy()
    matrix = to_dense(state.design.params_transform)[is_tested]
    return run_restriction_test(state, matrix, hypothesis)


def run_restriction_test(state: FitState, matrix: Array, hypothesis: str) -> TestResult:
    """Test that ``matrix`` times the predictor's coefficients is zero."""
    covariance, raw = state.covariance, get_raw_coefficients(state)
    is_hotelling = state.metadata.cov_type == "cluster" and len(matrix) > 1
    targets, as_f = np.zeros(len(matrix)), covariance.use_t or is_hotelling
    return wald.run_wald_test(covariance, raw, raw, matrix, targets, hypothesis, as_f, is_hotelling)


def split_random_effects(
    analysis: Analysis, indices: list[int]
) -> tuple[RandomEffects, RandomEffects | None]:
    """Return the effects of the random terms at ``indices`` in the formula, with a row for each row,
    and any others, with a row for each covariate pattern.
    """
    if analysis.design.graph.instruments:
        raise ConfigError("tests of a term do not allow for instruments")
    random = analysis.unconstrained_model.working.random
    assert random
    widths = [block.stop - block.start for block in random.blocks]
    mask = np.repeat(np.isin(list(analysis.design.graph.random), indices), widths)
    tested = select_factors(random, mask).map_rows(lambda a: a[analysis.sample.pattern_index])
    return tested, None if mask.all() else select_factors(random, ~mask)
