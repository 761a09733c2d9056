"""Building of an atlas: each subject of a cohort is registered to a template and added to running sums."""
