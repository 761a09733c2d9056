"""From a registered subject to class probabilities, one pass at a time."""
