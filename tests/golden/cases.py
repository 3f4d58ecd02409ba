"""The fits whose results are pinned, and the figures that are recorded for each."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit

import shapeform as sf

ROW_COUNT, NEW_ROW_COUNT = 300, 4


@cache
def simulate_data(row_count):
    """Covariates, factors, weights and a response for each loss."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({name: rng.random(row_count) for name in "abcdef"})
    data["z"] = rng.normal(size=row_count) + data.a
    data["dose"] = rng.integers(0, 7, row_count)
    data["skewed"] = rng.lognormal(size=row_count)
    data["g"] = rng.choice(["east", "north", "west"], row_count)
    data["firm"], data["year"] = rng.integers(25, size=row_count), rng.integers(6, size=row_count)
    data["w"], data["exposure"] = rng.uniform(0.5, 3, (2, row_count))
    data["sparse"] = data.b.where(rng.random(row_count) > 0.15)
    noise, shock = rng.normal(size=(2, row_count))
    firm_effect = 0.4 * rng.normal(size=25)[data.firm]
    eta = 2 * np.sqrt(data.a) - 3 * (data.b - 0.6) ** 2 + data.a * data.c + 0.3 * data.z - 1
    eta += 0.3 * (data.g == "west") + 0.2 * np.sqrt(data.dose) + firm_effect
    data["y"] = eta + (0.2 + 0.2 * data.a) * noise
    data["hump"] = np.exp(-12 * (data.a - 0.4) ** 2) + 0.15 * noise
    data["kinked"] = np.interp(data.a, [0, 0.6, 1], [0, 0.3, 2]) + 0.1 * noise
    data["outlying"] = data.y + 12 * (data.a == data.a.max())
    data["event"] = 1 * (rng.random(row_count) < expit(1.5 * eta - 0.5))
    data["share"] = rng.binomial(20, expit(eta)) / 20
    data["trials"] = 20
    data["visits"] = rng.poisson(data.exposure * np.exp(0.7 * eta + 0.4 * shock))
    data["cost"] = rng.gamma(4, np.exp(0.5 * eta) / 4)
    data["claims"] = data.cost * data.event
    data["price"] = 2 * data.d + data.e + 0.3 * shock
    data["demand"] = np.exp(-0.5 * data.price) + 0.3 * data.z + 0.1 * (shock + noise)
    return data


def define_case(formula, row_count=ROW_COUNT, **options):
    label = " ".join([formula, *(f"{name}={value}" for name, value in options.items())])
    return f"{label} [{row_count} rows]", (formula, row_count, options)


