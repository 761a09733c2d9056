"""A simulated MR and CT examination: the head's pose, its tumour, and each scan's bias field and noise."""

from dataclasses import dataclass

import numpy as np

from chunkseg.geometry import Grid, Image, Transform
from chunkseg.geometry.resample import resample_to_array
from chunkseg.phantoms import anatomy
from chunkseg.phantoms.shapes import CoordinateField, rasterise_layers

SEQUENCES = ("t1", "t1c", "t2", "flair")
NECROSIS, OEDEMA, ENHANCING = 1, 2, 3
TUMOUR_SIGNALS = {  # in the order of SEQUENCES
    OEDEMA: (0.72, 0.72, 0.98, 1.25),
    ENHANCING: (0.62, 1.55, 0.8, 1.05),
    NECROSIS: (0.4, 0.42, 1.2, 0.75),
}
MAX_TUMOUR_RADIUS_MM = 48
FIELD_OF_VIEW_MM = np.array([224, 256, 192])  # z, y, x
CT_FIELD_OF_VIEW_MM = np.array([216, 256, 200])
FIELD_OF_VIEW_CENTRE = np.array([0.0, 8, -4])  # LPS; the origin is the anterior commissure
MAX_TISSUE_SPACING_MM = 3.0
MAX_TRANSLATION_MM = 4
MAX_ROTATION_DEGREES = (8, 4, 5)  # pitch, roll, yaw
CT_NOISE_HU = 6


@dataclass(frozen=True, eq=False)
class Phantom:
    """Simulated scans of one head, with their ground truth.

    The MR scans and the ground truth share one grid. The CT has another grid and another pose.

    Attributes
    ----------
    scans : dict of str to Image
        ``t1``, ``t1c``, ``t2`` and ``flair`` in arbitrary units, and ``ct`` in HU.
    skull : Image of bool
        All bone, as a threshold on CT gives it, including the face and the vertebrae.
    tumour : Image of uint8
        1 is necrosis, 2 oedema and 3 enhancing tumour.
    brain : Image of bool
        The intracranial volume, including CSF and the tumour.
    t1_to_ct : Transform
        Maps points of the MR scans to points of the CT.
    """

    scans: dict[str, Image]
    skull: Image
    tumour: Image
    brain: Image
    t1_to_ct: Transform


def create_phantom(
    seed: int,
    spacing_mm: float = 2.0,
    *,
    tumour: bool = True,
    bias: float = 0.08,
    noise: float = 0.025,
    random_pose: bool = True,
) -> Phantom:
    """Simulate MR and CT scans of an adult head.

    Parameters
    ----------
    seed : int
        Determines the anatomy, independently of the other parameters.
    spacing_mm : float
        Isotropic voxel size.
    tumour : bool
        Whether to add a glioma.
    bias : float
        Standard deviation of the logarithm of the MR bias field.
    noise : float
        Standard deviation of the MR noise, relative to white matter in T1.
    random_pose : bool
        If False, the head is upright in the MR scans, near MNI space, with its midline at x = 0.

    Returns
    -------
    Phantom
    """
    shape_rng, pose_rng, tumour_rng, scan_rng = np.random.default_rng(seed).spawn(4)
    tissues = _create_healthy_tissues(min(spacing_mm, MAX_TISSUE_SPACING_MM), shape_rng)
    scale = shape_rng.uniform(0.90, 0.96) * shape_rng.uniform(0.97, 1.03, 3)
    head_to_anatomy = Transform(np.diag([*1 / scale, 1]))

    ct_origin = pose_rng.uniform(-1, 1, 3) * (15, 60, 200)
    ct_to_head = Transform(_create_translation_matrix(-ct_origin)).append_transform(_sample_pose(pose_rng))
    ct_to_anatomy = ct_to_head.append_transform(head_to_anatomy)
    t1_to_anatomy = head_to_anatomy
    if random_pose:
        t1_to_anatomy = _sample_pose(pose_rng).append_transform(head_to_anatomy)
    mr_grid = _create_centred_grid(FIELD_OF_VIEW_MM, spacing_mm, FIELD_OF_VIEW_CENTRE)
    ct_grid = _create_centred_grid(CT_FIELD_OF_VIEW_MM, spacing_mm, FIELD_OF_VIEW_CENTRE + ct_origin)

    mr_channels, ct_channel = tissues.with_array(tissues.array[:-1]), tissues.with_array(tissues.array[-1])
    *signals, skull, brain = resample_to_array(mr_channels, mr_grid, t1_to_anatomy, fill_value=None)
    hu = resample_to_array(ct_channel, ct_grid, ct_to_anatomy, fill_value=None)
    labels = np.zeros(mr_grid.shape, np.uint8)
    if tumour:
        _add_tumour(signals, labels, Image(brain, mr_grid), t1_to_anatomy.inverse(), tumour_rng)

    coordinates = CoordinateField.from_grid(mr_grid)
    scans = {
        sequence: Image(_simulate_mr_scan(signal, coordinates, bias, noise, scan_rng), mr_grid)
        for sequence, signal in zip(SEQUENCES, signals, strict=True)
    }
    hu += CT_NOISE_HU * _generate_white_noise(hu.shape, scan_rng)
    scans["ct"] = Image(np.rint(hu).astype(np.int16), ct_grid)
    return Phantom(
        scans,
        skull=Image(skull > 0.5, mr_grid),
        tumour=Image(labels, mr_grid),
        brain=Image(brain > 0.5, mr_grid),
        t1_to_ct=t1_to_anatomy.append_transform(ct_to_anatomy.inverse()),
    )


