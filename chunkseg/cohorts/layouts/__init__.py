"""Directory layouts. Each module's `read_layout` returns None for a directory of another layout."""
