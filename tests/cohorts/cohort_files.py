"""Creation and inspection of directory layouts."""

from pathlib import Path


def create_empty_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def get_file_names(cohort):
    return {
        subject.name: {column: Path(source).name for column, source in subject.scans.items()}
        for subject in cohort
    }
