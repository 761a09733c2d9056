"""Thumbnails, plots and HTML reports, rendered from plain rows and arrays."""
