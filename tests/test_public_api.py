"""The public names and signatures. A change to this file is a change to the promised interface."""

import importlib
import inspect

import pytest

PCA_OPTIONS = "whiten=False, whiten_eps=0.0, standardize=False, center=True, device=None"
# By module and name: the parameters of a callable, or None for an attribute.
PUBLIC_API = {
    "eigenspan": {
        "covariance": "X, *, sample_weight=None",
        "load": "path",
        "Moments": "device=None",
        "Moments.correlation": "",
        "Moments.count": None,
        "Moments.covariance": "",
        "Moments.from_covariance": "C, count, mean=None",
        "Moments.mean": None,
        "Moments.of": "X, sample_weight=None, device=None",
        "Moments.save": "path",
        "Moments.second_moment": "",
        "Moments.update": "X, sample_weight=None",
        "PCA": "n_components=None, *, whiten=False, whiten_eps=0.0, whiten_power=1.0, "
        "standardize=False, center=True, feature_weight=None, missing='raise', missing_values=nan, "
        "device=None, copy=True, svd_solver='auto', tol=0.0, "
        "iterated_power='auto', n_oversamples=10, power_iteration_normalizer='auto', "
        "random_state=None",
        "PCA.as_affine": "",
        "PCA.components_": None,
        "PCA.compute_contributions": "X",
        "PCA.compute_control_limits": "alpha=0.05",
        "PCA.compute_squared_cosines": "X",
        "PCA.compute_squared_prediction_error": "X",
        "PCA.explained_variance_": None,
        "PCA.explained_variance_ratio_": None,
        "PCA.feature_names_in_": None,
        "PCA.fit": "X, y=None, sample_weight=None",
        "PCA.fit_transform": "X, y=None, sample_weight=None",
        "PCA.from_components": "components, mean=None, explained_variance=None, *, scale=None",
        "PCA.from_sklearn": "fitted",
        "PCA.get_covariance": "",
        "PCA.get_precision": "",
        "PCA.hotelling_t2": "X",
        "PCA.impute_missing": "X",
        "PCA.inverse_transform": "X",
        "PCA.loadings_": None,
        "PCA.mean_": None,
        "PCA.n_components_": None,
        "PCA.n_features_in_": None,
        "PCA.n_iter_": None,
        "PCA.n_samples_": None,
        "PCA.n_samples_seen_": None,
        "PCA.noise_variance_": None,
        "PCA.partial_fit": "X, y=None, sample_weight=None",
        "PCA.rank_": None,
        "PCA.reconstruction_error": "X",
        "PCA.rotate_loadings": "method='varimax'",
        "PCA.save": "path",
        "PCA.scale_": None,
        "PCA.score": "X, y=None",
        "PCA.score_samples": "X",
        "PCA.set_fit_request": "*, sample_weight='$UNCHANGED$'",
        "PCA.set_partial_fit_request": "*, sample_weight='$UNCHANGED$'",
        "PCA.singular_values_": None,
        "PCA.solver_": None,
        "PCA.summary": "",
        "PCA.to_faiss": "random_rotation=False, seed=0",
        "PCA.to_sklearn": "",
        "PCA.transform": "X",
        "PCA.truncate": "n_components",
    },
    "eigenspan.anndata": {
        "compute_pca": "adata, n_comps=50, *, layer=None, mask_var=None, **options"
    },
    "eigenspan.xarray": {
        "compute_pca": "data, n_components, *, sample_dim='time', feature_weight=None, **options"
    },
    "eigenspan.distributed": {"all_reduce": "moments, group=None"},
    "eigenspan.nn": {
        "Decomposition": "scores, components, variances, mean",
        "Decomposition.components": None,
        "Decomposition.mean": None,
        "Decomposition.scores": None,
        "Decomposition.variances": None,
        "pca": "x, n_components=None, *, mask=None",
        "PCA": "n_components=None, *, in_features=None, whiten=False, whiten_eps=0.0, "
        "whiten_power=1.0, standardize=False, center=True, device=None",
        "PCA.components_": None,
        "PCA.explained_variance_": None,
        "PCA.explained_variance_ratio_": None,
        "PCA.fit": "x, *, sample_weight=None",
        "PCA.forward": "x",
        "PCA.from_estimator": "estimator",
        "PCA.inverse": "scores",
        "PCA.load": "path",
        "PCA.mean_": None,
        "PCA.n_components_": None,
        "PCA.partial_fit": "x, *, sample_weight=None",
        "PCA.rank_": None,
        "PCA.save": "path",
        "PCA.scale_": None,
        "PCA.to_estimator": "",
        "PCA.to_linear": "",
        "Whitening": "num_features, *, momentum=0.1, eps=1e-05, process_group=None",
        "Whitening.forward": "x",
        "Whitening.reset_running_stats": "",
        "Whitening.to_linear": "",
    },
    "eigenspan.plot": {
        "axes": "pca, X=None, color=None, *, deviations=2.0, ax=None, **marker_options",
        "biplot": "pca, X=None, color=None, *, components=(0, 1), features=12, names=None, "
        "legend=True, labels=None, ellipses=False, ax=None, **marker_options",
        "correlation_circle": "pca, *, components=(0, 1), features=12, names=None, ax=None",
        "loadings": "pca, positions=None, *, components=None, ax=None, **line_options",
        "rgb": "tokens, grid=None, *, pca=None, mask=None, ax=None",
        "scores": "pca, X, color=None, *, components=(0, 1), color_title=None, labels=None, "
        "ellipses=False, ax=None, **marker_options",
        "scree": "pca, *, ax=None",
    },
}


def format_parameters(member):
    if not callable(member):
        return None
    parameters = inspect.signature(member).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))[1:-1]


def list_public_members(module):
    """Names and objects, without the overrides of torch's Module methods."""
    for name in module.__all__:
        member = getattr(module, name)
        yield name, member
        if inspect.isclass(member):
            torch_bases = [base for base in member.__mro__ if base.__module__.startswith("torch")]
            for attribute in vars(member):
                overrides = any(hasattr(base, attribute) for base in torch_bases)
                if attribute == "forward" or not (attribute.startswith("_") or overrides):
                    yield f"{name}.{attribute}", getattr(member, attribute)


@pytest.mark.parametrize("module_name", PUBLIC_API)
def test_names_and_signatures(module_name):
    members = list_public_members(importlib.import_module(module_name))
    actual = {name: format_parameters(member) for name, member in members}
    assert actual == PUBLIC_API[module_name]
