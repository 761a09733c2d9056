"""Scoring against ground truth, and cross-validation of recipes and baselines."""
