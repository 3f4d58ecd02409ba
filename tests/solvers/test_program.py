"""Programs built directly from custom block classes."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import isotonic_regression

from shapeform.losses import parse_loss
from shapeform.program.block import Block, Constraints, WorkingSet
from shapeform.program.linear_blocks import LinearBlock
from shapeform.program.program import UNPENALIZED, Program, SharedConstraints
from shapeform.solvers.kkt import certify_solutions
from shapeform.solvers.solve import solve_program
from tests.solvers.test_losses import LOSSES, build_deviance, simulate_response


class IncreasingBlock(Block):
    """One nondecreasing value per row. The last variable is an upper bound and has no column."""

    def __init__(self, row_count):
        self.identity = sparse.eye_array(row_count, row_count + 1, format="csc")
        self.differences = sparse.csr_array(
            self.identity - sparse.eye_array(row_count, row_count + 1, k=1)
        )

    def get_initial_working_set(self):
        return WorkingSet(np.arange(self.identity.shape[1]))

    def build_columns(self, variables):
        return self.identity

    def build_constraints(self, working_set):
        return Constraints.from_cone(self.differences[working_set.constraint_ids])

    def update_working_set(self, solution):
        violated = np.flatnonzero(self.differences @ solution.coefficients > 1e-10)
        return solution.working_set | WorkingSet(constraint_ids=violated)

    def compute_violation(self, solution):
        return max(0, (self.differences @ solution.coefficients).max()) / solution.scale


class RidgeBlock(LinearBlock):
    def get_penalty(self, variables):
        return 3.0 * variables


def solve_and_certify(program):
    (candidate,), violation = certify_solutions([solve_program(program)])
    assert violation < 1e-7
    return candidate.build_solution()


def test_a_sparse_block_with_lazy_constraints_is_isotonic_regression():
    rng = np.random.default_rng(0)
    y, weights = np.linspace(0, 9, 80) + rng.normal(0, 0.2, 80), rng.uniform(1, 2, 80)
    blocks = {"increasing": IncreasingBlock(80), UNPENALIZED: LinearBlock(np.ones((80, 1)))}
    solution = solve_and_certify(Program(parse_loss("squared"), y, weights, np.zeros(80), blocks))
    np.testing.assert_allclose(
        solution.fitted, isotonic_regression(y, weights=weights).x, atol=1e-9
    )
    assert 0 < len(solution.block_solutions["increasing"].working_set.constraint_ids) < 70


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("loss", ["squared", *LOSSES])
def test_penalties_and_shared_constraints_that_exclude_zero(loss, shared):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(60), rng.normal(size=(60, 6))])
    y, offset = (
        simulate_response(loss, x @ rng.normal(0, 0.3, 7), interior=True),
        rng.normal(0, 0.1, 60),
    )
    slices = {UNPENALIZED: slice(2), "ridge": slice(2, 7)}
    blocks = {UNPENALIZED: LinearBlock(x[:, :2]), "ridge": RidgeBlock(x[:, 2:], nonnegative=True)}
    program = Program(parse_loss(loss), y, np.ones(60), offset, blocks)
    b = cp.Variable(7)
    constraints = [b[2:] >= 0]
    if shared:
        matrix = np.array([[0, -1, 0, -1, 0, 0, -1], [1, 0, 1, 0, 1, 0, 0]], dtype=float)
        limits, is_equality = np.array([-1.5, 0.7]), np.array([False, True])
        shared_constraints = SharedConstraints(
            lambda name, _: matrix[:, slices[name]], limits, is_equality
        )
        program = replace(program, shared=shared_constraints)
        constraints += [matrix[0] @ b <= -1.5, matrix[1] @ b == 0.7]
    objective = build_deviance(loss, y, offset + x @ b) + 3 * np.arange(5) @ cp.square(b[2:])
    cp.Problem(cp.Minimize(objective), constraints).solve(cp.CLARABEL)
    block_solutions = solve_and_certify(program).block_solutions
    actual = np.concatenate([block_solutions[name].coefficients for name in slices])
    np.testing.assert_allclose(actual, b.value, atol=2e-4)
