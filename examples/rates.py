"""The error of the exact tc against a truth falls about as n^(-4/5), as its paper proves up to logs."""

import matplotlib.pyplot as plt
import numpy as np

import shapeform as sf

rng = np.random.default_rng(0)
sides, errors = np.array([8, 12, 18, 27, 40, 60, 90]), []
for side in sides:
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.arange(side) / side] * 2))
    truth = -3 * (1 + a + a**2) * (1 + b + b**2)
    samples = ({"a": a, "b": b, "y": truth + rng.normal(size=side**2)} for _ in range(10))
    fits = (sf.fit("y ~ tc(a, b, smooth=none)", sample) for sample in samples)
    errors.append(np.mean([(res.fittedvalues - truth) ** 2 for res in fits]))

rows = sides**2
slope = np.polyfit(np.log(rows), np.log(errors), 1)[0]
print(f"slope {slope:.2f}")
figure, axes = plt.subplots(layout="constrained")
axes.loglog(rows, errors, "o-", label=f"tc(a, b): slope {slope:.2f}")
axes.loglog(rows, errors[0] * (rows / rows[0]) ** -0.8, "k--", label="slope -4/5")
axes.set(xlabel="rows", ylabel="mean squared error against the truth")
axes.legend()
figure.savefig("rates.png", dpi=90)
