"""Fit the smooth model: the formula with every shaped term smooth, and without constraints.

Smoothing parameters are selected by performance iteration (Gu, 1992): REML on each IRLS working
model. This model supplies the penalties of a smooth fit and underlies all standard errors.

Performance iteration can cycle, since each REML update changes the objective. Penalties that only
select a fit are therefore k-step estimates, and the constrained fit under them is solved exactly.
The variance of a random factor is reported, so its iteration, which includes expectation
propagation, converges or raises `SolveError`. Quantiles are the exception: their scores are
discontinuous in the residuals, so `ResponseAveraging` damps their cycles and all variances are k-step.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from shapeform import progress
from shapeform.arrays import Array
from shapeform.constraints.matrix import LinearConstraints
from shapeform.design.bound_model import SIGNED, BoundModel
from shapeform.likelihood.linearization import (
    Likelihood,
    linearize_model,
    select_likelihood,
    start_linearization,
)
from shapeform.likelihood.marginal import SiteDamping
from shapeform.losses import Loss, Squared
from shapeform.program.linear_blocks import LinearBlock
from shapeform.program.program import RANDOM, UNPENALIZED, Program
from shapeform.selection.design_effects import estimate_design_effects, get_group_nuggets
from shapeform.selection.equalities import PseudoObservations
from shapeform.selection.reml import (
    RemlResult,
)
from shapeform.selection.response_averaging import ResponseAveraging
from shapeform.selection.variance_groups import VarianceGroups
from shapeform.selection.working_gram import WorkingGram
from shapeform.solvers import irls
from shapeform.solvers.irls import IrlsIterate, Proposal, SampleLoss
from shapeform.solvers.quantile.density import estimate_local_information
from shapeform.terms.random import RandomEffectEstimate
from shapeform.terms.smooth import SmoothBlock
from shapeform.tolerances import RANK_RTOL

_SELECTION_STEP_COUNT = 25  # the k of the k-step estimates
# With random factors, the tolerance is relaxed from _FACTOR_STEP_RTOL to _STEP_RTOL after this many
# iterations. Nearly separated levels cycle in steps below a standard error, and never meet the first.
_STRICT_ITERATION_COUNT = 60
# Converged when a step's sum of squares is below this multiple of the noise variance per four edf.
# Such a step no longer changes the penalties (empirical).
_STEP_RTOL = 0.5
# The same per random effect level; tighter, since that variance is reported.
_FACTOR_STEP_RTOL = 1e-4
# Ridge on a constrained slope, relative to its sum of squares. It is negligible in the fit, but
# keeps slopes finite under collinearity and, with a link, under separation.
_SLOPE_RIDGE, _LINK_SLOPE_RIDGE = 1e-11, 1e-6
# Design effects and variances are updated in turn, until no design effect changes by more than this
# fraction, which is well below its sampling error. They too are k-step estimates.
_DESIGN_EFFECT_RTOL, _DESIGN_EFFECT_STEP_COUNT = 0.05, 8


@dataclass(frozen=True)
class SmoothModel:
    """``model`` has the penalized smooth blocks, and ``fitted`` is the unconstrained ``eta``
    ``(row_count,)`` minus the offset. ``variables`` and ``edf`` cover each block's prior.

    The penalties apply to least squares under the working ``weights``, where a unit-weight
    ``residual`` has ``noise_variance``. ``variances`` lists the groups and then the factors in
    ``random``. ``unscaled_variances`` has those of the groups in their variables' units.
    """

    model: BoundModel
    fitted: Array
    variables: dict[str, Array]
    edf: dict[str, Array]
    residual: Array
    weights: Array
    noise_variance: float
    variances: Array
    unscaled_variances: Array
    random: tuple[RandomEffectEstimate, ...] = ()

    @classmethod
    def fit(
        cls,
        model: BoundModel,
        initial_eta: Array | None = None,
        equalities: LinearConstraints | None = None,
        initial_variances: Array | None = None,
        fixed_variances: Array | None = None,
    ) -> "SmoothModel":
        """Fit ``model``, whose shaped terms must all be smooth.

        ``initial_eta`` and ``initial_variances`` are another fit's ``fitted`` and ``variances``;
        the latter is ignored if its length differs. ``equalities`` affect the penalties but are not
        imposed. ``fixed_variances``, another fit's ``unscaled_variances``, are not re-estimated.
        """
        model = replace(model, linearization=None)
        program, loss = _build_unconstrained(model), model.loss
        if loss.quantile_level and model.random:
            model = _estimate_density(model, program)
        if initial_eta is None and select_likelihood(model) is Likelihood.MARGINAL:
            null_eta = irls.compute_null_eta(program) + program.offset
            near_eta = loss.compute_initial_eta(program.response, null_eta, share=1.0)
            initial_eta = None if near_eta is None else near_eta - program.offset
        eta = _initialize_eta(model, program) if initial_eta is None else initial_eta
        search = _PerformanceIteration(
            model, program, equalities, initial_variances, fixed_variances, initial_eta is not None
        )
        start = IrlsIterate(SampleLoss.from_program(program), eta)
        last = irls.run_irls(start, search.propose_step, search.should_stop)
        search.reml.check_convergence()
        eta, b = last.eta, np.asarray(last.coefficients)
        groups, working, reml, variances = (
            search.groups,
            search.working,
            search.reml,
            search.variances,
        )
        model = replace(model, linearization=search.model.linearization, random=search.model.random)
        model = model.with_loss(search.fit_scale(eta))
        ridges = groups.compute_ridges(variances)
        model = _set_penalties(model, search.penalties, groups.weights).with_random_penalties(
            ridges
        )
        model = _set_design_effects(model, groups.compute_variable_inflation(variances))
        # After a damped first step, `b` lacks the initial eta's part, so take the last proposal's.
        variables = _set_slopes(
            model,
            _split_blocks(model, search.coefficients),
            search.solution.block_solutions[UNPENALIZED].coefficients,
        )
        return cls(
            model,
            eta,
            variables,
            _split_blocks(model, reml.edf),
            working.working_program.response - eta,
            working.weights,
            reml.noise_variance * working.unit,
            variances,
            variances[: groups.count] / groups.squares,
            working.build_random_effects(reml, b[len(b) - sum(groups.sizes) :], ridges),
        )

    def apply_penalties(self, model: BoundModel) -> BoundModel:
        """Return ``model``, of the same formula, with this fit's smooth terms and penalties."""
        selected = {i: self.model.bases[i] for i, term in model.shaped.items() if term.smooth}
        bases = model.bases | selected
        model = self.model if bases == self.model.bases else model.with_bases(bases)
        if len(selected) == len(model.shaped):  # else the scale is that of a surrogate's residuals
            model = model.with_loss(self.model.loss)
        factor = model.loss.deviance_ratio
        for name in get_smooth_blocks(model):
            block = get_smooth_blocks(self.model)[name]
            model = model.with_block(name, block.with_penalties(factor * block.penalties))
        if random := self.model.random:
            model = replace(model, random=replace(random, penalties=factor * random.penalties))
        return model


