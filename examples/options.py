"""Call prices with no arbitrage, from noisy quotes on a simulated chain."""

import numpy as np
from scipy.stats import norm

import shapeform as sf

strike = np.linspace(50, 170, 41)
moneyness = np.log(100 / strike) / 0.2
value = 100 * norm.cdf(moneyness + 0.1) - strike * norm.cdf(moneyness - 0.1)  # Black and Scholes
data = {"strike": strike, "price": value + np.random.default_rng(1).normal(0, 0.5, 41)}
res = sf.fit(
    "price ~ tc(strike, convex, decreasing) subject to fit >= 0, slope(strike) >= -1", data
)
print(res.summary())
print(res.predict({"strike": [60, 100, 160]}))
