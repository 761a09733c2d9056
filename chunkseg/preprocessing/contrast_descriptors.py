"""Descriptors of a scan's contrast, by which quality control distinguishes MR sequences."""

import numpy as np

RIM_MM = 8.0
MAX_INTENSITY = 1.5  # limits the influence of fat and contrast agent
MIN_VOXEL_COUNT = 10
TEMPLATE_CORRELATION_INDEX = 0


def compute_template_correlation(values: np.ndarray, template: np.ndarray, threshold: float) -> float:
    """Return Pearson's correlation where `template` exceeds `threshold` and `values` is finite, or else 0."""
    valid_mask = (template > threshold) & np.isfinite(values)
    values, template = (np.minimum(array[valid_mask], MAX_INTENSITY) for array in (values, template))
    if len(values) > MIN_VOXEL_COUNT and values.std() > 0 and template.std() > 0:
        return float(np.corrcoef(values, template)[0, 1])
    return 0.0


def compute_contrast_descriptors(
    values: np.ndarray, template: np.ndarray, depth_mm: np.ndarray
) -> list[float]:
    """Describe the contrast of a brain.

    Parameters
    ----------
    values, template, depth_mm
        For each brain voxel: the scan's normalised intensity, the template's, and the depth below the
        brain's surface.

    Returns
    -------
    list of float
        The correlation with the template, then the logarithms of seven relative intensities of fluid, tissue
        and the brain's rim. Models store statistics in this order. It is empty if there are too few voxels.
    """
    is_deep = depth_mm > min(RIM_MM, np.median(depth_mm))
    if is_deep.sum() < MIN_VOXEL_COUNT:
        return []
    rim_median, rim_high, rim_peak = np.quantile(values[~is_deep], [0.5, 0.85, 0.99])
    values, template = values[is_deep], template[is_deep]
    max_fluid, max_grey_matter, min_white_matter = np.quantile(template, [0.03, 0.35, 0.7])
    fluid_quantiles = np.quantile(values[template <= max_fluid], [0.15, 0.5, 0.95])
    white_matter = np.median(values[template >= min_white_matter])
    grey_matter = np.median(values[(template >= max_fluid) & (template <= max_grey_matter)])
    vessel_ratio = (rim_peak - rim_median + 1e-3) / (rim_high - rim_median + 1e-3)
    ratios = [*fluid_quantiles, white_matter / grey_matter, vessel_ratio, rim_peak, np.quantile(values, 0.02)]
    return [compute_template_correlation(values, template, -np.inf), *np.log(ratios).tolist()]
