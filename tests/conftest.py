import gc

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from tests.pairwise import find_redundant_items

plt.switch_backend("agg")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run full crosses and slow tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --exhaustive")
    config.addinivalue_line("markers", "pairwise(**key_functions): see tests/pairwise.py")
    config.addinivalue_line("markers", "each_choice: see tests/pairwise.py")
    # Not in pyproject.toml, whose filters may be parsed before `tests` is importable.
    category = "tests.reference_warnings.ReferencePackageWarning"
    config.addinivalue_line("filterwarnings", f"ignore::{category}")


@pytest.hookimpl(trylast=True)  # after -k, so that any combination can be selected
def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        omitted = find_redundant_items(items)
        omitted.update(item for item in items if item.get_closest_marker("slow"))
        config.hook.pytest_deselected(items=[item for item in items if item in omitted])
        items[:] = [item for item in items if item not in omitted]


def pytest_collection_finish():
    gc.set_threshold(50_000, 20, 100)  # collections otherwise take a twelfth of the time
    gc.freeze()  # otherwise each full garbage collection traverses all the imported modules


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def frame():
    """Two hundred rows with numbers, text, counts and weights."""
    rng = np.random.default_rng(0)
    n = 200
    data = pd.DataFrame(
        {
            "a": rng.uniform(1, 5, n),
            "b": rng.normal(size=n),
            "c": rng.uniform(size=n),
            "k": rng.integers(1, 5, n),
            "g": rng.choice(["east", "north", "west"], n),
            "h": rng.choice(["no", "yes"], n),
            "w": rng.uniform(0.5, 3, n),
        },
        index=pd.RangeIndex(1000, 1000 + n),
    )
    noise = 0.2 * rng.normal(size=n)
    return data.assign(y=5 + 2 * np.log(data.a) + 0.5 * data.b + (data.g == "west") + noise)


@pytest.fixture
def disable_confounding_prior(monkeypatch):
    """Give dummies, which are regressors, the same smooth priors as absorbed effects."""
    monkeypatch.setattr("shapeform.selection.basis_size.fit_regressor_curves", lambda *_: None)
