"""Published results, from public data sets."""

import numpy as np
import pytest

from ..reference import get_shared_file
from .helpers import assert_variances

BEER = ["--columns", "Temperatura Maxima (C)", "Consumo de cerveja (litros)"]


@pytest.mark.parametrize(
    "arguments", [["beer_dataset.csv"], ["Consumo_cerveja.csv", "--decimal", ",."]]
)
def test_beer(run, arguments):
    actual = run.fit(get_shared_file(arguments[0]), *arguments[1:], *BEER)
    np.testing.assert_allclose(actual["explained_variance"], [31.20734501, 6.78475896], atol=1e-8)
    np.testing.assert_allclose(actual["components"][0], [0.69671139, 0.71735154], atol=1e-8)


def test_mixed_decimal_marks_are_rejected_with_a_working_option(run):
    for options in [], ["--decimal", "."], ["--decimal", ","]:
        message = run.get_error("fit", get_shared_file("Consumo_cerveja.csv"), *options)
        assert "--decimal ,." in message
    assert "'25.461'" in run.get_error("fit", get_shared_file("Consumo_cerveja.csv"))


def test_usarrests(run):
    for options, deviations in (
        ([], [83.732400, 14.212402, 6.489426, 2.482790]),
        (["--standardize"], [1.5748783, 0.9948694, 0.5971291, 0.4164494]),
    ):
        actual = run.fit(get_shared_file("USArrests.csv"), *options)
        np.testing.assert_allclose(np.sqrt(actual["explained_variance"]), deviations, rtol=3e-7)


@pytest.mark.parametrize("choice", [["--exclude", "Rank,Points"], ["--columns", "100m:1500m"]])
def test_decathlon(run, choice):
    actual = run.fit(get_shared_file("data_PCA_Decathlon.csv"), "--standardize", "-k", 4, *choice)
    expected = [3.2719055, 1.7371310, 1.4049167, 1.0568504]
    np.testing.assert_allclose(actual["explained_variance"], expected, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "sep"),
    [("BostonHousing.csv", ","), ("penguins.csv", ","), ("winequality-red.csv", ";")],
)
def test_the_other_public_files_read_as_in_pandas(run, name, sep):
    pd = pytest.importorskip("pandas")
    expected = pd.read_csv(get_shared_file(name), sep=sep).select_dtypes("number").dropna()
    actual = run.fit(get_shared_file(name))
    assert actual["feature_names_in"] == list(expected.columns)
    assert_variances(actual, expected, rtol=1e-6)