RESPONSES = {
    "squared": "y",
    "binomial": "event",
    "probit": "event",
    "poisson": "visits",
    "negbin": "visits",
    "gamma": "cost",
    "tweedie(1.5)": "claims",
    "quantile(0.7)": "y",
}
TERMS_UNDER_EVERY_LOSS = ["a + z + g", "tc(a, b) + z", "spline(a, increasing) + z + re(firm)"]
TERMS_UNDER_THREE_LOSSES = ["a + z | firm + year", "spline(a) + z | year", "a + z + re(firm)"]
SQUARED_LOSS_TERMS = [
    "spline(a)",
    "spline(a, b, increasing=[a]) + z",
    "spline(a, b, c, s=1, increasing=[a, c], concave=[b])",
    "spline(a, b, c, d, e, f, increasing=[a, c]) + g",
    "spline(skewed) + a",
    "spline(dose, increasing) + a",
    "spline(a, increasing, by=g) + z",
    "spline(a, decreasing)",
    "spline(a, smooth=10) + tc(b)",
    "tc(a, b; z)",
    "tc(a, b, c, increasing=[a])",
    "tc(a, by=g)",
    "tc(a, b, smooth=none) + z",
    "tc(a, V=2) + z",
    "tc(a, V=cv)",
    "em(a, c) + z",
    "em(a, smooth=none)",
    "axial(a, b)",
    "joint(a, b) + z",
    "mars(a, b, V=3, knots=8)",
    "hk(a, V=2, knots=12) + z",
    "lin(a, c, increasing) + lin(z, decreasing)",
    "poly(a, 3) + bs(b, df=4) + g:z",
    "spline(a) + re(firm) + re(year)",
    "spline(a, increasing) + re(firm) | year",
    "tc(a, b) + z | firm + year",
    "spline(a, increasing) subject to fit(a=0) == -1",
    "spline(a) + z subject to slope(a) <= 1.5",
    "tc(a, b) subject to fit <= 1",
    "spline(a, by=g) subject to fit >= 0",
]
CASES = dict(
    [
        *(
            define_case(f"{response} ~ {terms}", loss=loss)
            for loss, response in RESPONSES.items()
            for terms in TERMS_UNDER_EVERY_LOSS
        ),
        *(
            define_case(f"{RESPONSES[loss]} ~ {terms}", loss=loss)
            for loss in ("squared", "binomial", "poisson")
            for terms in TERMS_UNDER_THREE_LOSSES
        ),
        *(define_case(f"y ~ {terms}") for terms in SQUARED_LOSS_TERMS),
        *(
            define_case(f"y ~ {terms}", **options)
            for terms in (
                "a + z",
                "tc(a, b) + z",
                "spline(a) + z + re(firm)",
                "spline(a) + z | firm",
            )
            for options in ({"weights": "w"}, {"cluster": "firm"}, {"cluster": ["firm", "year"]})
        ),
        define_case("y ~ tc(a) + z", cov_type="classical"),
        define_case("y ~ tc(a) + z", cov_type="HC1"),
        define_case("y ~ spline(a, sparse) + z", missing="indicator"),
        define_case("y ~ spline(a) + z subject to fit(a=0.5, z=0) == 0.5", weights="w"),
        define_case("outlying ~ spline(a) + z"),
        define_case("hump ~ spline(a, unimodal)"),
        define_case("kinked ~ spline(a, sigmoid, increasing)"),
        define_case("kinked ~ maxmin(a, pieces=2) + z"),
        define_case("log(cost) ~ tc(a) + z"),
        define_case("share ~ spline(dose, increasing)", loss="binomial", weights="trials"),
        define_case("event ~ tc(a, V=3) + z", loss="binomial"),
        define_case("event ~ spline(a) + z", loss="binomial", cluster="firm"),
        define_case("event ~ spline(a, b, c, d, e, increasing=[a, c])", loss="binomial"),
        define_case("visits ~ spline(a, increasing)", loss="poisson", offset="log(exposure)"),
        define_case("visits ~ spline(a) subject to slope(a) <= 1", loss="poisson"),
        define_case("y ~ spline(a, increasing)", loss="quantile(0.25, 0.3)"),
        define_case("demand ~ z | price ~ d + e"),
        define_case("demand ~ z | year | price ~ d + e", cluster="firm"),
        define_case("demand ~ z | spline(price, decreasing) ~ d"),
        define_case("demand ~ spline(z) | price ~ d"),
        define_case("y ~ tc(a, b) + z", row_count=70_000),
        define_case("event ~ spline(a, increasing) + z", row_count=20_000, loss="binomial"),
        define_case("y ~ spline(a) + spline(b) + z + re(firm)", row_count=20_000),
    ]
)


def compute_figures(label):
    """Coefficients, predictions, standard errors and p-values of one case, by name."""
    formula, row_count, options = CASES[label]
    data = simulate_data(row_count)
    result = sf.fit(formula, data, **options)
    if isinstance(result, sf.Quantiles):
        result = result[max(result)]
    band = result.get_prediction(data[:NEW_ROW_COUNT]).summary_frame()
    figures = {
        "params": result.params,
        "bse": result.bse,
        "pvalues": result.pvalues,
        "df_model": [result.df_model],
        "deviance": [result.deviance],
        "test_pvalues": [compute_pvalue(result, kind) for kind in ("curvature", "shape")],
        **band.select_dtypes("float"),
    }
    return {name: np.asarray(values, dtype=float) for name, values in figures.items()}


def compute_pvalue(result, kind):
    """The p-value of the first term, or NaN where the test does not apply."""
    try:
        return result.test(kind, result.terms[0].label).pvalue
    except sf.ShapeformError:
        return np.nan
