"""The IRLS working model of one performance iteration, reduced to a Gram matrix."""

from dataclasses import replace

import numpy as np
from scipy import linalg

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel
from shapeform.likelihood.linearization import compute_weight_inflation, has_known_dispersion
from shapeform.linalg.absorption import Absorption
from shapeform.linalg.design_matrix import DesignMatrix
from shapeform.losses.dispersion import compute_nominal_variance
from shapeform.losses.profiled import GramCorrection
from shapeform.program.program import Program, Solution
from shapeform.selection.equalities import PseudoObservations
from shapeform.selection.mixed_model import MixedModel
from shapeform.selection.profile_correction import ProfileCorrection
from shapeform.selection.random_covariance import add_covariance_error
from shapeform.selection.reml import MAX_FACTOR_VARIANCE, NoiseModel, RemlResult
from shapeform.selection.response_averaging import ResponseAveraging
from shapeform.solvers import irls
from shapeform.solvers.column_generation import reduce_master_problem
from shapeform.solvers.master_problem import MasterProblem
from shapeform.solvers.presolve.pipeline import presolve_least_squares
from shapeform.solvers.qp import dispatch
from shapeform.solvers.quantile.density import estimate_local_information
from shapeform.terms.random import RandomEffectEstimate
from shapeform.terms.smooth import SmoothBlock

MAX_LINK_STD = 10.0  # bound on a group's prior standard deviation on the link scale


