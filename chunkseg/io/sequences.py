"""Recognition of an MR sequence, by its acquisition parameters first and its description second."""

import re
from dataclasses import dataclass
from enum import Enum, auto


def _compile_words(*patterns: str) -> re.Pattern[str]:
    """Compile alternatives that no other letter may precede or follow."""
    return re.compile(rf"(?<![a-z])(?:{'|'.join(patterns)})(?![a-z])")


# All patterns apply to the output of `normalise_description`.
SCOUT_PATTERN = re.compile(r"scout|locali[sz]er|survey|topogram|3.?pl(ane)?.?loc")
OTHER_ANATOMY_PATTERN = re.compile(
    r"spine|spinal|cervic|thora|lumb|sacr|chest|cardiac|heart|abdom|liver|pelvi|prostat|breast|knee|shoulder"
    r"|(?<![a-z])([hblg]ws|cord|neck|hip)(?![a-z])"
)
HEAD_PATTERN = re.compile(r"head|brain|skull|cranial|cerebr|whole ?body|kopf|sch(a|ae|ä)del|hirn")
# Images that can have the timing of an anatomical scan, so that only the description identifies them.
NON_ANATOMICAL_PATTERN = re.compile(
    r"dwi|dti|diff|adc|swi|swan|tof|mr[av]\b|perf|bold|fmri|map|\bsub(tr\w*)?\b"
    r"|\bm(in)?ip|\bb[01]\b|\b(dce|dsc|asl|dir)\b"
)
MP2RAGE_INVERSION_PATTERN = _compile_words(r"inv[ -]?[12]")
GRADIENT_ECHO_T2_PATTERN = re.compile(
    r"t2.?(\*|star)|h(a?e|ä)mo|ciss|ci3d|fiesta|true? ?fi|\bb-?ffe"
    r"|t2.*(\bgre\b|ffe|fl[23]d|medic|merge|me[23]d)"
)
T1_PATTERN = re.compile(r"t1|mp2?.?rage|spgr|bravo")
FLAIR_PATTERN = re.compile(r"flair|dark.?fluid|da-?fl")
# The stage of treatment, and the names of protocols that have scans both before and after the injection.
UNINFORMATIVE_TIMING_PATTERN = re.compile(
    r"(pre|post)[ -]?(op(erat\w*)?|surg\w*|rt|radi\w*|treat\w*|tx|therap\w*|biops\w*|resect\w*|chemo\w*)\b"
    r"|\b(w|with|pre)(\W+| and )(w/?o|without|post)\b( contrast)?"
    r"|\b(w/?o|without)(\W+| and )(w|with)\b( contrast)?"
)
AGENT = r"(?:iv )?(?:contrast\w*|con|gad\w*|gd|km|c)"
BEFORE_CONTRAST_PATTERN = _compile_words(
    rf"pre(?:[ -]?{AGENT})?",
    r"nativ\w*",
    "w/?o",
    "without",
    "ohne",
    "sans",
    rf"non?[ -]?{AGENT}",
    "unenhanced",
)
MINUS_CONTRAST_PATTERN = re.compile(r"(?<!\S)(-c|c-)(?!\S)")
AFTER_CONTRAST_PATTERN = re.compile(
    r"post(?!erior|.?fossa|.?proc)|\+ ?c|\bc ?\+|\bgd|gad|contrast|\b(ce|km)\b|t1w?[ -]?(c|ce|gd)\b"
)
NO_AGENT_PATTERN = re.compile(r"\W*|(no|none|n/?a|false|0|native?|nil|without|ohne|keine?s?|sans)\b.*")

