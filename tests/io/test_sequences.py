import pytest

from chunkseg.io.sequences import (
    Acquisition,
    ContrastAgent,
    classify_weighting,
    parse_agent_name,
    parse_described_contrast,
    shows_other_anatomy,
)


@pytest.mark.parametrize(
    ("description", "sequence", "repetition_ms", "echo_ms", "inversion_ms", "flip_degrees", "expected"),
    [
        # The parameters decide without a description, and against a wrong one.
        ("", "GR IR", 2300, 3, 900, 9, "t1"),
        ("", "GR", 8, 3.5, 0, 8, "t1"),
        ("", "SE", 550, 18, 0, 90, "t1"),
        ("", "SE", 4000, 100, 0, 90, "t2"),
        ("", "SE IR", 9000, 90, 2500, 150, "flair"),
        ("T2 sag", "", 2000, 3, 900, 0, "t1"),
        ("T1 ax", "SE", 4000, 100, 0, 90, "t2"),
        ("T2 ax", "SE IR", 9000, 120, 2500, 90, "flair"),
        ("FLAIR", "SE IR", 2000, 9, 860, 90, "t1"),
        ("FLAIR", "SE", 3000, 100, 0, 90, "t2"),
        # Other sequences that scanners name T2.
        ("T2 ax", "GR", 700, 20, 0, 20, ""),
        ("T2 ax", "GR", 6, 3, 0, 50, ""),
        ("T2 ax", "GR", 6, 3, 0, 0, ""),
        ("T2 ax", "SE IR", 5000, 70, 180, 90, ""),
        ("T2 ax", "EP SE", 5000, 90, 0, 90, ""),
        ("pd+t2_tse", "SE", 3000, 12, 0, 90, ""),
        ("", "GR", 23, 3.5, 0, 18, ""),
        ("t1_mprage_SUB", "GR IR", 2300, 3, 900, 9, ""),
        ("t1_mp2rage_INV1", "GR IR", 5000, 3, 700, 4, ""),
        ("t1_mp2rage_T1_Images", "GR IR", 5000, 3, 0, 0, ""),
        ("t1_vibe_dixon_F", "GR", 6, 2.5, 0, 10, ""),
        # The description decides where the parameters are missing or allow several weightings.
        ("t1_vibe_dixon_in", "GR", 6, 2.5, 0, 10, "t1"),
        ("3D FLAIR", "SE", 4800, 300, 0, 90, "flair"),
        ("t1_fl2d", "GR", 250, 2.5, 0, 70, "t1"),
        ("subject 3 MPRAGE", "", 0, 0, 0, 0, "t1"),
        ("AX T1 FLAIR", "", 0, 0, 0, 0, "t1"),
        ("AX T2 FLAIR", "", 0, 0, 0, 0, "flair"),
        ("T2W_TSE", "", 0, 0, 0, 0, "t2"),
        ("T2W_FFE", "", 0, 0, 0, 0, ""),
        ("Ax T2 GRE", "", 0, 0, 0, 0, ""),
        ("t2_ci3d_tra", "", 0, 0, 0, 0, ""),
    ],
)
def test_classify_weighting(
    description, sequence, repetition_ms, echo_ms, inversion_ms, flip_degrees, expected
):
    acquisition = Acquisition(
        description,
        scanning_sequence=frozenset(sequence.split()),
        echo_ms=echo_ms,
        repetition_ms=repetition_ms,
        inversion_ms=inversion_ms,
        flip_degrees=flip_degrees,
    )
    weighting = classify_weighting(acquisition)
    assert weighting.column == expected and bool(weighting.kind) == (not expected)


@pytest.mark.parametrize(
    ("contrast", "description", "expected"),
    [("FLUID_ATTENUATED", "", "flair"), ("T1", "T2", "t1"), ("T2", "FLAIR", "flair"), ("T2_STAR", "T2", "")],
)
def test_acquisition_contrast_takes_precedence_over_description(contrast, description, expected):
    assert classify_weighting(Acquisition(description, acquisition_contrast=contrast)).column == expected


@pytest.mark.parametrize(
    ("expected", "descriptions"),
    [
        (
            ContrastAgent.PRESENT,
            [
                "T1 post",
                "T1 +C",
                "t1_km",
                "T1 Gd",
                "T1 with contrast",
                "T1 PREOP +C",
                "mpragePost",
                "T1 prep C+",
            ],
        ),
        (
            ContrastAgent.ABSENT,
            [
                "T1 pre",
                "T1 no contrast",
                "T1 non-con",
                "t1_nativ",
                "T1 w/o",
                "T1 -C",
                "preGd",
                "post-op T1 pre",
            ],
        ),
        (
            ContrastAgent.UNKNOWN,
            [
                "T1",
                "T1 POSTOP",
                "T1 post-op",
                "T1 pre-operative",
                "T1 post RT",
                "T1 posterior",
                "T1 W/WO CONTRAST",
            ],
        ),
    ],
)
def test_parse_described_contrast(expected, descriptions):
    assert {text: parse_described_contrast(text) for text in descriptions} == dict.fromkeys(
        descriptions, expected
    )


def test_parse_agent_name_ignores_negations():
    names = ["", "NO", "None", "no contrast", "N/A", "-", "Gadovist", "20ml Omniscan", "Y"]
    assert [name for name in names if parse_agent_name(name) is ContrastAgent.PRESENT] == names[-3:]


@pytest.mark.parametrize(
    ("body_part", "description", "expected"),
    [
        ("CSPINE", "t1_tse", True),
        ("HEAD", "sag T1 c-spine", True),
        ("CSPINE", "brain T1", False),
        ("HEADNECK", "t1", False),
        ("NECK", "t1", False),
        ("", "t1_mprage recorded", False),
    ],
)
def test_shows_other_anatomy(body_part, description, expected):
    assert shows_other_anatomy(body_part, description) == expected
