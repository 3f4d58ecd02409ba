"""How much more do households save when they can join a 401(k) plan?"""

import shapeform as sf

data = sf.datasets.load("401k")
res = sf.fit("nettfa ~ tc(inc, age; e401k, convex, V=cv) + C(min(fsize, 5))", data)
print(res.margins("e401k"))
print(res.margins("e401k", at={"inc": [20, 40, 80]}))