NON_ANATOMICAL_IMAGE_TYPES = frozenset(
    {
        *("DIFFUSION", "ADC", "TRACEW", "FA", "PERFUSION", "ASL", "FMRI", "MOSAIC", "SWI", "ANGIO"),
        *("SUB", "SUBTRACT", "SUBTRACTION", "MIP", "MINIP", "MAX_IP", "MIN_IP", "PROJECTION IMAGE"),
        *("T1 MAP", "T1_MAP", "T2 MAP", "T2_MAP", "T2_STAR MAP", "T2_STAR_MAP"),
    }
)
DIXON_IMAGE_BY_TYPE = {
    **dict.fromkeys(["IP", "IN_PHASE"], "in-phase"),
    **dict.fromkeys(["W", "WATER"], "water"),
    **dict.fromkeys(["OP", "OUT_PHASE", "OPP_PHASE", "OUT_OF_PHASE"], "opposed-phase"),
    **dict.fromkeys(["F", "FAT"], "fat"),
}
# Siemens and GE write each Dixon image to a series of its own, and may name it only in the description.
DIXON_IMAGE_BY_WORD = {
    **dict.fromkeys(["in", "inphase"], "in-phase"),
    **dict.fromkeys(["w", "water"], "water"),
    **dict.fromkeys(["opp", "outphase"], "opposed-phase"),
    **dict.fromkeys(["f", "fat"], "fat"),
}
COLUMN_BY_ACQUISITION_CONTRAST = {"T1": "t1", "T2": "t2", "FLUID_ATTENUATED": "flair"}
UNSPECIFIC_ACQUISITION_CONTRASTS = ("", "UNKNOWN", "MIXED")

MIN_INVERSION_MS = 100  # shorter times are fat saturation pulses
MIN_T1_INVERSION_MS = 300  # shorter times are STIR
MIN_FLAIR_INVERSION_MS = 1400
MAX_T1_ECHO_MS = 35
MAX_GRADIENT_ECHO_T1_MS = 12
MIN_T2_ECHO_MS = 60
MIN_T2_REPETITION_MS = 1500
SPIN_ECHO_T1_REPETITION_MS = (250, 1000)
MIN_FLAIR_REPETITION_MS = 4500
MAX_FAST_REPETITION_MS = 15  # angiograms have longer ones
MAX_SPOILED_FLIP_DEGREES = 20
MIN_BALANCED_FLIP_DEGREES = 40


class ContrastAgent(Enum):
    """What a header or a description says about contrast agent."""

    UNKNOWN = auto()
    ABSENT = auto()
    PRESENT = auto()


@dataclass(frozen=True, repr=False)
class Acquisition:
    """The parameters of an MR image. A time or an angle of 0 is unknown.

    `description` is free text that can identify the patient, and must never be shown.
    """

    description: str = ""
    image_type: tuple[str, ...] = ()
    scanning_sequence: frozenset[str] = frozenset()  # DICOM's terms: SE, GR, IR, EP
    acquisition_contrast: str = ""
    echo_ms: float = 0
    repetition_ms: float = 0
    inversion_ms: float = 0
    flip_degrees: float = 0


@dataclass(frozen=True)
class Weighting:
    """`column` is t1, t2, flair or empty. `kind` says why it is empty, in words of our own."""

    column: str = ""
    kind: str = ""


@dataclass(frozen=True)
class _TimingResult:
    """The weightings that the timing allows, and the one to assume if nothing else is stated."""

    allowed_columns: tuple[str, ...]
    default: Weighting


def normalise_description(description: str) -> str:
    """Lower the case of `description`, and separate the words that underscores or camel case join."""
    separated = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", description)
    return separated.lower().replace("_", " ")


def shows_other_anatomy(body_part: str, description: str) -> bool:
    """Return whether a scan shows another region than the head.

    A study of head and spine often gives one `body_part` to all its series, so a region that `description`
    names takes precedence.
    """
    # Planning scans of the head and neck often have the body part "neck".
    for words in (normalise_description(description), body_part.lower().replace("neck", "")):
        if HEAD_PATTERN.search(words):
            return False
        if OTHER_ANATOMY_PATTERN.search(words):
            return True
    return False


def parse_agent_name(name: str) -> ContrastAgent:
    """Interpret the `name` that a header gives as the contrast agent. Operators also type "none" there."""
    return ContrastAgent.UNKNOWN if NO_AGENT_PATTERN.fullmatch(name.lower()) else ContrastAgent.PRESENT


