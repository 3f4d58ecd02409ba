import warnings

import pytest


def warn_through_modules(module_names, stacklevel):
    """Warn with one stack frame for each of `module_names`, listed from outermost to innermost."""
    source = "warn('deprecated', FutureWarning, stacklevel)"
    if module_names[1:]:
        source = "recurse(module_names[1:], stacklevel)"
    namespace = {"warn": warnings.warn, "recurse": warn_through_modules, **locals()}
    eval(source, {"__name__": module_names[0], **namespace})


@pytest.mark.parametrize("stacklevel", [1, 2])
@pytest.mark.parametrize(
    ("module_names", "is_error_expected"),
    [
        (["pyfixest.estimation"], False),
        (["statsmodels.api", "pandas.core"], False),
        (["shapeform.model"], True),
        (["shapeform.model", "scipy.linalg"], True),
        (["sklearn.pipeline", "shapeform.estimator"], True),
        (["tests.reference"], True),
    ],
)
def test_only_reference_warnings_are_ignored(module_names, is_error_expected, stacklevel):
    try:
        warn_through_modules(module_names, stacklevel)
    except FutureWarning:
        assert is_error_expected
    else:
        assert not is_error_expected
