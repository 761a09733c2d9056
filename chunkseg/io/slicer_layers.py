"""The layers of a 3D Slicer segmentation, which Slicer creates when segments overlap."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from chunkseg.io.scan import ImageFormatError, Scan

MAX_LAYER_COUNT = 32
MAX_SEGMENT_COUNT = 255


def check_segment_values(annotations: Mapping[str, str]) -> None:
    """Raise `ImageFormatError` if two segments in the NRRD `annotations` have the same label value."""
    values = [value for key, value in annotations.items() if re.fullmatch(r"Segment\d+_LabelValue", key)]
    if len(set(values)) < len(values):
        raise _create_shared_value_error()


def merge_layers(layers: Sequence[Scan]) -> Scan:
    """Merge `layers` into one label image.

    Where segments overlap, the smaller one takes precedence, so that nested regions (whole tumour, core,
    enhancing tumour) all remain whatever the order in which they were drawn.

    Parameters
    ----------
    layers : sequence of Scan
        Label images on one grid, in which 0 is background.

    Returns
    -------
    Scan
        Its `read_slabs` raises `ImageFormatError` if a label value occurs in several layers.
    """

    def read_slabs() -> Iterator[np.ndarray]:
        segments = _list_segments_by_size(layers)
        for slabs in zip(*(layer.read_slabs() for layer in layers), strict=True):
            labels = np.zeros_like(slabs[0])
            for layer_index, value in segments:
                labels[slabs[layer_index] == value] = value
            yield labels

    return replace(layers[0], read_slabs=read_slabs)


def _list_segments_by_size(layers: Sequence[Scan]) -> list[tuple[int, float]]:
    """List the layer index and the label value of each segment, the largest first."""
    voxel_counts: Counter[tuple[int, float]] = Counter()
    for layer_index, layer in enumerate(layers):
        for slab in layer.read_slabs():
            for value, count in zip(*np.unique(slab[slab != 0], return_counts=True), strict=True):
                voxel_counts[layer_index, value] += count
            if len(voxel_counts) > MAX_SEGMENT_COUNT:
                raise ImageFormatError(f"has over {MAX_SEGMENT_COUNT} segments. Choose one layer, as in #0.")
    if len({value for _, value in voxel_counts}) < len(voxel_counts):
        raise _create_shared_value_error()
    return [segment for segment, _ in voxel_counts.most_common()]


def _create_shared_value_error() -> ImageFormatError:
    return ImageFormatError(
        "is a layered segmentation in which several segments have the same label value. Export it from "
        "3D Slicer as a labelmap, or choose one layer by adding its index to the path, as in #0."
    )
