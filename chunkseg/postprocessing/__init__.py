"""From class probabilities to a label map, its quality metrics and its thumbnail."""
