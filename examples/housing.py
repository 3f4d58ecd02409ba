"""House prices, convex in crime and rooms, with a bound that limits variation where there are no data."""

import shapeform as sf

data = sf.datasets.load("housing")
res = sf.fit(
    "log(price) ~ tc(crime, rooms; log(nox), convex, V=cv) + lin(log(dist), stratio)", data
)
print(res.summary())
print(res.margins(["nox", "dist"], kind="elasticity"))
print(res.get_prediction(data[:3], scale="original").summary_frame())
res.plot("contour").savefig("housing.png")
