"""A broken line whose breakpoints, and their number, come from the data."""

import shapeform as sf

res = sf.fit("log(wage) ~ maxmin(experience) + education", sf.datasets.load("earnings"))
print(res.terms[0].table.dropna()[["from", "to", "experience", "share"]])
res.plot().savefig("free_knots.png")
