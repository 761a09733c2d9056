"""The workspace: Zarr volumes, and the cache records that mark results as complete."""
