"""All-pairs testing: run a covering subset of a test's stacked parametrizations.

``@pytest.mark.pairwise`` keeps the combinations needed to cover each pair of values of any two
parameters. A keyword maps a parameter to a key function, as in ``pairwise(case=get_kind)``. Each
value of that parameter still runs, but only its key is paired with the other parameters. This
also reduces a cross of two parameters. ``@pytest.mark.each_choice`` covers each value but no pairs.
``pytest --exhaustive`` runs every combination.
"""

from collections import Counter, defaultdict
from itertools import combinations


def list_requirements(values, keys):
    """Return the single values and the pairs of keys that one combination covers."""
    return [*values.items(), *combinations(keys.items(), 2)]


def select_cover(requirements):
    """Return the indices of a greedy set cover of the union of the lists in ``requirements``.

    Ties go to the candidate whose requirements were covered least often, which balances the values.
    """
    counts, selected = Counter(), set()
    uncovered = set().union(*requirements)
    while uncovered:
        scores = [
            (len(uncovered.intersection(candidate)), -sum(counts[key] for key in candidate))
            for candidate in requirements
        ]
        best = scores.index(max(scores))
        selected.add(best)
        counts.update(requirements[best])
        uncovered.difference_update(requirements[best])
    return selected


def get_item_requirements(item):
    # Values may be unhashable, and pytest's own indices count combinations, not values.
    values = {name: repr(value) for name, value in item.callspec.params.items()}
    if item.get_closest_marker("each_choice"):
        return list_requirements(values, {})
    key_functions = item.get_closest_marker("pairwise").kwargs
    keys = {name: function(item.callspec.params[name]) for name, function in key_functions.items()}
    return list_requirements(values, values | keys)


def find_redundant_items(items):
    """Return the set of pytest ``items`` that the covers of the marked tests omit."""
    items_by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("pairwise") or item.get_closest_marker("each_choice"):
            items_by_test[item.parent.nodeid, item.originalname].append(item)
    redundant = set()
    for candidates in items_by_test.values():
        selected = select_cover([get_item_requirements(item) for item in candidates])
        redundant.update(item for index, item in enumerate(candidates) if index not in selected)
    return redundant
