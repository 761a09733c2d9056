"""From a recipe and subjects with ground truth to a model."""
