"""The rules for `n_components`."""

import math
from typing import NamedTuple

from .._backends import HOST, Array
from .._linalg.problem import EigenRequest

Rule = int | float | str | None

# How many components the planner takes a variance fraction to mean, unless a sample tells it.
_DEFAULT_EXPECTED_COUNT = 48

np = HOST.xp


class ComponentSelection(NamedTuple):
    rule: Rule
    request: EigenRequest

    def count_kept(self, variances: Array, total_weight: float, n_features: int) -> int:
        """How many components the model keeps, given the needed variances that are not null."""
        if self.rule == "mle" and variances.shape[0] == n_features:
            return estimate_minka_dimension(variances, total_weight)
        if self.rule == "mle" or self.request.rule is not None:
            return max(1, variances.shape[0])
        return self.request.max_count


def check_total_weight(total_weight: float) -> None:
    if total_weight < 2 - 1e-9:
        raise ValueError(
            f"A variance needs at least 2 rows, but got n_samples={total_weight:g}. If that is the "
            "total sample_weight, rescale it: weights are frequencies, and zero leaves a row out."
        )


def count_for_fraction(fractions: Array, target: float) -> int:
    """The least count whose fractions sum to more than `target`, or one more than there are."""
    return int(np.count_nonzero(np.cumulative_sum(fractions) <= target)) + 1


def select_components(rule: Rule, total_weight: float, n_features: int) -> ComponentSelection:
    """Validate a rule against the size of the data."""
    check_total_weight(total_weight)
    limit = min(math.floor(total_weight + 1e-6), n_features)
    request = EigenRequest(limit, limit)
    if isinstance(rule, int):
        if rule > limit:
            raise ValueError(
                f"n_components={rule} must be between 0 and min(n_samples, n_features)={limit}, "
                f"with n_samples={total_weight:g} and n_features={n_features}. Lower n_components."
            )
        request = EigenRequest(rule, rule)
    elif isinstance(rule, float):
        expected_count = min(limit, _DEFAULT_EXPECTED_COUNT)
        request = EigenRequest(limit, expected_count, lambda each: count_for_fraction(each, rule))
    elif rule == "kaiser":
        # Equal eigenvalues are not above their mean, however they were rounded.
        threshold = (1 + 1e-6) / n_features
        request = request._replace(rule=lambda each: max(1, int(np.sum(each > threshold))))
    elif rule == "mle" and limit < n_features:
        raise ValueError(
            f"n_components='mle' is only supported if n_samples >= n_features, but the data is "
            f"{total_weight:g} × {n_features}. Use a variance fraction or 'kaiser'."
        )
    return ComponentSelection(rule, request)


def estimate_minka_dimension(variances: Array, n_samples: float) -> int:
    """The dimension with the most evidence under probabilistic PCA, for a full-rank spectrum.

    This is the Laplace approximation of T. P. Minka, "Automatic choice of dimensionality for PCA"
    (2000), with the double sum over pairs of eigenvalues carried from each k to the next.
    """
    n_features = variances.shape[0]
    values = variances / variances[0]
    logs = np.log(values)
    tail_sums = np.cumulative_sum(values[::-1])[::-1]

    def sum_log_gaps(larger: Array, smaller: Array) -> float:
        # The approximation diverges at a tie. There a pair gets the gap that makes it neutral.
        gaps = larger - smaller
        gaps = np.where(gaps > 1e-9 * larger, gaps, larger / math.sqrt(n_samples))
        return float(np.sum(np.log(gaps)))

    best_dimension, best_evidence = 1, -math.inf
    log_prior = kept_logs = curvature = 0.0
    for k in range(1, n_features):
        value, n_discarded = values[k - 1], n_features - k
        log_prior += math.lgamma((n_discarded + 1) / 2) - math.log(2)
        log_prior -= (n_discarded + 1) / 2 * math.log(math.pi)
        curvature += sum_log_gaps(value, values[k:])
        curvature += sum_log_gaps(values[: k - 1], value) - kept_logs - (k - 1) * logs[k - 1]
        kept_logs += logs[k - 1]
        noise = tail_sums[k] / n_discarded
        noise_curvature = sum_log_gaps(values[:k], noise) - kept_logs - k * math.log(noise)
        n_parameters = n_features * k - k * (k + 1) / 2
        evidence = (
            log_prior
            - n_samples / 2 * (kept_logs + n_discarded * math.log(noise))
            + (n_parameters + k) / 2 * math.log(2 * math.pi / n_samples)
            - (curvature + n_discarded * noise_curvature) / 2
        )
        if evidence > best_evidence:
            best_dimension, best_evidence = k, evidence
    return best_dimension
