"""The covering subset that the ``pairwise`` marker selects."""

from itertools import combinations, product

import pytest

from tests.pairwise import list_requirements, select_cover


@pytest.mark.parametrize("sizes", [(3, 2), (2, 2, 2), (15, 6, 5), (4, 3, 3, 2)])
def test_the_cover_contains_every_pair(sizes):
    cross = [dict(enumerate(values)) for values in product(*map(range, sizes))]
    selected = select_cover([list_requirements(values, values) for values in cross])
    for first, second in combinations(range(len(sizes)), 2):
        pairs = {(cross[index][first], cross[index][second]) for index in selected}
        assert len(pairs) == sizes[first] * sizes[second]
    assert len(selected) <= 1.5 * sizes[0] * sizes[1]  # a greedy cover is not minimal


def test_a_key_reduces_the_pairs_but_keeps_every_value():
    cross = [{"case": case, "loss": loss} for case, loss in product(range(12), "abc")]
    selected = select_cover(
        [list_requirements(values, values | {"case": values["case"] % 2}) for values in cross]
    )
    cover = [cross[index] for index in selected]
    assert sorted(values["case"] for values in cover) == list(range(12))
    assert len({(values["case"] % 2, values["loss"]) for values in cover}) == 6
    assert sorted(values["loss"] for values in cover) == sorted("abc" * 4)


def test_without_keys_the_cover_is_as_large_as_the_longest_parameter():
    cross = [dict(enumerate(values)) for values in product(range(7), range(3), range(2))]
    cover = [cross[i] for i in select_cover([list_requirements(values, {}) for values in cross])]
    assert len(cover) == 7
    assert [len({values[name] for values in cover}) for name in range(3)] == [7, 3, 2]
