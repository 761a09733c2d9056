import io
import itertools

import numpy as np
import PIL.Image
import pytest
from PIL import ImageColor
from scipy.spatial.transform import Rotation

from chunkseg.geometry import Grid, Image, Transform
from chunkseg.phantoms import create_phantom
from chunkseg.reporting import palette
from chunkseg.reporting.canvas import MAX_BYTES, PANEL_PIXELS, draw_orientation_labels
from chunkseg.reporting.overlays import render_overlay, render_probability_overlay
from chunkseg.reporting.surface_rendering import render_error_surfaces

GRID = Grid.from_spacing((36, 36, 36), 4, -70)
LESION_CENTRE = np.array([30.0, -22, 26])  # left, anterior and superior
PANEL_CENTRE = PANEL_PIXELS / 2


def create_sphere(grid, centre, radius_mm):
    points = grid.index_to_world(np.moveaxis(np.indices(grid.shape), 0, -1))
    return Image((np.linalg.norm(points - centre, axis=-1) < radius_mm).astype(np.uint8), grid)


def create_scan(grid):
    return create_sphere(grid, 0, 64)


def decode_panels(content):
    pixels = np.asarray(PIL.Image.open(io.BytesIO(content)).convert("RGB"), float)
    return np.split(pixels, pixels.shape[1] // PANEL_PIXELS, axis=1)


def find_pixels_with_hue(panel, colour):
    """Find the (row, column) of each pixel that has the hue of `colour`."""
    hue = np.array(ImageColor.getrgb(colour), float)
    hue -= hue.mean()
    chroma = panel - panel.mean(-1, keepdims=True)
    projection = chroma @ hue / np.linalg.norm(hue)
    return np.argwhere((projection > 18) & (projection > 0.95 * np.linalg.norm(chroma, axis=-1)))


def find_quadrant(panel, colour):
    row_offset, column_offset = find_pixels_with_hue(panel, colour).mean(0) - PANEL_CENTRE
    assert min(abs(row_offset), abs(column_offset)) > 15
    return ("top" if row_offset < 0 else "bottom", "left" if column_offset < 0 else "right")


def reorient_grid(grid, order, signs):
    affine = grid.affine.copy()
    affine[:3, :3] = affine[:3, order] * signs
    shape = np.array(grid.shape)[list(order)]
    affine[:3, 3] = grid.centre - affine[:3, :3] @ (shape - 1) / 2
    return Grid(shape, affine)


def rotate_grid(grid, degrees):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return Grid(grid.shape, matrix @ grid.affine)


def render_lesion_panels(grid):
    return decode_panels(
        render_overlay(
            create_scan(grid), prediction=create_sphere(grid, LESION_CENTRE, 12), display_centre=LESION_CENTRE
        )
    )


def assert_radiological_orientation(grid):
    quadrants = [find_quadrant(panel, palette.get_label_colour(1)) for panel in render_lesion_panels(grid)]
    assert quadrants == [("top", "right"), ("top", "right"), ("top", "left")]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlay_is_radiological_for_any_axis_order(order):
    for signs in itertools.product((1, -1), repeat=3):
        assert_radiological_orientation(reorient_grid(GRID, order, signs))


@pytest.mark.parametrize("degrees", [(12, 0, -9), (0, 0, 44), (35, -40, 100), (170, 20, 60)])
def test_overlay_displays_oblique_scan_upright(degrees):
    assert_radiological_orientation(rotate_grid(GRID, degrees))


def test_orientation_labels_match_panel_edges():
    def render_letters(down, right):
        return np.asarray(
            draw_orientation_labels(PIL.Image.new("L", (PANEL_PIXELS,) * 2), down, right), float
        )

    def sum_edge_intensities(pixels):
        return pixels[118:138, :17].sum(), pixels[118:138, -17:].sum()

    left, posterior, superior = np.eye(3)
    axial, coronal, sagittal = (
        panel.mean(-1) for panel in decode_panels(render_overlay(create_sphere(GRID, 0, 0)))
    )
    for panel, down, right in (
        (axial, posterior, left),
        (coronal, -superior, left),
        (sagittal, -superior, posterior),
    ):
        errors = [np.abs(panel - render_letters(down, sign * right))[:, 3:-3].sum() for sign in (1, -1)]
        assert errors[0] < 0.6 * errors[1]
    left_intensity, right_intensity = sum_edge_intensities(render_letters(posterior, left))
    assert left_intensity > 1.4 * right_intensity  # the glyph R has more pixels than L


@pytest.mark.parametrize(("axis", "expected_side"), [(0, "right"), (1, "right"), (2, "left")])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_overlay_of_slice_has_one_upright_panel(axis, expected_side, order):
    shape, first_index = np.array(GRID.shape), np.zeros(3)
    shape[axis], first_index[axis] = 1, GRID.world_to_index(LESION_CENTRE)[axis]
    grid = rotate_grid(reorient_grid(GRID.derive_grid(shape, first_index), order, (1, -1, -1)), (4, 3, -4))
    (panel,) = render_lesion_panels(grid)
    assert find_quadrant(panel, palette.get_label_colour(1)) == ("top", expected_side)


def test_overlay_preserves_aspect_ratio_of_anisotropic_scan():
    grid = Grid.from_spacing((24, 72, 144), (6, 2, 1), -70)
    for panel in decode_panels(render_overlay(create_scan(grid), prediction=create_sphere(grid, 0, 40))):
        lower, upper = np.percentile(
            find_pixels_with_hue(panel, palette.get_label_colour(1)), (2, 98), axis=0
        )
        height, width = upper - lower
        assert height == pytest.approx(width, rel=0.08)


def test_overlay_colours_each_label():
    predicted_labels = (
        create_sphere(GRID, (30, 30, 0), 14).array * 2 + create_sphere(GRID, (-30, -30, 0), 14).array * 3
    )
    axial = decode_panels(render_overlay(create_scan(GRID), prediction=Image(predicted_labels, GRID)))[0]
    assert find_quadrant(axial, palette.get_label_colour(2)) == ("bottom", "right")
    assert find_quadrant(axial, palette.get_label_colour(3)) == ("top", "left")


def test_overlay_distinguishes_false_positives_from_false_negatives():
    true_positives, false_positives, false_negatives = (
        create_sphere(GRID, (x, y, 0), 14).array for x, y in ((30, 30), (-30, 30), (30, -30))
    )
    axial = decode_panels(
        render_overlay(
            create_scan(GRID),
            prediction=Image(true_positives | false_positives, GRID),
            ground_truth=Image(true_positives | false_negatives, GRID),
        )
    )[0]
    assert find_quadrant(axial, palette.TRUE_POSITIVE) == ("bottom", "right")
    assert find_quadrant(axial, palette.FALSE_POSITIVE) == ("bottom", "left")
    assert find_quadrant(axial, palette.FALSE_NEGATIVE) == ("top", "right")


def test_overlay_applies_outline_transform():
    to_atlas = np.eye(4)
    to_atlas[:3, 3] = (-30, 30, 0)
    content = render_overlay(
        create_sphere(GRID, 0, 0), outline=create_sphere(GRID, 0, 16), to_outline=Transform(to_atlas)
    )
    assert find_quadrant(decode_panels(content)[0], palette.OUTLINE) == ("top", "right")


def test_overlay_includes_prediction_outside_head():
    axial = decode_panels(
        render_overlay(create_sphere(GRID, 0, 25), prediction=create_sphere(GRID, (60, 60, 0), 9))
    )[0]
    assert find_quadrant(axial, palette.get_label_colour(1)) == ("bottom", "right")


def test_overlay_reads_only_displayed_planes():
    class CountingSource:
        grid = Grid.from_spacing((200, 200, 200))
        voxel_count = 0

        def read(self, box):
            values = np.ones(self.grid.crop(box).shape, np.int16)
            self.voxel_count += values.size
            return values

    scan = CountingSource()
    render_overlay(scan)
    assert 0 < scan.voxel_count <= 3 * 2 * 200**2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, 7, np.nan])
