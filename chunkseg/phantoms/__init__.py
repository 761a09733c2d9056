"""Head phantoms with known ground truth, for the demo and for tests. They are no evidence of accuracy."""

from chunkseg.phantoms.head import Phantom, create_phantom

__all__ = ["Phantom", "create_phantom"]
