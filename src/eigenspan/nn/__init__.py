"""For PyTorch: a module that holds a fit, a whitening layer, and a differentiable, batched PCA."""

from .._utils import import_optional

import_optional("torch", "torch")

from .functional import Decomposition, pca  # noqa: E402
from .module import PCA  # noqa: E402
from .whitening import Whitening  # noqa: E402

__all__ = ["PCA", "Decomposition", "Whitening", "pca"]
