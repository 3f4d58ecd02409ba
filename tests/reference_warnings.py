"""A filter category that matches the warnings raised inside reference packages.

The `module` field of a warning filter is not enough: it matches the frame that `stacklevel`
selects, which is often the calling test. This category inspects the call stack instead.
"""

import sys
import traceback

REFERENCE_PACKAGES = frozenset(
    {"cvxpy", "lightgbm", "patsy", "pwlf", "pyfixest", "pygam", "scipy", "sklearn", "statsmodels"}
)


def is_inside_reference_call():
    """Return whether the call stack has a frame of a reference package and none of shapeform."""
    packages = {
        str(frame.f_globals.get("__name__")).partition(".")[0]
        for frame, _ in traceback.walk_stack(sys._getframe())
    }
    return "shapeform" not in packages and not packages.isdisjoint(REFERENCE_PACKAGES)


class CallStackMatcher(type):
    # `warnings` matches a filter with `issubclass(category, filter_category)`.
    def __subclasscheck__(cls, category):
        return is_inside_reference_call()


class ReferencePackageWarning(Warning, metaclass=CallStackMatcher):
    """Matches a warning of any category while `is_inside_reference_call()` is true."""
