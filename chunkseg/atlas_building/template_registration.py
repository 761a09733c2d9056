"""Registration of a mean skull to an MR template (Sjölund et al., Fig. 2)."""

import numpy as np

from chunkseg.anatomy.head_mask import compute_head_mask, compute_signed_depth, is_skull_stripped
from chunkseg.errors import UsageError
from chunkseg.geometry import Image, Transform
from chunkseg.registration import register_deformable, register_linear

SKIN_MM = 3.0
SKIN_TRANSITION_MM = 4


def register_bone_to_template(t1: Image, bone: Image) -> Transform:
    """Return the transform from the template `t1` to the mean skull `bone`.

    It is deformable: populations differ in skull shape, and a linear one leaves the skull base in the brain.
    """
    head_mask = compute_head_mask(t1)
    if is_skull_stripped(t1, head_mask):
        raise UsageError("The template shows no skull to register bone to. Give a T1 of a whole head.")
    initial = register_linear(bone, t1, "scaled").transform
    bone_likelihood = _estimate_bone_likelihood(t1, head_mask)
    affine = register_linear(bone, bone_likelihood, "affine", metric="correlation", initial_transform=initial)
    return register_deformable(bone, bone_likelihood, affine.transform).transform.inverse()


def _estimate_bone_likelihood(t1: Image, head_mask: np.ndarray) -> Image:
    """Return 1 below the skin where `t1` has at most a quarter of the brain's intensity, falling to 0."""
    depth_mm = compute_signed_depth(t1.with_array(head_mask))
    brain_intensity = np.median(t1.array[depth_mm > 0.4 * depth_mm.max()])
    darkness = np.clip(1.5 - 2 * t1.array / brain_intensity, 0, 1)
    depth_weight = np.clip((depth_mm - SKIN_MM) / SKIN_TRANSITION_MM, 0, 1)
    return t1.with_array((darkness * depth_weight).astype(np.float32))
