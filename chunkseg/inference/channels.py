"""Computation of a pass's input channels on its working grid, one chunk at a time."""

from collections.abc import Collection

import numpy as np

from chunkseg.geometry import Box, Grid, Image
from chunkseg.geometry.grid import get_box_shape
from chunkseg.geometry.resample import resample_to_array
from chunkseg.inference.pass_plan import PassPlan
from chunkseg.inference.probability_map import PROBABILITY_SCALE
from chunkseg.models.atlas import Atlas
from chunkseg.models.channel_spec import AXIS_BY_POSITION_CHANNEL, ChannelSource, ChannelSpec

SCAN_SOURCES = (ChannelSource.MODALITY, ChannelSource.VALIDITY)
ATLAS_SOURCES = (ChannelSource.ATLAS_VOLUME, ChannelSource.ATLAS_GEOMETRY)
MAX_SCALP_GAP_MM = 12.0  # a dark scalp may lie outside the head mask


def compute_channels(box: Box, plan: PassPlan, atlas: Atlas) -> np.ndarray:
    """Return `plan.channels` on `box` of `plan.grid`, as float32 of shape (channel_count, z, y, x)."""
    width = plan.grid.shape[2]
    mirrored_box = (*box[:2], slice(width - box[2].stop, width - box[2].start))
    direct_specs = {spec for spec in plan.channels if not spec.is_mirrored}
    mirrored_specs = {spec.unmirrored for spec in plan.channels if spec.is_mirrored}
    if mirrored_box == box or not mirrored_specs:
        arrays = opposite_arrays = _compute_unmirrored_channels(
            direct_specs | mirrored_specs, plan, atlas, box
        )
    else:
        arrays = _compute_unmirrored_channels(direct_specs, plan, atlas, box)
        opposite_arrays = _compute_unmirrored_channels(mirrored_specs, plan, atlas, mirrored_box)
    return np.stack(
        [
            opposite_arrays[spec.unmirrored.name][..., ::-1] if spec.is_mirrored else arrays[spec.name]
            for spec in plan.channels
        ]
    )


def _compute_unmirrored_channels(
    specs: Collection[ChannelSpec], plan: PassPlan, atlas: Atlas, box: Box
) -> dict[str, np.ndarray]:
    """Return at least the channels `specs`, by name."""
    grid, space, subject = plan.grid, plan.inputs.space, plan.inputs.subject.preprocessed
    sources = {spec.source for spec in specs}
    arrays = _compute_scan_channels(specs, plan, atlas, box)
    if not plan.block_spec.clips_positions:
        arrays |= _compute_position_channels(specs, plan, atlas, box)
    if volume_by_channel := dict(
        sorted(
            (spec.name, spec.member)
            for spec in specs
            if spec.source in ATLAS_SOURCES and spec.name not in arrays
        )
    ):
        stack = atlas.stack_volumes(volume_by_channel.values(), grid.spacing.min())
        arrays |= zip(volume_by_channel, resample_to_array(stack, grid, space.to_atlas, box=box), strict=True)
    if not sources.isdisjoint([ChannelSource.SCALP_DEPTH, ChannelSource.HEAD_MASK]):
        arrays["depth"] = resample_to_array(subject.depth, grid, space.to_subject, box=box, fill_value=None)
    if ChannelSource.HEAD_MASK in sources:
        arrays["head"] = (arrays["depth"] > -MAX_SCALP_GAP_MM).astype(np.float32)
    if ChannelSource.PROBABILITY in sources:
        arrays |= _compute_probability_channels(plan, box)
    if ChannelSource.FIELD_OF_VIEW in sources:
        field_of_view = create_field_of_view(subject.grid)
        arrays["field_of_view"] = resample_to_array(field_of_view, grid, space.to_subject, box=box, order=0)
    return arrays


