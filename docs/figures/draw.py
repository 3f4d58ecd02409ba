"""Write the manual's figures to this directory."""

import os
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

import shapeform as sf

os.chdir(Path(__file__).parent)
earnings, housing, savings = map(sf.datasets.load, sf.datasets.NAMES)

figure, panels = plt.subplots(2, 3, figsize=(13, 7.6), layout="constrained")
wages = sf.fit("log(wage) ~ tc(education, experience)", earnings)
wages.plot(ax=panels[0, :2], scale="response")
wages.plot("contour", ax=panels[0, 2], scale="original")
assets = sf.fit("nettfa ~ tc(inc, age; e401k, s=2, convex) + lin(fsize)", savings)
assets.plot(ax=panels[1, :2], scale="response")
eligible = sf.fit("e401k ~ spline(inc, increasing) + marr", savings, loss="binomial")
eligible.plot(ax=panels[1, 2], scale="response")
titles = ["Log wages are concave in schooling", "and in experience", "Both at once, in dollars"]
titles += ["Assets are convex in income", "and in age", "A probability that only rises"]
for axes, title in zip(panels.flat, titles):
    axes.set_title(title)
figure.savefig("readme.png", dpi=100)

prices = "spline(rooms, lowstat, crime, s=1, increasing=[rooms], decreasing=[lowstat, crime])"
for name, formula, data, kind in [
    ("spline", f"log(price) ~ {prices} + nox + log(dist)", housing, "curves"),
    ("tc", "log(wage) ~ tc(education, experience)", earnings, "curves"),
    ("mars", "log(price) ~ mars(rooms, lowstat, V=10)", housing, "contour"),
    ("em", "log(price) ~ em(rooms, lowstat, decreasing=[lowstat])", housing, "contour"),
    ("hk", "log(price) ~ hk(nox, dist, V=2)", housing, "contour"),
    (
        "axial",
        "log(wage) ~ axial(education, experience, increasing=[education])",
        earnings,
        "surface",
    ),
    (
        "joint",
        "log(price) ~ joint(rooms, lowstat, convex, decreasing=[lowstat])",
        housing,
        "contour",
    ),
    (
        "maxmin",
        "log(price) ~ tc(crime, rooms, convex) + maxmin(lowstat, pieces=3)",
        housing,
        "curves",
    ),
]:
    sf.fit(formula, data).plot(kind, int(name == "maxmin")).savefig(f"{name}.png", dpi=90)
runpy.run_path("../../examples/which_shape.py")
plt.close("all")

for path in Path().glob("*.png"):  # a palette makes each file a third of the size
    Image.open(path).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(path)
