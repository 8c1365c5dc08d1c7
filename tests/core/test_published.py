"""Published results on public data."""

import pandas as pd
from numpy.testing import assert_allclose
from sklearn.preprocessing import StandardScaler

from eigenspan import PCA, covariance

from ..libraries import to_numpy
from ..reference import get_shared_file


def close(actual, expected, backend):
    assert_allclose(to_numpy(actual), expected, rtol=3e-7 if backend.has_float64 else 1e-5)


def test_sao_paulo_beer(backend):
    X = backend.array(pd.read_csv(get_shared_file("beer_dataset.csv")).iloc[:, [3, 6]].to_numpy())
    close(covariance(X), [[18.63964745, 12.20609082], [12.20609082, 19.35245652]], backend)
    pca = PCA().fit(X)
    close(pca.explained_variance_, [31.20734501, 6.78475896], backend)
    close(pca.components_[0, :], [0.69671139, 0.71735154], backend)


def test_boston_housing(backend):
    columns = ["crim", "zn", "indus", "chas", "nox", "rm", "ptratio", "b", "lstat"]
    X = pd.read_csv(get_shared_file("BostonHousing.csv"))[columns].to_numpy()
    expected = [3.77954317, 1.17109261, 1.05268106, 0.77204510, 0.72703603]
    expected += [0.60148570, 0.42678896, 0.28869715, 0.19845201]
    scaled = backend.array(StandardScaler().fit_transform(X))
    close(PCA().fit(scaled).explained_variance_, expected, backend)
    pca = PCA(standardize=True).fit(backend.array(X))
    close(pca.explained_variance_ * 506 / 505, expected, backend)


def test_us_arrests(backend):
    X = backend.array(pd.read_csv(get_shared_file("USArrests.csv")).iloc[:, :4].to_numpy())
    plain, scaled = (
        PCA(standardize=flag).fit(X).explained_variance_ ** 0.5 for flag in (False, True)
    )
    close(plain, [83.732400, 14.212402, 6.489426, 2.482790], backend)
    close(scaled, [1.5748783, 0.9948694, 0.5971291, 0.4164494], backend)
