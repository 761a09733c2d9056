import json

from hypothesis import given
from hypothesis import strategies as st

from chunkseg.models.subject_set import SubjectSet

NAMES = st.lists(st.text(min_size=1).map("name-{}".format), unique=True)


def save_and_load(subjects, salt):
    text = json.dumps(subjects.with_default_salt(salt).to_manifest())
    assert "name-" not in text
    return SubjectSet.from_manifest(json.loads(text))


@given(NAMES, NAMES)
def test_membership_survives_saving_and_extending(first_names, second_names):
    first = save_and_load(SubjectSet.from_manifest(first_names), "salt")
    assert [name for name in second_names if name in first] == [
        name for name in second_names if name in first_names
    ]
    extended = save_and_load(first.with_names(second_names), "other salt")
    assert all(name in extended for name in first_names + second_names)
    assert len(extended) == len({*first_names, *second_names})


def test_hashes_differ_between_salts():
    subjects = SubjectSet(("name-1",))
    assert list(save_and_load(subjects, "a")) != list(save_and_load(subjects, "b"))