def _compute_position_channels(
    specs: Collection[ChannelSpec], plan: PassPlan, atlas: Atlas, box: Box
) -> dict[str, np.ndarray]:
    """Return the atlas coordinates among `specs` from the linear registration, also beyond the atlas."""
    index_to_atlas = plan.inputs.space.to_atlas.matrix @ plan.grid.affine
    arrays = {}
    for name in AXIS_BY_POSITION_CHANNEL.keys() & {spec.name for spec in specs}:
        world_axis = AXIS_BY_POSITION_CHANNEL[name]
        *steps_mm, origin_mm = index_to_atlas[world_axis]
        z, y, x = (
            (step * index).astype(np.float32) for step, index in zip(steps_mm, np.ogrid[box], strict=True)
        )
        arrays[name] = z + y + np.float32(origin_mm - atlas.centre[world_axis]) + x
    return arrays


def _compute_probability_channels(plan: PassPlan, box: Box) -> dict[str, np.ndarray]:
    previous, class_names = plan.inputs.previous_probabilities, plan.inputs.recipe.target.classes
    assert previous, "Recipe allows these channels only after the first pass"
    probabilities = resample_to_array(previous.volume, plan.grid, box=box) / np.float32(PROBABILITY_SCALE)
    arrays = {f"score.{name}": array for name, array in zip(class_names, probabilities, strict=True)}
    return arrays | {"score": sum(probabilities, np.zeros_like(probabilities[0]))}


def _compute_scan_channels(
    specs: Collection[ChannelSpec], plan: PassPlan, atlas: Atlas, box: Box
) -> dict[str, np.ndarray]:
    """Return the normalised modalities among `specs`, their validity, and "brain".

    The brain is a stripped scan's own mask, or else the atlas's. An absent modality is 0.
    """
    modalities = [spec.member for spec in specs if spec.source in SCAN_SOURCES]
    validity_specs = {spec.member: spec for spec in specs if spec.source is ChannelSource.VALIDITY}
    needs_brain_mask = any(spec.source is ChannelSource.BRAIN_MASK for spec in specs)
    grid, space, config = plan.grid, plan.inputs.space, plan.inputs.recipe.alignment
    subject, normalisations = (
        plan.inputs.subject.preprocessed,
        plan.inputs.subject.registration.normalisations,
    )
    # "spread" maps normal brain to 0, which then also stands for voxels without signal.
    is_centred = config.standardise == "spread"
    needs_brain_mask |= config.strip and (is_centred or not subject.is_stripped)
    if needs_brain_mask and subject.is_stripped:
        modalities = [*modalities, subject.reference_modality]
    ordered_modalities = [modality for modality in subject.scans if modality in modalities]
    fill_value = 0 if is_centred else None
    arrays = subject.resample_to_grid(ordered_modalities, grid, space.to_subject, box, fill_value)

    brain_mask = None
    if needs_brain_mask and subject.is_stripped:
        brain_mask = np.clip((arrays[subject.reference_modality] - 0.02) * 10, 0, 1)
    elif needs_brain_mask:
        atlas_mask = atlas.get_image("brain_mask", grid.spacing.min())
        brain_mask = resample_to_array(atlas_mask, grid, space.to_atlas, box=box)

    for modality, values in list(arrays.items()):
        has_signal = values > 0 if is_centred or modality in validity_specs else None
        if has_signal is not None and modality in validity_specs:
            support = brain_mask if config.strip and brain_mask is not None else np.float32(1)
            arrays[validity_specs[modality].name] = has_signal * support
        values = arrays[modality] = normalisations[modality].apply(values, config.standardise)
        if config.ceiling:
            np.minimum(values, config.ceiling, out=values)
        if has_signal is not None and is_centred:
            values *= has_signal
        if config.strip and brain_mask is not None:
            values *= brain_mask
    for spec in specs:
        if spec.source in SCAN_SOURCES and spec.member not in subject.scans:
            arrays[spec.name] = np.broadcast_to(np.float32(0), get_box_shape(box))
    return arrays if brain_mask is None else arrays | {"brain": brain_mask}


def create_field_of_view(grid: Grid) -> Image:
    """Return an image of one voxel of value 1, with the extent of `grid`."""
    return Image(np.ones((1, 1, 1), np.float32), grid.downsample_grid(grid.shape))
