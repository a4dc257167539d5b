"""The table of Dziugaite and Roy (2017): its columns and recipes as data, and `reproduce`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
