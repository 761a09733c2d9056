"""Scripts that train the weights that ship with chunkseg."""
