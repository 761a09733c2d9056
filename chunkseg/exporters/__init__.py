"""Exporters, which convert a subject's segmentation to the formats of other tools."""
