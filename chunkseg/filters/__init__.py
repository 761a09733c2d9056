"""Image filters on arrays.

A local filter states its halo. Applied to a block with that halo, it gives the same result in the block's
core as applied to the whole image, bit for bit.
"""
