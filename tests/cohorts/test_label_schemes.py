import pytest

from chunkseg.cohorts.label_schemes import UNKNOWN_SCHEME, build_tumour_lookup
from chunkseg.errors import UsageError


@pytest.mark.parametrize(
    ("declared", "values", "expected"),
    [
        (None, [1, 2, 4], [1, 2, 3]),
        ("BraTS2018", [2, 4], [2, 3]),
        ("chunkseg", [1, 2, 3], [1, 2, 3]),
        ("brats2024", [1, 2, 3, 4], [1, 2, 3, 0]),
        ("brats2024-paediatric", [1, 2, 3, 4], [3, 1, 1, 2]),
        ("decathlon", [1, 2, 3], [2, 1, 3]),
        ("5=oedema, 9=enhancing", [5, 9], [2, 3]),
    ],
)
def test_build_tumour_lookup_maps_values_by_scheme(declared, values, expected):
    lookup = build_tumour_lookup(declared, set(values))
    assert [lookup[value] for value in values] == expected and lookup[0] == 0


@pytest.mark.parametrize(
    ("declared", "values"),
    [
        (None, {1, 2, 3}),
        (None, {1, 2}),
        (UNKNOWN_SCHEME, {1, 2, 4}),
        ("brats2021", {1, 2, 3}),
        ("1=bone", {1}),
    ],
)
def test_build_tumour_lookup_refuses_ambiguous_values(declared, values):
    with pytest.raises(UsageError, match=r"(?s)--labels.*brats2023.*decathlon"):
        build_tumour_lookup(declared, values)
