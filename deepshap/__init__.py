"""Deep SHAP and related attribution methods for PyTorch image classifiers."""

import lazy_loader

# __init__.pyi lists the public names. They load on first use, so `--help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
