"""The thumbnail of a segmented subject."""

import numpy as np

from chunkseg.execution.context import ExecutionContext
from chunkseg.geometry import Transform
from chunkseg.models.atlas import Atlas
from chunkseg.models.model import Model
from chunkseg.postprocessing.label_map import LABEL_CHANNEL, LabelMap
from chunkseg.preprocessing.alignment import RegisteredSubject
from chunkseg.preprocessing.corrected_scan import CorrectedScan


def create_thumbnail(
    context: ExecutionContext, subject: RegisteredSubject, label_map: LabelMap, model: Model
) -> bytes:
    """Render `label_map` as WebP, with the outline of the atlas's brain if that bounds the candidates."""
    # Recipes list T2 and FLAIR last, and those show a lesion best.
    *_, display_modality = subject.preprocessed.scans
    has_outline = model.recipe.passes[0].candidates.channel in ("brain", "atlas.brain_mask")

    def render(_: str) -> bytes:
        scan, subject_to_atlas = (
            subject.preprocessed.scans[display_modality],
            subject.registration.subject_to_atlas,
        )
        shared_atlas = context.broadcast_value("atlas", model.atlas.key, model.atlas) if has_outline else None
        return context.run_task(
            "thumbnail", _render_thumbnail, scan, label_map, shared_atlas, subject_to_atlas
        )

    return context.load_or_compute("thumbnail", [label_map.volume.key, display_modality], render)


def _render_thumbnail(
    scan: CorrectedScan, label_map: LabelMap, outline_atlas: Atlas | None, subject_to_atlas: Transform
) -> bytes:
    from chunkseg.reporting.overlays import render_overlay

    return render_overlay(
        scan.pyramid.select_level(1.0).apply_transform(scan.to_scan),
        prediction=label_map.volume.select_channel(LABEL_CHANNEL),
        outline=outline_atlas.get_image("brain_mask", 2.0) if outline_atlas else None,
        to_outline=subject_to_atlas,
        display_centre=np.array(label_map.display_centre),
    )