class WorkingGram:
    """The least squares approximation ``qp`` of the loss at ``eta`` ``(row_count,)``.

    ``column_ss`` is each column's weighted sum of squares, and ``unit`` is the Gram matrix's scale.
    """

    def __init__(
        self,
        model: BoundModel,
        blocks: dict[str, SmoothBlock],
        program: Program,
        eta: Array,
        averaging: ResponseAveraging | None = None,
    ) -> None:
        self.program, self.min_noise = program, model.compute_min_noise_variance()
        self.min_noise += program.loss.min_score_variance * program.weights.mean()
        self.sample, self.has_known_dispersion = model.sample, has_known_dispersion(model)
        self.weight_inflation = compute_weight_inflation(model)
        arguments = program.response, eta + program.offset
        if program.loss.quantile_level:
            score, curvature = estimate_local_information(
                program.loss, *arguments, model.sample.inputs
            )
            curvature = curvature if model.noise_density is None else model.noise_density
            if averaging and model.random:
                score = averaging.average_scores(eta, score, curvature)
        elif model.linearization:
            score, curvature = model.linearization.compute_information(eta)
        else:
            score, curvature = program.loss.profile(
                *arguments, program.weights
            ).compute_information(*arguments)
        working = program.loss.build_working_values(eta, program.weights, score, curvature)
        self.working_program = irls.build_working_program(program, working)
        self.weights, self.weight_sum = working.weights, working.weights.sum()
        self.averaged_ss = float(np.sum(self.weights * averaging.variances)) if averaging else 0.0
        self.reduced, self.postsolve = presolve_least_squares(self.working_program)
        master = MasterProblem.from_program(self.reduced, dispatch.solve_qp)
        sets = [block.get_initial_working_set() for block in master.blocks]
        self.qp = reduce_master_problem(master, sets).build_subproblem(sets)
        self.unit = self.weight_sum * master.scale**2
        self.column_ss = self.unit / self.qp.column_scale**2
        self.pattern_index, self.scale = model.sample.pattern_index, master.scale
        self.mixed_model, self.correction = None, None
        rows = *arguments, program.weights, working.weights
        correction = GramCorrection.from_loss(program.loss, *rows)
        if not (model.random or correction):
            return
        columns, absorption = (
            self._build_columns(model, blocks),
            master.space.residualizer.absorption,
        )
        if model.random:
            self.mixed_model = MixedModel(master.space, model.effects, model.random, *columns)
        if correction:
            if mixed := self.mixed_model:
                # A level can have fewer rows than slopes, so a block needs the least ridge.
                ridge = 0.0 if mixed.factors.values is None else 1 / MAX_FACTOR_VARIANCE
                absorption = Absorption(mixed.factors, mixed.sqrt_weights, ridge, mixed.tables)
            self.correction = ProfileCorrection(
                correction, master, eta, self.pattern_index, *columns, absorption
            )
            if mixed:  # beside fixed effects, it has no constant
                dropped = [1] * bool(model.effects)
                mixed.gram -= np.delete(np.delete(self.correction.excess, dropped, 0), dropped, 1)
            else:
                self.qp = replace(self.qp, qp=self.correction.correct_program(self.qp.qp))

    def _build_columns(
        self, model: BoundModel, blocks: dict[str, SmoothBlock]
    ) -> tuple[list[DesignMatrix], Array]:
        """Return the bases of ``blocks``, and the map from the variables of ``qp`` to theirs."""
        bases = [
            model.scatter_to_patterns(name, block.basis_matrix) for name, block in blocks.items()
        ]
        expansions = (
            block.prior.transform[:, block.penalized_variables] for block in blocks.values()
        )
        expansion = linalg.block_diag(np.zeros((0, 0)), *expansions)
        return bases, expansion * self.qp.column_scale / self.scale

    def build_noise_model(self, initial_total: float) -> NoiseModel:
        """Return the noise model; ``initial_total`` is the first iteration's weight sum."""
        program, local = self.program, self.working_program
        within_ss = _compute_total_ss(local) - _compute_total_ss(self.reduced) + self.averaged_ss
        df = len(self.weights) - self.qp.master.space.residualizer.dimension
        # The mean weight cancels the weights' scale.
        known = self.weight_inflation * program.weights.mean() / self.unit
        dispersion = known if self.has_known_dispersion else None
        link_limit = MAX_LINK_STD**2 * initial_total / self.unit
        limit = np.inf if program.loss.link.is_identity else link_limit
        weights = self.sample.weights
        nominal = compute_nominal_variance(program.loss, self.sample.response, weights)
        nominal = nominal and nominal / weights.max() / self.unit
        return NoiseModel(
            max(within_ss, 0) / self.unit,
            df,
            dispersion,
            limit,
            self.min_noise / self.unit,
            nominal,
        )

    def scale_observations(self, pseudo: PseudoObservations) -> tuple[Array, Array]:
        """Return the design ``(k, variable_count)`` and responses of ``pseudo`` in ``qp`` units."""
        matrix, rhs = pseudo.build_observations(self.working_program.response, self.weights)
        return matrix * self.qp.column_scale / np.sqrt(self.unit), rhs / np.sqrt(self.unit)

    def build_solution(self, reml: RemlResult) -> tuple[Solution, Array]:
        """Return the solution of ``reml``, and its penalized variables and then random effects."""
        iterate, b = self.qp.build_iterate(reml.x, np.zeros(0)), reml.x * self.qp.column_scale
        if not (self.mixed_model and reml.mixed_fit):
            return self._refit_unpenalized(self.postsolve(iterate.build_solution())), b
        effects = [self.scale * u for u in reml.mixed_fit.effects]
        values = self.mixed_model.random.indicators @ np.concatenate(effects)
        solution = self.postsolve(
            replace(iterate, fitted=self.reduced.response - values).build_solution()
        )
        solution = replace(solution, fitted=solution.fitted + values[self.pattern_index])
        return self._refit_unpenalized(solution), np.concatenate([b, *effects])

    def _refit_unpenalized(self, solution: Solution) -> Solution:
        if not self.correction:
            return solution
        return replace(solution, fitted=self.correction.refit_unpenalized(solution.fitted))

    def build_random_effects(
        self, reml: RemlResult, effects: Array, ridges: Array
    ) -> tuple[RandomEffectEstimate, ...]:
        """Return each term's estimate from ``effects`` ``(level_count,)`` and the ``ridges``."""
        if not ((model := self.mixed_model) and (mixed := reml.mixed_fit)):
            return ()
        random, estimates = model.random, []
        by_factor, noise = random.split_by_factor(effects), reml.noise_variance * self.scale**2
        # Without noise the penalty is at its floor, so use the effects' empirical variance.
        empirical = np.array([u @ u for u in by_factor]) / np.maximum(mixed.factor_edf, 1)
        floored = reml.variances[-len(by_factor) :] >= MAX_FACTOR_VARIANCE
        stds = np.sqrt(np.where(floored, empirical, reml.noise_variance * self.unit / ridges))
        for block in random.blocks:
            axes = np.eye(1) if random.axes is None else random.axes[block, block]
            covariances = axes @ model.compute_error_covariances(mixed, block) @ axes.T
            estimate = RandomEffectEstimate(
                np.concatenate(by_factor[block]),
                np.sqrt(noise * covariances.diagonal(axis1=1, axis2=2).T.ravel()),
                np.concatenate(mixed.shrinkage_factors[block]),
                float(np.linalg.norm(axes[0] * stds[block])),
                float(mixed.factor_edf[block].clip(0).sum()),
            )
            if len(axes) > 1:
                scales = np.sqrt(self.weight_sum / ridges[block])
                grams = model.compute_level_grams(block) * np.outer(scales, scales)
                precisions = np.eye(len(axes)) + np.pad(grams, ((0, 1), (0, 0), (0, 0)))
                roots = np.linalg.inv(np.linalg.cholesky(precisions)).swapaxes(1, 2)
                assert random.prior_groups is not None
                if not random.prior_groups[block].any():  # a prior stabilizes deviations
                    roots[:-1] = add_covariance_error(roots[:-1], grams)
                estimate = replace(estimate, axes=axes, cov_factors=stds[block, None] * roots)
            estimates.append(estimate)
        return tuple(estimates)


def _compute_total_ss(program: Program) -> float:
    weights, response = program.weights, program.response
    return float(weights @ (response - weights @ response / weights.sum()) ** 2)
