"""Rebuilds the pretrained model `tumour`: python -m scripts.train_tumour DATA CORPUS WORK"""

from benchmarks.cohorts import is_held_out_glioma, read_gliomas
from scripts.pretraining import parse_arguments, train_pretrained_model

FINAL_STEP_COUNT = 3000


def main() -> None:
    arguments = parse_arguments(__doc__)
    cohort = read_gliomas(arguments.data, arguments.corpus, include_model_labelled=True)
    train_pretrained_model("tumour", cohort, is_held_out_glioma, FINAL_STEP_COUNT, arguments)


if __name__ == "__main__":
    main()
