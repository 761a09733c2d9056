"""The version of each cached stage, and the keys under which a workspace stores its results."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

from chunkseg.storage.serialisation import compute_hash

INGESTION_STAGE = "scan"

CACHE_VERSIONS = {
    # preprocessing
    INGESTION_STAGE: 1,
    "correction": 2,
    "registration": 1,
    "normalisation": 1,
    "ct-registration": 1,
    # inference and postprocessing
    "probabilities": 2,
    "component-filter": 1,
    "labels": 1,
    "thumbnail": 1,
    # atlas building
    "atlas-mask": 1,
    "atlas-size": 1,
    "atlas-registration": 1,
    "atlas-sums": 2,
    "bone-registration": 1,
    # training
    "augmentation": 1,
    "samples": 1,
    "fit": 1,
    "network-volume": 1,
    "network": 1,
    # evaluation
    "baseline": 1,
    "evaluation": 2,
    "shared-evaluation": 2,
}
"""Raise a stage's version whenever its output changes. tests/storage/test_cache_versions.py checks this."""


def create_cache_key(stage: str, inputs: Sequence[Any]) -> str:
    """Return the key `<stage>-<version>/<hash>` of the result of `stage` for `inputs`.

    The hash includes the package version, so an upgrade never serves an old result. Ingested scans are
    exempt: they are the bulk of a workspace, and do not depend on any method.
    """
    package_version = [] if stage == INGESTION_STAGE else [_get_package_version()]
    return f"{stage}-{CACHE_VERSIONS[stage]}/{compute_hash(*package_version, *inputs)}"


def get_scan_seed(scan_key: str) -> str:
    """Return a string for seeding random numbers that depends only on the content of an ingested scan."""
    _, content_hash = scan_key.split("/")
    # The prefix is a constant, not the stage's version: another prefix would change all trained weights.
    return f"scan-1/{content_hash}"


@cache
def _get_package_version() -> str:
    return version("chunkseg")
