"""The loss functions. Callers use the `Loss` interface and never compare a loss's name."""

import re

from shapeform.errors import ConfigError, format_suggestion
from shapeform.losses.base import Loss, Strategy
from shapeform.losses.beta import Beta
from shapeform.losses.binomial import Binomial, ComplementaryLogLog, Probit
from shapeform.losses.cox import Cox
from shapeform.losses.huber import Huber
from shapeform.losses.negbin import NegativeBinomial
from shapeform.losses.ordinal import Ordinal
from shapeform.losses.quantile import Quantile
from shapeform.losses.squared import Squared
from shapeform.losses.tweedie import Gamma, Poisson, Tweedie

__all__ = ["LOSSES", "Loss", "Squared", "Strategy", "parse_loss"]

LOSSES: dict[str, type[Loss]] = {
    loss.name: loss
    for loss in (
        Squared,
        Binomial,
        Probit,
        ComplementaryLogLog,
        Beta,
        Poisson,
        NegativeBinomial,
        Gamma,
        Tweedie,
        Huber,
        Quantile,
        Cox,
        Ordinal,
    )
}


def parse_loss(text: str) -> Loss:
    """Parse ``text`` such as ``"poisson"`` or ``"quantile(0.9)"`` into a loss."""
    match = re.fullmatch(r"\s*(\w+)\s*(?:\((.*)\))?\s*", text) if isinstance(text, str) else None
    name, argument = match.groups() if match else (str(text), None)
    if name not in LOSSES:
        raise ConfigError(f"unknown loss {text!r}{format_suggestion(name, LOSSES)}")
    return LOSSES[name].from_text(argument, text)
