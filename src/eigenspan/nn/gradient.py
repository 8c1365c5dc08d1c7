"""The gradient of a truncated PCA.

With C = YᵀY / (n − 1), a kept eigenpair changes by dλᵢ = vᵢᵀ·dC·vᵢ and
dvᵢ = Σⱼ vⱼ·(vⱼᵀ·dC·vᵢ) / (λᵢ − λⱼ). Only gaps to a kept eigenvalue appear. Differentiating a whole
eigendecomposition also divides by the gaps between discarded ones, which gives 0 / 0 at a tie.
"""

import torch
from torch import Tensor

from .._core.error_bounds import get_tolerance
from .batched import CenteredStack, Spectra

# Eigenvalues this fraction of the tolerance apart are tied: their gap is mostly rounding.
_TIE_FRACTION = 0.1


def compute_input_gradient(
    centered: CenteredStack,
    spectra: Spectra,
    input_dtype: str,
    scores_gradient: Tensor,
    components_gradient: Tensor,
    variances_gradient: Tensor,
    mean_gradient: Tensor,
) -> Tensor:
    """A loss's gradient with respect to the data, from those for the four results, in float64."""
    components, variances, discarded = spectra
    rows, row_counts, n_components = centered.rows, centered.row_counts, components.shape[1]
    scores_gradient = centered.zero_masked_rows(scores_gradient)
    kept = variances[:, :n_components, None]
    gaps = kept - variances[:, None, :]
    larger = torch.maximum(kept, variances[:, None, :])
    weights = torch.where(
        gaps.abs() > _TIE_FRACTION * get_tolerance(input_dtype, "float64") * larger, 1 / gaps, 0
    )

    cotangents = components_gradient + scores_gradient.mT @ rows
    among_kept = cotangents @ components.mT
    cotangents -= among_kept @ components
    # Outside the kept span, 1 / (λᵢ − λⱼ) = (1 + λⱼ / (λᵢ − λⱼ)) / λᵢ. This form needs no basis
    # of the directions with λⱼ = 0, which are most of them in wide data.
    cotangents += (cotangents @ discarded.mT * weights[:, :, n_components:]) @ discarded
    tangents = torch.where(kept > 0, cotangents / kept, 0)
    tangents += (
        among_kept * weights[:, :, :n_components] + torch.diag_embed(variances_gradient)
    ) @ components

    # The gradient for C is tangentsᵀ·components, so that for Y has rank 2k at most.
    left = rows @ (torch.cat([tangents, components], dim=1) / (row_counts - 1)).mT
    left[:, :, :n_components] += scores_gradient - scores_gradient.sum(1, keepdim=True) / row_counts
    right = torch.cat([components, tangents], dim=1)
    return centered.zero_masked_rows(
        torch.baddbmm(mean_gradient[:, None] / row_counts, left, right)
    )
