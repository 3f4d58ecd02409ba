"""Fresh fits reproduce their recorded results. `make golden` records an intended change."""

import numpy as np
import pytest

from tests.golden.cases import CASES, compute_figures
from tests.golden.update import TOLERANCE, load_expected

EXPECTED = load_expected()


@pytest.mark.parametrize("label", CASES)
def test_fit_matches_its_golden_master(label):
    figures = compute_figures(label)
    assert list(figures) == list(EXPECTED[label])
    for name, expected in EXPECTED[label].items():
        np.testing.assert_allclose(figures[name], expected, TOLERANCE, TOLERANCE, err_msg=name)
