"""The scales on which a prediction can be given."""

from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.errors import ConfigError, check_choice
from shapeform.formula.nodes import Call, Column, Node
from shapeform.losses import Loss
from shapeform.losses.links import IDENTITY

SCALES = ("response", "original", "link")
# For each logarithm: the natural log of its base, and the shift of its argument.
_LOGS = {"log": (1.0, 0), "log1p": (1.0, 1), "log2": (np.log(2), 0), "log10": (np.log(10), 0)}


@dataclass(frozen=True)
class Scales:
    """Conversions of ``eta`` for a ``response`` expression, ``loss`` and ``smearing`` factor."""

    response: Node
    loss: Loss
    smearing: float = 1.0

    @property
    def log_transform(self) -> tuple[float, int] | None:
        """The natural log of the base and the argument's shift, if the response is a logarithm."""
        if isinstance(self.response, Call) and self.loss.link.is_identity:
            return _LOGS.get(self.response.function)
        return None

    @property
    def ratio_name(self) -> str:
        """The name of `compute_ratios`; a ``ConfigError`` if differences in ``eta`` are no ratios."""
        loss = self.loss
        if self.log_transform and not self.log_transform[1]:
            return "quantile ratio" if loss.quantile_level else "geometric mean ratio"
        if not (name := loss.ratio_name or loss.link.ratio_name):
            raise ConfigError(
                f"the {loss.link.name} link of loss={str(loss)!r} gives no ratio; ratios need a log "
                "or logit link, as with loss='binomial', 'poisson' or 'cox', or a response log(y)"
            )
        return name

    def compute_ratios(self, differences: Array) -> Array:
        """Return the ratios that correspond to ``differences`` in ``eta``."""
        with np.errstate(over="ignore"):
            return np.exp(self.log_base * differences)

    @property
    def log_base(self) -> float:
        """The log ratio per unit of ``eta``."""
        return self.log_transform[0] if self.log_transform else 1.0

    def get_label(self, scale: str) -> str:
        """Validate ``scale`` and return the label of the response on it."""
        check_choice("scale", scale, SCALES)
        label = self.loss.prediction_label or self.response.caption
        if scale == "link" and not self.loss.link.is_identity:
            return f"{self.loss.link.name}({label})"
        if scale != "original" or isinstance(self.response, Column) or self.loss.prediction_label:
            return label
        if self.log_transform is None:
            raise ConfigError(f"scale='original' can undo a logarithm, but not {self.response}")
        return self.response.children[0].label

    def compute_mean(self, eta: Array, scale: str) -> tuple[Array, Array]:
        """Return the mean ``(row_count,)`` on ``scale`` and its derivative in ``eta``."""
        if scale != "original" or self.log_transform is None:
            return (IDENTITY if scale == "link" else self.loss.link).mean(eta)
        log_base, shift = self.log_transform
        with np.errstate(over="ignore"):
            power = np.exp(log_base * eta) * self.smearing
        return power - shift, power * log_base

    def transform_outcome(self, values: Array, scale: str) -> Array:
        """Convert responses ``values`` to ``scale``. Quantiles are equivariant: no smearing."""
        if self.loss.link.is_identity:
            return Scales(self.response, self.loss).compute_mean(values, scale)[0]
        values = values.clip(*self.loss.link.range)
        return self.loss.link.compute_eta(values) if scale == "link" else values

    def compute_log_mean(self, eta: Array) -> tuple[Array, Array]:
        """Return the log mean in original units, or NaN, and its derivative in ``eta``."""
        mean, slope = self.compute_mean(eta, "original")
        mean = np.where(mean > 0, mean, np.nan)
        return np.log(mean), slope / mean

    def compute_smearing(self, residual: Array, weights: Array) -> float:
        """Return the smearing factor (Duan, 1983) of ``residual`` ``(row_count,)`` under
        ``weights``, or 1 unless the response is logged and the loss is not a quantile's.

        Working residuals equal ``residual`` under least squares, and are bounded under Huber's loss.
        """
        if self.log_transform is None or self.loss.quantile_level:
            return 1.0
        rows = residual, np.zeros(len(residual))
        residual = np.divide(*self.loss.profile(*rows, weights).compute_information(*rows))
        with np.errstate(over="ignore"):
            return float(np.average(np.exp(self.log_transform[0] * residual), weights=weights))
