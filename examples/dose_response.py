"""The dose that gives half of the full effect, on a simulated assay where no dose has no effect."""

import numpy as np

import shapeform as sf

dose = np.repeat(np.linspace(0, 10, 21), 4)
inhibition = dose**3 / (3**3 + dose**3) + np.random.default_rng(0).normal(0, 0.08, len(dose))
data = {"dose": dose, "inhibition": inhibition}
res = sf.fit("inhibition ~ spline(dose, increasing) subject to fit(dose=0) == 0, fit <= 1", data)
print(res.crossings("dose", 0.5))  # the true ED50 is 3
print(res.get_prediction({"dose": [0, 3, 10]}).summary_frame())
