"""Certificates for ordinary networks, which draw nothing when they predict.

L̂ is the error on the n examples, and C the selection cost. Each function returns a `Run`, which can be saved.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
