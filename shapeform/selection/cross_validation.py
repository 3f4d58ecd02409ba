"""K-fold cross-validation. A fold only changes the weights, so all folds share the blocks."""

import numpy as np

from shapeform.arrays import Array
from shapeform.data.effects import find_separated_rows
from shapeform.design.bound_model import BoundModel, Bounds
from shapeform.losses import Loss
from shapeform.program.program import UNPENALIZED, Solution
from shapeform.solvers.irls import IrlsIterate, Proposal, SampleLoss, run_irls
from shapeform.solvers.solve import CandidateSolution, solve_program

_FOLD_RTOL = 1e-6  # of the initial loss; loose, since fold fits are not certified
_EFFECT_RTOL = 1e-5  # of the held-out deviance, far below its sampling error
_MAX_EFFECT_STEP = 2.0  # bounds the Newton step of a fixed effect under a link


class CrossValidator:
    """A fixed set of folds. Each fold's fit is warm-started from its previous solution."""

    def __init__(self, model: BoundModel, fold_count: int, seed: int) -> None:
        sample = model.sample
        self.model, self.weights = model, sample.weights / sample.weights.sum()
        self.cluster_index, self.fold_index = (
            sample.cluster_index,
            sample.assign_folds(fold_count, np.random.default_rng(seed)),
        )
        self.train_masks = [self._get_train_mask(fold) for fold in range(self.fold_index.max() + 1)]
        self.training_losses = np.zeros(len(self.train_masks))  # each fold's mean, in its last fit
        self.warm_starts: list[CandidateSolution | None] = [None] * len(self.train_masks)

    def compute_losses(self, bounds: Bounds) -> Array:
        """Return the weighted held-out loss ``(cluster_count,)`` under the variation ``bounds``."""
        model, losses = self.model, np.empty(len(self.fold_index))
        for fold, train_mask in enumerate(self.train_masks):
            fit = solve_program(
                model.build_program(bounds, train_mask), self.warm_starts[fold], gain=_FOLD_RTOL
            )
            self.warm_starts[fold], is_test = fit, self.fold_index == fold
            eta = self._fit_new_levels(
                self._predict_eta(fit.build_solution(), train_mask), train_mask
            )
            # All rows are profiled, as a baseline hazard is zero at held-out event times.
            loss = model.loss.profile(model.sample.response, eta, model.row_weights)
            deviance = loss.compute_deviance(model.sample.response, eta)
            losses[is_test], weights = deviance[is_test], self.weights[train_mask]
            self.training_losses[fold] = np.average(deviance[train_mask], weights=weights)
        return np.bincount(self.cluster_index, self.weights * losses)

    @property
    def knot_count(self) -> int:
        """The maximum over folds of the number of nonzero variables that count toward a bound."""
        fits = (fit.iterate for fit in self.warm_starts if fit)
        return max(int(np.count_nonzero(fit.subproblem.cost * fit.x)) for fit in fits)

    def _get_train_mask(self, fold: int) -> Array:
        """Return the other folds' rows, without levels whose fixed effects would be infinite."""
        sample, train_mask = self.model.sample, self.fold_index != fold
        boundary_sign = self.model.loss.compute_boundary_sign(sample.response)
        return train_mask & ~find_separated_rows(
            list(sample.inputs.effects.T), boundary_sign, train_mask
        )

    def _predict_eta(self, solution: Solution, train_mask: Array) -> Array:
        """Return ``eta`` ``(row_count,)`` from the ``solution`` fitted to ``train_mask``."""
        model, pattern_index = self.model, self.model.sample.pattern_index
        observed = np.bincount(pattern_index, train_mask) > 0
        unpenalized = solution.block_solutions[UNPENALIZED].coefficients
        correction = np.zeros(len(observed))
        for name, layout in model.layouts.items():
            point, patterns = solution.block_solutions[name], layout.pattern_selector
            slopes = unpenalized[layout.unpenalized]
            correction[patterns] += layout.block.compute_holdout_correction(
                slopes, point, observed[patterns]
            )
        return model.sample.inputs.offset + solution.fitted + correction[pattern_index]

    def _fit_new_levels(self, eta: Array, train_mask: Array) -> Array:
        """Add to ``eta`` the effects of levels absent from training, estimated from their rows.

        Otherwise these effects, equal under every bound, would dominate the loss differences.
        """
        sample = self.model.sample
        for codes in sample.inputs.effects.T:
            is_new = (np.bincount(codes, train_mask) == 0)[codes]
            if is_new.any():
                rows = sample.response[is_new], sample.weights[is_new], eta[is_new]
                loss = self.model.loss.profile(sample.response, eta, self.model.row_weights)
                eta[is_new] += _fit_level_effects(_FixedSampleLoss(loss, *rows), codes[is_new])
        return eta


class _FixedSampleLoss(SampleLoss):
    """A loss whose profiled parameters were estimated on more rows, and are held fixed."""

    def profile(self, eta: Array) -> Loss:
        return self.loss


def _fit_level_effects(sample_loss: SampleLoss, codes: Array) -> Array:
    """Return for each row the effect of its level in ``codes`` that minimizes ``sample_loss``."""
    loss, levels = sample_loss.loss, np.unique(codes, return_inverse=True)[1]
    max_step = np.inf if loss.link.is_identity else _MAX_EFFECT_STEP
    start = IrlsIterate(sample_loss, np.zeros(len(codes)))

    def propose_step(current: IrlsIterate) -> Proposal:
        majorizer = loss.compute_majorizer(sample_loss.response, current.eta + sample_loss.offset)
        response, weights, _ = current.build_working_values(majorizer)
        steps = np.bincount(levels, weights * (response - current.eta)) / np.bincount(
            levels, weights
        )
        return Proposal(current.eta + steps.clip(-max_step, max_step)[levels])

    def should_stop(previous: IrlsIterate, current: IrlsIterate) -> bool:
        # The second term ends the iteration if every level is separated and the deviance vanishes.
        tolerance = _EFFECT_RTOL * (abs(current.deviance) + _FOLD_RTOL * abs(start.deviance))
        return previous.deviance - current.deviance <= tolerance

    return run_irls(start, propose_step, should_stop).eta
