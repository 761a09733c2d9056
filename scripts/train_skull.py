"""Rebuilds the pretrained model `skull`: python -m scripts.train_skull DATA CORPUS WORK"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

import chunkseg
from benchmarks.cohorts import is_held_out_head, read_head_pairs
from chunkseg.io import read_image, write_image
from scripts.pretraining import parse_arguments, train_pretrained_model

FINAL_STEP_COUNT = 3000
MAX_AIR_HU = -300
MAX_AIR_INTENSITY = 0.15  # of the head's median


def add_air_to_mask(subject: chunkseg.Subject, directory: Path) -> chunkseg.Subject:
    """Return `subject` with a mask that also covers the air on which T1 and CT agree.

    The corpus's masks end at the skin. A network that never saw air would find bone in it.
    """
    path = directory / f"{subject.name}.nii.gz"
    if not path.exists():
        t1, ct, mask = (read_image(subject.scans[column]) for column in ("t1", "ct", "mask"))
        head = mask.array > 0
        is_dark = ndimage.uniform_filter(t1.array / np.median(t1.array[head]), 5) < MAX_AIR_INTENSITY
        air = (ct.array < MAX_AIR_HU) & (is_dark | ndimage.maximum_filter(head, 5))
        write_image(path, mask.with_array((head | air).astype(np.uint8)))
    return replace(subject, scans={**subject.scans, "mask": str(path.absolute())})


def main() -> None:
    arguments = parse_arguments(__doc__)
    cohort = read_head_pairs(arguments.corpus)
    cohort = cohort.subset(add_air_to_mask(subject, arguments.work / "masks") for subject in cohort)
    train_pretrained_model("skull", cohort, is_held_out_head, FINAL_STEP_COUNT, arguments)


if __name__ == "__main__":
    main()