def get_smooth_blocks(model: BoundModel) -> dict[str, SmoothBlock]:
    """Return the smooth blocks of ``model`` by name."""
    return {n: p.block for n, p in model.layouts.items() if isinstance(p.block, SmoothBlock)}


@dataclass
class _PerformanceIteration:
    """The inner solver of IRLS that selects the penalties of each working model by REML."""

    model: BoundModel
    program: Program
    equalities: LinearConstraints | None
    initial_variances: Array | None
    fixed_variances: Array | None
    is_warm_start: bool
    damping: SiteDamping = field(default_factory=SiteDamping)
    averaging: ResponseAveraging = field(default_factory=ResponseAveraging)
    edf: float = 0.0  # of the last proposal

    def fit_scale(self, eta: Array) -> Loss:
        """Return the loss with any scale estimated at ``eta``, which excludes the offset."""
        program, edf = self.program, min(self.edf, len(eta) * (1 - RANK_RTOL))
        return program.loss.fit_scale(program.response, eta + program.offset, program.weights, edf)

    def propose_step(self, current: IrlsIterate) -> Proposal:
        progress.report_step("choosing penalties")
        if self.program.loss.has_scale and (current.iteration or self.is_warm_start):
            loss = self.fit_scale(current.eta)
            self.model, self.program = self.model.with_loss(loss), replace(self.program, loss=loss)
            current = replace(current, sample_loss=SampleLoss.from_program(self.program))
        old, self.model = self.model.linearization, linearize_model(self.model, current.eta)
        if old and (new := self.model.linearization) and self.damping.factor < 1:
            self.model = replace(self.model, linearization=self.damping.mix_sites(old, new))
        model, loss, blocks = self.model, self.model.loss, get_smooth_blocks(self.model)
        self.working = WorkingGram(model, blocks, self.program, current.eta, self.averaging)
        if not current.iteration:
            sizes = model.random.level_counts if model.random else ()
            self.groups = VarianceGroups(blocks, sizes, self.working)
            self.groups.nuggets = get_group_nuggets(model, blocks)
            self.variances = self.groups.get_initial_variances(self.initial_variances)
            self.pseudo = (
                PseudoObservations.from_equalities(model, blocks, self.equalities)
                if self.equalities
                else None
            )
        for update in range(_DESIGN_EFFECT_STEP_COUNT):
            if not self._update_design_effects() and update:
                break
            self.reml, self.variances = self.groups.estimate_variances(
                self.working, self.variances, self.pseudo, self.fixed_variances
            )
            if self.working.mixed_model:  # REML rotates the axes of random slopes
                self.model = replace(self.model, random=self.working.mixed_model.random)
        if (mixed := self.working.mixed_model) and mixed.random.widths and current.iteration:
            rotated = mixed.random.rotate_variables(
                mixed.rotation, np.asarray(current.coefficients)
            )
            current = replace(current, coefficients=rotated)
        self.penalties = self.groups.compute_penalties(self.variances)
        self.edf = _sum_edf(self.reml) + self.working.qp.master.space.residualizer.dimension
        self.averaging.edf_history.append(_sum_edf(self.reml))
        self.solution, self.coefficients = self.working.build_solution(self.reml)
        # A warm start has no coefficients, so its objective is unknown.
        is_full_step = loss.is_quadratic or (self.is_warm_start and not current.iteration)
        is_full_step |= model.linearization is not None  # nor is it then the loss
        max_increase = np.inf if is_full_step else 0.0
        penalties = loss.deviance_ratio * self.penalties
        step = Proposal(self.solution.fitted, self.coefficients, penalties, max_increase, current)
        step, self.step_size = irls.shorten_scoring_step(current, step)
        return step

    def _update_design_effects(self) -> bool:
        """Estimate the design effects under the current variances; return whether they changed.

        The first are those of a nearly linear fit. A fit that interpolates the clusters would leave
        no residuals from which to estimate them.
        """
        model, groups = self.model, self.groups
        if model.sample.clusters is None or not groups.count:
            return False
        previous = groups.design_effects
        groups.design_effects = estimate_design_effects(
            model,
            get_smooth_blocks(model),
            self.working.working_program,
            groups.compute_penalties(self.variances),
            self.variances[: groups.count, None] * groups.design,
        )
        return bool(np.abs(groups.design_effects / previous - 1).max() > _DESIGN_EFFECT_RTOL)

    def should_stop(self, previous: IrlsIterate, current: IrlsIterate) -> bool:
        loss, level_count = self.model.loss, sum(self.groups.sizes)
        is_k_step = not level_count or loss.has_bounded_score
        if loss.is_quadratic or (is_k_step and current.iteration == _SELECTION_STEP_COUNT):
            return True
        change = self.working.weights @ (current.eta - previous.eta) ** 2 / self.working.unit
        change /= (self.step_size * self.damping.factor) ** 2  # a short step is not convergence
        is_strict = current.iteration < _STRICT_ITERATION_COUNT
        is_converged = bool(change < _compute_tolerance(self.reml, level_count, is_strict))
        if select_likelihood(self.model) is not Likelihood.MARGINAL:
            return is_converged
        has_sites = self.model.linearization is not None
        # EP starts once the damped joint fit has the effects within a standard error of the mode.
        is_near = current.step_size == 1 and change < level_count * self.reml.noise_variance
        if has_sites:
            self.damping.record_step(current.eta - previous.eta, self.working.weights)
        if has_sites or is_near:
            working, ridges = self.working, self.groups.compute_ridges(self.variances)
            dispersion = self.reml.noise_variance * working.unit
            arguments = working.working_program.response, working.weights, ridges, dispersion
            self.model = start_linearization(self.model, *arguments)
        return has_sites and is_converged


