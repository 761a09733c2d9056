"""Masks of the head, the brain and its tissues, computed from one scan."""
