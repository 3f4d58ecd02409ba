"""A Cobb-Douglas function with constant returns to scale and rising productivity, simulated."""

import numpy as np

import shapeform as sf

rng = np.random.default_rng(0)
capital, labour = rng.lognormal(size=(2, 300))
year = rng.integers(1990, 2021, 300)
productivity = np.exp(0.4 * np.tanh((year - 2005) / 6) + rng.normal(0, 0.2, 300))
output = productivity * capital**0.3 * labour**0.7
data = {"capital": capital, "labour": labour, "year": year, "output": output}
formula = "log(output) ~ log(capital) + log(labour) + spline(year, increasing)"
print(sf.fit(formula, data).wald_test("log(capital) + log(labour) = 1"))
print(sf.fit(f"{formula} subject to coef(log(capital)) + coef(log(labour)) == 1", data).summary())