def parse_described_contrast(description: str) -> ContrastAgent:
    """Return what `description` says about contrast agent. "Pre-op" and "post-op" say nothing."""
    words = UNINFORMATIVE_TIMING_PATTERN.sub(" ", normalise_description(description))
    if BEFORE_CONTRAST_PATTERN.search(words) or MINUS_CONTRAST_PATTERN.search(words):
        return ContrastAgent.ABSENT
    return ContrastAgent.PRESENT if AFTER_CONTRAST_PATTERN.search(words) else ContrastAgent.UNKNOWN


def classify_t1(recorded_agent: ContrastAgent, described_agent: ContrastAgent) -> str:
    """Return the column of a T1, given the agent that its header records and that its description states.

    Returns
    -------
    str
        t1 or t1c; or an empty string if the header records an agent that the description denies.
    """
    if recorded_agent is ContrastAgent.PRESENT and described_agent is ContrastAgent.ABSENT:
        return ""
    agent = described_agent if recorded_agent is ContrastAgent.UNKNOWN else recorded_agent
    return "t1c" if agent is ContrastAgent.PRESENT else "t1"


def find_dixon_image(acquisition: Acquisition) -> str:
    """Return in-phase, water, opposed-phase or fat for a Dixon image, and otherwise an empty string."""
    for term in acquisition.image_type[2:]:
        if term in DIXON_IMAGE_BY_TYPE:
            return DIXON_IMAGE_BY_TYPE[term]
    description = acquisition.description.lower()
    if re.search(r"dixon|flex|ideal", description):
        words = re.findall(r"[a-z0-9]+", description)
        return DIXON_IMAGE_BY_WORD.get(words[-1]) or DIXON_IMAGE_BY_WORD.get(words[0], "")
    return ""


def classify_weighting(acquisition: Acquisition) -> Weighting:
    """Determine the weighting of an MR image.

    The timing limits the possible weightings. The stated acquisition contrast, and then the description,
    choose only among those.

    Parameters
    ----------
    acquisition : Acquisition
        The image's parameters.

    Returns
    -------
    Weighting
    """
    words = normalise_description(acquisition.description)
    if kind := _find_excluded_kind(acquisition, words):
        return Weighting(kind=kind)
    timing = _classify_timing(acquisition)
    stated_columns = [
        COLUMN_BY_ACQUISITION_CONTRAST.get(acquisition.acquisition_contrast, ""),
        *_find_described_columns(words),
    ]
    if stated_columns[0] == "t2" and "flair" in stated_columns:  # some scanners call FLAIR T2-weighted
        del stated_columns[0]
    is_gradient_echo_t2 = GRADIENT_ECHO_T2_PATTERN.search(words) and not T1_PATTERN.search(words)
    if is_gradient_echo_t2 and not acquisition.inversion_ms and acquisition.echo_ms < MIN_T2_ECHO_MS:
        return Weighting(kind="gradient-echo T2")
    column = next((column for column in stated_columns if column in timing.allowed_columns), "")
    return Weighting(column) if column else timing.default


def _find_excluded_kind(acquisition: Acquisition, words: str) -> str:
    """Name the kind of an image that fits no column whatever its timing, or return an empty string."""
    dixon_image = find_dixon_image(acquisition)
    if dixon_image in ("fat", "opposed-phase"):
        return f"Dixon {dixon_image} image"
    is_uniform_image = "UNI" in acquisition.image_type
    if MP2RAGE_INVERSION_PATTERN.search(words) and not is_uniform_image:
        return "MP2RAGE inversion image"
    if "EP" in acquisition.scanning_sequence:
        return "echo-planar"
    if acquisition.acquisition_contrast not in (
        *COLUMN_BY_ACQUISITION_CONTRAST,
        *UNSPECIFIC_ACQUISITION_CONTRASTS,
    ):
        return "another weighting"
    is_t1_map = "mp2rage" in words and "t1 images" in words
    if (
        NON_ANATOMICAL_IMAGE_TYPES & set(acquisition.image_type)
        or NON_ANATOMICAL_PATTERN.search(words)
        or is_t1_map
    ):
        return "not anatomical"
    return ""


