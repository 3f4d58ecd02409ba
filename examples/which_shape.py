"""Every kind of term on the same noisy sample of a concave, increasing surface."""

import matplotlib.pyplot as plt
import numpy as np

import shapeform as sf

TERMS = ["tc(a, b, s=1)", "tc(a, b)", "tc(a, b, smooth=none)", "axial(a, b)", "joint(a, b)"]
TERMS += ["spline(a, b, increasing)", "em(a, b)", "em(a, b, smooth=none)"]
TERMS += ["mars(a, b)", "hk(a, b)", "maxmin(a, b)"]


def compute_truth(a, b):
    return np.sqrt((a + 0.05) * (b + 0.05))


rng = np.random.default_rng(0)
a, b = rng.integers(0, 16, (2, 600)) / 15
data = {"a": a, "b": b, "y": compute_truth(a, b) + 0.1 * rng.normal(size=600)}
mesh = np.meshgrid(*[np.linspace(0, 1, 46)] * 2)
grid = {"a": mesh[0].ravel(), "b": mesh[1].ravel()}

surfaces = {"truth": compute_truth(**grid)}
surfaces |= {term: sf.fit(f"y ~ {term}", data).predict(grid).to_numpy() for term in TERMS}
figure, panels = plt.subplots(
    3, 4, figsize=(13, 9.5), subplot_kw={"projection": "3d"}, layout="constrained"
)
for axes, (title, values) in zip(panels.flat, surfaces.items()):
    axes.plot_surface(*mesh, values.reshape(mesh[0].shape), cmap="viridis", vmin=0, vmax=1.1)
    axes.set(title=title, xlabel="a", ylabel="b", zlim=(-0.1, 1.2))
    axes.view_init(25, -130)
figure.savefig("which_shape.png", dpi=80)
