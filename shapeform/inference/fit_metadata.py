"""The options, sample counts and selection results of a fit."""

from dataclasses import dataclass

from shapeform.data.sample import Sample
from shapeform.estimation.pipeline import Fit
from shapeform.inference.serial_noise import SerialNoise
from shapeform.losses import Loss
from shapeform.selection.variation_bound import Path
from shapeform.validation.collinearity import Collinearity


@dataclass(frozen=True)
class FitMetadata:
    """Options (``loss``, ``cov_type``, ``seed``), sample counts and selection results of a fit.

    ``dropped`` counts the dropped rows by reason, ``collinearity`` lists the aliased columns, and
    ``paths`` maps a term's index to the cross-validation path of its variation bound.
    ``is_moderated`` marks the default robust covariance under a link (`covariance.moderation`).
    ``trial_source`` is "one" for counts and binary responses, and "weights" for rates and proportions.
    """

    loss: Loss
    nobs: int
    ssr: float
    cov_type: str
    seed: int
    weighted: bool
    cluster_name: str | None
    cluster_count: int
    dropped: dict[str, int]
    collinearity: Collinearity
    paths: dict[int, Path]
    is_moderated: bool = False
    ar1: SerialNoise | None = None
    trial_source: str = ""

    @classmethod
    def from_fit(
        cls, sample: Sample, loss: Loss, fit: Fit, cov_type: str, seed: int, is_moderated: bool
    ) -> "FitMetadata":
        """Return the metadata of ``fit``, which minimized ``loss`` on ``sample``."""
        residual = loss.compute_residuals(sample.response, fit.fitted)
        trials = loss.get_trial_counts(sample.response, sample.weights)
        return cls(
            loss=loss,
            nobs=len(sample),
            ssr=float(sample.weights @ residual**2),
            cov_type=cov_type,
            seed=seed,
            weighted=sample.weighted,
            cluster_name=sample.cluster_name,
            cluster_count=0 if sample.clusters is None else int(sample.clusters.max()) + 1,
            dropped=sample.dropped,
            collinearity=fit.collinearity,
            paths=fit.paths,
            is_moderated=is_moderated,
            trial_source="" if trials is None else "one" if (trials == 1).all() else "weights",
            ar1=SerialNoise.from_model(fit.smooth.model) if fit.smooth else None,
        )