def _find_described_columns(words: str) -> list[str]:
    """List the weightings that `words` name, the likeliest first: "T1 FLAIR" is a T1, "T2 FLAIR" a FLAIR."""
    is_named = {
        "t1": T1_PATTERN.search(words),
        "flair": FLAIR_PATTERN.search(words),
        "t2": "t2" in words and not FLAIR_PATTERN.search(words),
    }
    return [column for column, match in is_named.items() if match]


def _classify_timing(acquisition: Acquisition) -> _TimingResult:
    echo_ms, repetition_ms = acquisition.echo_ms, acquisition.repetition_ms
    sequence = acquisition.scanning_sequence
    if "UNI" in acquisition.image_type:
        return _require_column("t1")
    if not echo_ms:
        return _TimingResult(("t1", "t2", "flair"), Weighting(kind="unknown weighting"))
    if acquisition.inversion_ms >= MIN_INVERSION_MS:
        return _classify_inversion_recovery(acquisition.inversion_ms, echo_ms)
    if "GR" in sequence and "SE" not in sequence:
        return _classify_gradient_echo(acquisition)
    if echo_ms >= MIN_T2_ECHO_MS:
        if "IR" in sequence or repetition_ms < MIN_T2_REPETITION_MS:
            return _TimingResult(("t2", "flair"), Weighting(kind="unknown weighting"))
        # Some headers lack the inversion time, so only a short repetition time rules out FLAIR.
        allowed_columns = ("t2",) if repetition_ms < MIN_FLAIR_REPETITION_MS else ("t2", "flair")
        return _TimingResult(allowed_columns, Weighting("t2"))
    if echo_ms <= MAX_T1_ECHO_MS:
        min_ms, max_ms = SPIN_ECHO_T1_REPETITION_MS
        is_spin_echo = "SE" in sequence or echo_ms < 15
        if is_spin_echo and min_ms < repetition_ms < max_ms:
            return _require_column("t1")
        return _TimingResult(("t1",), Weighting(kind="proton density or unknown weighting"))
    return _TimingResult(("t1", "t2", "flair"), Weighting(kind="unknown weighting"))


def _classify_gradient_echo(acquisition: Acquisition) -> _TimingResult:
    is_fast = 0 < acquisition.repetition_ms < MAX_FAST_REPETITION_MS
    is_balanced = is_fast and acquisition.flip_degrees >= MIN_BALANCED_FLIP_DEGREES
    if is_balanced or acquisition.echo_ms > MAX_GRADIENT_ECHO_T1_MS:
        return _TimingResult((), Weighting(kind="gradient-echo T2"))
    if is_fast and 0 < acquisition.flip_degrees <= MAX_SPOILED_FLIP_DEGREES:
        return _require_column("t1")
    return _TimingResult(("t1",), Weighting(kind="gradient echo"))  # such as a field map or an angiogram


def _classify_inversion_recovery(inversion_ms: float, echo_ms: float) -> _TimingResult:
    if inversion_ms < MIN_T1_INVERSION_MS:
        # A short preparation time also occurs in spoiled gradient echo.
        allowed_columns = ("t1",) if echo_ms <= MAX_GRADIENT_ECHO_T1_MS else ()
        return _TimingResult(allowed_columns, Weighting(kind="STIR"))
    if echo_ms >= MIN_T2_ECHO_MS and inversion_ms >= MIN_FLAIR_INVERSION_MS:
        return _require_column("flair")
    if echo_ms <= MAX_T1_ECHO_MS and inversion_ms < MIN_FLAIR_INVERSION_MS:
        return _require_column("t1")
    return _TimingResult(("t1", "flair"), Weighting(kind="another inversion recovery"))


def _require_column(column: str) -> _TimingResult:
    return _TimingResult((column,), Weighting(column))
