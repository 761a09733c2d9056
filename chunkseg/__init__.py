"""Skull and brain-tumour segmentation for whole cohorts.

`__init__.pyi` lists the public names. Each loads on first use, to keep imports quick.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
