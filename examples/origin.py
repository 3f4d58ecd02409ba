"""A concave production function that makes nothing from nothing, on simulated workshops."""

import numpy as np

import shapeform as sf

rng = np.random.default_rng(0)
labour = rng.uniform(0, 10, 80)
data = {"labour": labour, "output": 4 * np.log1p(labour) + rng.normal(0, 0.8, 80)}
res = sf.fit("output ~ tc(labour, concave, increasing) subject to fit(labour=0) == 0", data)
print(res.get_prediction({"labour": [0, 1, 5]}).summary_frame())  # the truth is 0, 2.77 and 7.17