def test_overlay_renders_constant_scan_with_empty_prediction(value):
    blank = Image(np.full(GRID.shape, value, np.float32), GRID)
    assert (
        len(
            decode_panels(
                render_overlay(blank, prediction=create_sphere(GRID, 0, 0), display_centre=(500, 0, 0))
            )
        )
        == 3
    )


def test_overlay_fits_size_limit():
    phantom = create_phantom(0, 4)
    noise = Image(np.random.default_rng(0).random((100, 100, 100)), Grid.from_spacing((100, 100, 100)))
    assert (
        len(render_overlay(phantom.scans["t1"], prediction=phantom.skull, outline=phantom.brain)) <= MAX_BYTES
    )
    assert len(render_overlay(noise)) <= MAX_BYTES


@pytest.mark.parametrize("scan", [None, create_sphere(GRID, 0, 0)])
def test_probability_overlay_brightness_increases_with_probability(scan):
    probability = 0.4 * create_sphere(GRID, 0, 60).array + 0.6 * create_sphere(GRID, 0, 20).array
    axial = decode_panels(render_probability_overlay(scan, Image(probability, GRID)))[0].mean(-1)
    assert axial[128, 128] > axial[128, 190] + 50 > axial[20, 20] + 100


def test_error_surfaces_show_each_error_in_correct_view():
    grid = reorient_grid(GRID, (2, 0, 1), (-1, 1, -1))
    ground_truth = create_sphere(grid, 0, 50)
    predicted_labels = (ground_truth.array | create_sphere(grid, (42, 0, 30), 16).array) & ~create_sphere(
        grid, (-46, 0, -20), 16
    ).array
    front, left, back, right, _ = decode_panels(
        render_error_surfaces(Image(predicted_labels, grid), ground_truth)
    )
    assert find_quadrant(front, palette.FALSE_POSITIVE) == ("top", "right")
    assert find_quadrant(back, palette.FALSE_POSITIVE) == ("top", "left")
    assert (
        len(find_pixels_with_hue(right, palette.FALSE_NEGATIVE))
        > 1000
        > 10 * len(find_pixels_with_hue(left, palette.FALSE_NEGATIVE))
    )


@pytest.mark.filterwarnings("error")
def test_error_surfaces_of_empty_prediction_are_false_negative():
    empty_labels = create_sphere(GRID, 0, 0)
    front = decode_panels(render_error_surfaces(empty_labels, create_sphere(GRID, 0, 50)))[0]
    assert (
        len(find_pixels_with_hue(front, palette.FALSE_NEGATIVE)) > 0.95 * (front.max(-1) > 40).sum() > 10_000
    )
    assert (
        len(
            find_pixels_with_hue(
                decode_panels(render_error_surfaces(empty_labels, empty_labels))[0], palette.FALSE_NEGATIVE
            )
        )
        == 0
    )
