"""Redraw figures 2 to 7 of Bagirov, Clausen and Kohler (2009), with sizes chosen from the data."""

import matplotlib.pyplot as plt
import numpy as np

import shapeform as sf

CURVES = {
    2: lambda x: 4 * abs(x) * np.sin(x * np.pi / 2),
    3: lambda x: 8.0 * (x > 0),
    4: lambda x: abs((8 * x - 2 * x**2) / (0.5 + x**2)),
}
SURFACES = {
    5: lambda a, b: a * np.sin(a**2) - b * np.sin(b**2),
    6: lambda a, b: 4 / (1 + 4 * a**2 + 4 * b**2),
    7: lambda a, b: 6 - 2 * np.minimum(3, 4 * a**2 + 4 * abs(b)),
}

rng = np.random.default_rng(0)
figure = plt.figure(figsize=(11, 10), layout="constrained")
grid = np.linspace(-2, 2, 400)
for column, (number, truth) in enumerate(CURVES.items(), 1):
    x = rng.uniform(-2, 2, 500)
    y = truth(x) + rng.normal(size=500)
    res = sf.fit("y ~ maxmin(x)", {"x": x, "y": y})
    axes = figure.add_subplot(3, 3, column, title=f"Figure {number}", xlabel="x")
    axes.plot(x, y, ".", color="0.8")
    axes.plot(grid, truth(grid), "k--", label="truth")
    axes.plot(grid, res.predict({"x": grid}), label="maxmin")
    axes.legend()

mesh = np.meshgrid(grid[::7], grid[::7])
for column, (number, truth) in enumerate(SURFACES.items(), 1):
    a, b = rng.uniform(-2, 2, (2, 5000))
    y = truth(a, b) + 0.2 * rng.normal(size=5000)
    res = sf.fit("y ~ maxmin(a, b)", {"a": a, "b": b, "y": y})
    fitted = res.predict({"a": mesh[0].ravel(), "b": mesh[1].ravel()}).to_numpy()
    for row, (name, values) in enumerate({"truth": truth(*mesh), "maxmin": fitted}.items(), 1):
        axes = figure.add_subplot(3, 3, 3 * row + column, projection="3d", xlabel="a", ylabel="b")
        axes.plot_surface(*mesh, values.reshape(mesh[0].shape), cmap="viridis")
        axes.set_title(f"Figure {number}: {name}")
figure.savefig("maxmin_figures.png", dpi=90)
