"""A missing-value indicator does not reduce the df of the intercept or of predictions."""

import numpy as np
import pytest

import shapeform as sf
from tests.terms.test_random import make_data


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + re(h)"])
def test_three_missing_values_barely_change_the_intervals(formula):
    data = make_data()
    typical_rows = sf.fit(formula, data).resid.abs().nsmallest(3).index
    data.loc[typical_rows, "x"] = np.nan
    widths = []
    for missing in ("drop", "indicator"):
        res = sf.fit(formula, data, missing=missing)
        means = res.get_prediction(data.dropna().head()).summary_frame()[
            ["mean_ci_lower", "mean_ci_upper"]
        ]
        widths.append(np.diff(np.vstack([res.conf_int(), means])))
    np.testing.assert_allclose(*widths, rtol=0.02)
