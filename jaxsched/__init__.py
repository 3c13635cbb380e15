"""A JAX simulator and learners for cloud scheduling.

The names in `__init__.pyi` are the whole public API. Each is imported when first used, so that importing the package
is instant.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
