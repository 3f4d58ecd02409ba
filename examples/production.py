"""A production function that is concave and increasing in its inputs, on simulated plants."""

import numpy as np

import shapeform as sf

rng = np.random.default_rng(0)
capital, labour = rng.uniform(1, 10, (2, 200))
output = capital**0.3 * labour**0.5 + 0.2 * rng.normal(size=200)
data = {"capital": capital, "labour": labour, "output": output}
res = sf.fit("output ~ joint(capital, labour, increasing)", data)
print(res.margins(kind="elasticity", at={"capital": 5, "labour": 5}))  # the truth is 0.3 and 0.5
print(res.test("shape"))
