"""From a subject's files to corrected, registered and normalised scans, and to its ground truth."""
