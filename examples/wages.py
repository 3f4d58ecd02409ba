"""Wages rise with experience, ever more slowly. Where do they peak, and does schooling matter?"""

import shapeform as sf

data = sf.datasets.load("earnings")
mincer = sf.fit("log(wage) ~ education + experience + I(experience**2) + region", data)
shaped = sf.fit("log(wage) ~ tc(experience; education) + region", data)
print(sf.summary_table({"Mincer": mincer, "concave": shaped}, keep=["region"]))
print(shaped.test("interaction"))
print(shaped.margins("experience", at={"experience": [5, 15, 30]}))
print(shaped.turning_points("experience"))
