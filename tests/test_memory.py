"""Running out of memory is an error with advice."""

import subprocess
import sys

import pytest

import shapeform as sf
from shapeform.design.predictor import Predictor
from shapeform.inference.fit_statistics import FitStatistics
from shapeform.linalg.residualizer import Residualizer

MEMORY_LIMIT_SCRIPT = """
import resource
import numpy as np
import shapeform as sf

resource.setrlimit(resource.RLIMIT_AS, (5 * 10**9, 5 * 10**9))
rng, rows = np.random.default_rng(0), 100_000
data = {"x": rng.uniform(size=rows), "y": rng.normal(size=rows), "g": np.arange(rows) % 2_400}
try:
    sf.fit("y ~ tc(x) + C(g)", data)
except sf.ShapeformError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_columns_that_exceed_memory_are_rejected_before_allocation():
    message = subprocess.check_output([sys.executable, "-c", MEMORY_LIMIT_SCRIPT], text=True)
    assert "not enough memory for 2,399 linear columns on 100,000 rows" in message
    assert "fixed effect" in message


@pytest.mark.parametrize(
    ("target_class", "method", "operation"),
    [
        (Residualizer, "__init__", "this fit"),
        (FitStatistics, "from_fit", "the summary"),
        (Predictor, "__call__", "these predictions"),
    ],
)
def test_a_memory_error_names_the_operation(monkeypatch, target_class, method, operation):
    def raise_memory_error(*_):
        raise MemoryError

    data = {"x": [0, 1, 2, 3, 4], "y": [1, 4, 4, 6, 5]}
    monkeypatch.setattr(target_class, method, raise_memory_error)
    with pytest.raises(sf.ShapeformError, match=f"not enough memory for {operation}") as caught:
        res = sf.fit("y ~ x", data)
        res.predict(data)
        res.summary()
    assert isinstance(caught.value, MemoryError)
