"""Square image panels: their orientation labels, and their encoding as one small file."""

import io
from collections.abc import Sequence
from functools import cache

import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont

from chunkseg.reporting.view_planes import get_orientation_letter

PANEL_PIXELS = 256
CAPTION_PIXELS = 28
MAX_BYTES = 20_000
WEBP_QUALITIES = (72, 45, 15, 0)
SEPARATOR_COLOUR = "#555"


@cache
def load_font(size_pixels: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Load Pillow's bundled font at `size_pixels`."""
    return ImageFont.load_default(size_pixels)


def draw_orientation_labels(
    panel: PIL.Image.Image, down_direction: np.ndarray, right_direction: np.ndarray
) -> PIL.Image.Image:
    """Label the left, right and top edges of `panel` with the patient's sides, in place.

    Parameters
    ----------
    panel : PIL.Image.Image
        A square of `PANEL_PIXELS`.
    down_direction, right_direction : ndarray, shape (3,)
        The LPS directions of the panel's axes.

    Returns
    -------
    PIL.Image.Image
        `panel`.
    """
    centre = PANEL_PIXELS // 2
    direction_by_position = {
        (10, centre): -right_direction,
        (PANEL_PIXELS - 10, centre): right_direction,
        (centre, 8): -down_direction,
    }
    draw = ImageDraw.Draw(panel)
    for position, direction in direction_by_position.items():
        letter = get_orientation_letter(direction)
        draw.text(position, letter, "white", load_font(14), "mm", stroke_width=1, stroke_fill="black")
    return panel


def join_panels(panels: Sequence[PIL.Image.Image]) -> bytes:
    """Join `panels` horizontally, and encode them as WebP at the best quality that fits `MAX_BYTES`."""
    strip = PIL.Image.new("RGB", (PANEL_PIXELS * len(panels), PANEL_PIXELS))
    for index, panel in enumerate(panels):
        strip.paste(panel, (index * PANEL_PIXELS, 0))
    for x in range(PANEL_PIXELS, strip.width, PANEL_PIXELS):  # shows which panel a letter belongs to
        strip.paste(SEPARATOR_COLOUR, (x - 1, 0, x + 1, PANEL_PIXELS))
    for quality in WEBP_QUALITIES:
        buffer = io.BytesIO()
        strip.save(buffer, "WEBP", quality=quality, method=2)
        if buffer.tell() <= MAX_BYTES:
            break
    return buffer.getvalue()


def stack_strips(strips: Sequence[tuple[str, bytes]]) -> bytes:
    """Stack captioned strips vertically.

    Parameters
    ----------
    strips : sequence of (str, bytes)
        Captions, each with a result of `join_panels`.

    Returns
    -------
    bytes
        A PNG image.
    """
    images = [PIL.Image.open(io.BytesIO(content)) for _, content in strips]
    row_height = CAPTION_PIXELS + PANEL_PIXELS
    montage = PIL.Image.new("RGB", (max(image.width for image in images), row_height * len(images)))
    draw = ImageDraw.Draw(montage)
    for index, ((caption, _), image) in enumerate(zip(strips, images, strict=True)):
        top = index * row_height
        draw.text((8, top + CAPTION_PIXELS // 2), caption, "white", load_font(15), "lm")
        montage.paste(image, (0, top + CAPTION_PIXELS))
    buffer = io.BytesIO()
    montage.save(buffer, "PNG")
    return buffer.getvalue()
