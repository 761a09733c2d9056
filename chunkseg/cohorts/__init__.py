"""Cohorts: the subjects of a study, and the sources of their scans."""

from chunkseg.cohorts.cohort import Cohort, Subject
from chunkseg.cohorts.reader import read_cohort

__all__ = ["Cohort", "Subject", "read_cohort"]
