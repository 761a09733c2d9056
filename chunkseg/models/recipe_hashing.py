"""The form in which a recipe enters `Model.key`.

Stored results are resumed by `Model.key`, so the key of an existing model must never change. A recipe key
that is not listed here is newer than format 1, and is hashed only where its value differs from its default.
Do not extend the tables, and do not change the default of such a key after its release.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from chunkseg.features import Feature

FORMAT_1_KEYS_BY_SECTION = {
    "recipe": "name modalities optional target preparation alignment passes cleanup copies seed",
    "recipe.target": "classes regions alike_without tumour_labels ct_above_hu prior",
    "recipe.preparation": "denoise slice_gains bias spline",
    "recipe.alignment": "model stiffness finest_mm space standardise ceiling strip",
    "recipe.passes": "spacing_mm planes candidates features sampling classifier weeding",
    "recipe.passes.candidates": "channel above least_depth_mm",
    "recipe.passes.sampling": "per_subject foreground_share foreground_anywhere",
    "recipe.passes.classifier": "kind parameters search partners select folds threshold",
    "recipe.passes.classifier.partners": "kind parameters",
    "recipe.passes.weeding": "sure_ml least_ml",
    "recipe.cleanup": "markov_beta median_passes largest_only smallest_ml",
}
FORMAT_1_KEYS_BY_FEATURE = {
    "values": "kind channels sigmas_mm",
    "symmetry": "kind channels sigmas_mm",
    "deviation": "kind channels sigmas_mm",
    "neighbours": "kind channels distances_mm",
    "moments": "kind channels radius_mm",
    "profile": "kind channels distances_mm across_mm sigma_mm guide guide_sigma_mm",
    "contrast": "kind channels sigma_mm",
    "spherical": "kind channels",
    "mr8": "kind channels",
    "von-neumann": "kind channels radius step_mm",
    "nearest-patch": "kind channels normals radii_mm search_mm",
}


def dump_recipe_for_hash(recipe: BaseModel) -> dict[str, Any]:
    """Return `recipe.model_dump()` in format 1's key order, without newer keys that have their default."""
    return _remove_new_defaults(recipe, recipe.model_dump(), "recipe")


def _remove_new_defaults(value: Any, dumped: Any, section_path: str) -> Any:
    """Filter `dumped`, which is the dump of `value`, recursively."""
    if isinstance(value, tuple):
        return [_remove_new_defaults(*pair, section_path) for pair in zip(value, dumped, strict=True)]
    if isinstance(value, Feature) and dumped["kind"] in FORMAT_1_KEYS_BY_FEATURE:
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
        keys = _select_keys(value, defaults, FORMAT_1_KEYS_BY_FEATURE[dumped["kind"]].split())
        return {key: dumped[key] for key in keys}
    if isinstance(value, BaseModel):
        defaults = {
            key: field.get_default(call_default_factory=True, validated_data=dict(value))
            for key, field in type(value).model_fields.items()
        }
        keys = _select_keys(value, defaults, FORMAT_1_KEYS_BY_SECTION.get(section_path, "").split())
        return {
            key: _remove_new_defaults(getattr(value, key), dumped[key], f"{section_path}.{key}")
            for key in keys
            if key in dumped
        }
    return dumped


def _select_keys(section: object, defaults: Mapping[str, Any], format_1_keys: Sequence[str]) -> list[str]:
    new_keys = sorted(defaults.keys() - format_1_keys)
    return [*format_1_keys, *(key for key in new_keys if getattr(section, key) != defaults[key])]