def _compute_tolerance(reml: RemlResult, level_count: int, is_strict: bool) -> float:
    """Return the sum of squares below which a step counts as converged.

    If ``is_strict``, a model with ``level_count`` random effects has the tighter tolerance.
    """
    factor_rtol = _FACTOR_STEP_RTOL * level_count
    if level_count and is_strict:
        return factor_rtol * reml.noise_variance
    return max(_STEP_RTOL * max(1, _sum_edf(reml) / 4), factor_rtol) * reml.noise_variance


def _sum_edf(reml: RemlResult) -> float:
    return float(reml.edf.sum() + (reml.mixed_fit.factor_edf.sum() if reml.mixed_fit else 0))


def _build_unconstrained(model: BoundModel) -> Program:
    """Build the program without sign constraints, whose blocks have only penalized variables."""
    unpenalized = [model.unpenalized, model.sign_constrained.matrix]
    for name, block in get_smooth_blocks(model).items():
        unpenalized.append(model.scatter_to_patterns(name, block.constrained_slope_columns))
        model = model.with_block(name, block.drop_constraints())
    blocks = model.build_blocks({})
    blocks.pop(SIGNED, None)
    blocks.pop(RANDOM, None)  # MixedModel adds the random effects in each iteration
    if any(columns.size for columns in unpenalized[1:]):
        blocks[UNPENALIZED] = LinearBlock(np.hstack(unpenalized))
    return model.assemble_program(blocks)