def _create_centred_grid(extent_mm: np.ndarray, spacing_mm: float, centre: np.ndarray) -> Grid:
    shape = 2 * np.round(extent_mm / spacing_mm / 2).astype(int)  # even, so that the halves are mirror images
    return Grid.from_spacing(list(shape), spacing_mm, centre - (shape[::-1] - 1) / 2 * spacing_mm)


def _create_healthy_tissues(spacing_mm: float, rng: np.random.Generator) -> Image:
    """Rasterise the left half of the head and mirror it. The result has one channel per field of `Tissue`."""
    grid = _create_centred_grid(np.array([232, 248, 184]), spacing_mm, np.array([0, 10, -8]))
    midline_index = grid.shape[2] // 2
    left_grid = grid.crop((*grid.full_box[:2], slice(midline_index, grid.shape[2])))
    layers = anatomy.generate_layers(CoordinateField.from_grid(left_grid), rng)
    left_half = rasterise_layers(layers, left_grid.shape, spacing_mm)
    tissues = np.empty((len(left_half), *grid.shape), np.float32)
    tissues[..., midline_index:] = left_half
    tissues[..., :midline_index] = tissues[..., : midline_index - 1 : -1]
    return Image(tissues, grid)


def _create_translation_matrix(translation_mm: np.ndarray) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, 3] = translation_mm
    return matrix


def _sample_pose(rng: np.random.Generator) -> Transform:
    """Sample a rigid transform within `MAX_TRANSLATION_MM` and `MAX_ROTATION_DEGREES`."""
    matrix = _create_translation_matrix(rng.uniform(-MAX_TRANSLATION_MM, MAX_TRANSLATION_MM, 3))
    angles = np.radians(rng.uniform(-1, 1, 3) * MAX_ROTATION_DEGREES)
    skew_matrix = np.cross(np.eye(3), angles / 2)
    matrix[:3, :3] = np.linalg.solve(np.eye(3) - skew_matrix, np.eye(3) + skew_matrix)  # Cayley transform
    return Transform(matrix)


def _add_tumour(
    signals: list[np.ndarray],
    labels: np.ndarray,
    brain: Image,
    anatomy_to_t1: Transform,
    rng: np.random.Generator,
) -> None:
    """Add a glioma to `signals` and `labels`, in place: an enhancing rim around necrosis, within oedema."""
    side = rng.choice([-1, 1])
    centre = anatomy_to_t1((side * rng.uniform(27, 36), rng.uniform(-20, 55), rng.uniform(12, 36)))
    box = brain.grid.compute_enclosing_box([centre - MAX_TUMOUR_RADIUS_MM, centre + MAX_TUMOUR_RADIUS_MM])
    coordinates = CoordinateField.from_grid(brain.grid.crop(box))

    radii_mm = rng.uniform(13, 18) * rng.uniform(0.85, 1.15, 3)
    ellipsoid = coordinates.create_ellipsoid((centre * (1, -1, 1)).tolist(), radii_mm.tolist())
    core = ellipsoid + 1.3 * coordinates.generate_band_limited_noise(rng, 30)
    oedema_width_mm = (rng.uniform(6, 9) + 2.2 * coordinates.generate_band_limited_noise(rng, 34)).clip(2, 13)
    rim_width_mm = (rng.uniform(4.5, 6) + coordinates.generate_band_limited_noise(rng, 16)).clip(3)
    texture = 1 + 0.05 * coordinates.generate_band_limited_noise(rng, 14)

    distances = {OEDEMA: core - oedema_width_mm, ENHANCING: core, NECROSIS: core + rim_width_mm}
    for label, distance in distances.items():  # from the outside in
        fraction = np.clip(0.5 - distance / brain.grid.spacing[0], 0, 1) * brain.read(box)
        labels[box][fraction > 0.5] = label
        for signal, intensity in zip(signals, TUMOUR_SIGNALS[label], strict=True):
            signal[box] += fraction * (intensity * texture - signal[box])


def _simulate_mr_scan(
    signal: np.ndarray, coordinates: CoordinateField, bias: float, noise: float, rng: np.random.Generator
) -> np.ndarray:
    """Apply a smooth bias field, Rician noise and a random gain to `signal`."""
    for position_mm in (coordinates.z, coordinates.y, coordinates.x):
        phase = position_mm / rng.uniform(45, 70) + rng.uniform(0, 2 * np.pi)
        signal = signal * np.exp(bias * 0.8 * np.cos(phase))
    real_noise = noise * _generate_white_noise(signal.shape, rng)
    imaginary_noise = noise * _generate_white_noise(signal.shape, rng)
    gain = rng.uniform(400, 900)
    return gain * np.sqrt((signal + real_noise) ** 2 + imaginary_noise**2)


def _generate_white_noise(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Take each row from a random offset in one buffer of normal samples, which is ten times faster."""
    samples = rng.standard_normal(2**16, np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(samples, shape[-1])
    return windows[rng.integers(len(windows), size=shape[:-1])]
