"""A loss defined outside the package: binomial deviance with the log-log link."""

from dataclasses import dataclass

import numpy as np

from shapeform.losses.binomial import Binomial, ComplementaryLogLog
from shapeform.losses.links import Link, compute_capped_exp

REFLECTED = ComplementaryLogLog()  # of 1 - y at -eta


def apply_link(mean):
    return -np.log(-np.log(mean))


def invert_link(eta):
    hazard = compute_capped_exp(-eta)
    return np.exp(-hazard), hazard * np.exp(-hazard)


@dataclass(frozen=True)
class LogLog(Binomial):
    name = "custom_loglog"
    link = Link("loglog", apply_link, invert_link, (0, 1))

    def compute_deviance(self, y, eta):
        return REFLECTED.compute_deviance(1 - y, -eta)

    def compute_derivatives(self, y, eta):
        score, curvature = REFLECTED.compute_derivatives(1 - y, -eta)
        return -score, curvature

    def compute_information(self, y, eta, iid=False):
        score, information = REFLECTED.compute_information(1 - y, -eta)
        return -score, information