def _initialize_eta(model: BoundModel, program: Program) -> Array:
    if not program.loss.quantile_level:
        return irls.compute_null_eta(program)
    # A constant fit gives a poor density estimate, so start from the shifted least squares fit.
    return _fit_shifted_mean(model, program)[0]


def _fit_shifted_mean(model: BoundModel, program: Program) -> tuple[Array, SmoothModel]:
    """Return the least squares fit shifted to the loss's quantile, and its smooth model."""
    smooth = SmoothModel.fit(model.with_loss(Squared()))
    eta = smooth.fitted + program.offset
    shift = program.loss.fit_intercept(program.response, eta, program.weights)
    return smooth.fitted + shift, smooth


def _estimate_density(model: BoundModel, program: Program) -> BoundModel:
    """Return ``model`` with the error density estimated from the least squares residuals.

    A quantile fit interpolates one row in many levels. Its residuals would underestimate the noise
    and reduce the shrinkage further in each iteration.
    """
    eta, mean = _fit_shifted_mean(model, program)
    arguments = program.response, eta + program.offset, model.sample.inputs
    # Fraction by which the residual variance is too small.
    edf_ratio = sum(factor.edf for factor in mean.random) / len(eta)
    density = estimate_local_information(program.loss, *arguments)[1] * np.sqrt(1 - edf_ratio)
    return replace(model, noise_density=density)


def _split_blocks(model: BoundModel, values: Array) -> dict[str, Array]:
    """Scatter ``values`` of the penalized variables into all variables of each block's prior."""
    by_block = {}
    for name, block in get_smooth_blocks(model).items():
        by_block[name] = np.zeros(len(block.penalties))
        by_block[name][block.penalized_variables], values = np.split(
            values, [len(block.penalized_variables)]
        )
    return by_block


def _set_slopes(
    model: BoundModel, variables: dict[str, Array], unpenalized: Array
) -> dict[str, Array]:
    """Copy each block's slopes from the ``unpenalized`` coefficients into ``variables``."""
    constrained = unpenalized[model.unpenalized.shape[1] + model.sign_constrained.matrix.shape[1] :]
    for name, block in get_smooth_blocks(model).items():
        variables[name][block.unconstrained_slopes] = unpenalized[model.layouts[name].unpenalized]
        variables[name][block.constrained_slopes], constrained = np.split(
            constrained, [len(block.constrained_slopes)]
        )
    return variables


def _set_design_effects(model: BoundModel, design_effects: Array) -> BoundModel:
    by_block = _split_blocks(model, design_effects)
    for name, block in get_smooth_blocks(model).items():
        model = model.with_block(name, replace(block, design_effects=by_block[name]))
    return model


def _set_penalties(model: BoundModel, penalties: Array, weights: Array) -> BoundModel:
    ridge = _SLOPE_RIDGE if model.loss.link.is_identity else _LINK_SLOPE_RIDGE
    if model.loss.quantile_level:
        # A quantile's working weights are inverse to the residuals, so they diverge without noise.
        # The response's standard deviation keeps the slopes' penalty negligible.
        response_scale = np.std(model.sample.response - model.sample.inputs.offset) or 1.0
        weights = model.row_weights / response_scale
    weights = np.bincount(model.sample.pattern_index, weights)
    by_block = _split_blocks(model, penalties)
    for name, block in get_smooth_blocks(model).items():
        layout = model.layouts[name]
        block_penalties = by_block[name] * (model.shaped[layout.term_index].smooth or 1)
        block_penalties[block.constrained_slopes] = (
            ridge * weights[layout.pattern_selector] @ block.constrained_slope_columns**2
        )
        model = model.with_block(name, block.with_penalties(block_penalties))
    return model
