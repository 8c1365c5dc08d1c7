"""A sweep of rows, columns, components and spectra, against the fastest exact peer."""

import itertools
from functools import partial

from ..data import generate_power_law
from ..harness import EXACT
from ..peers import create_fit_case

ROWS = (300, 3000, 30_000)
COLUMNS = (100, 600, 2500)
COMPONENTS = (5, 60)
# Variances fall as rank ** -decay.
SPECTRA = {"steep": 2, "flat": 0}


def format_name(spectrum, k, rows, columns):
    return f"{spectrum}, k={k}, {rows} × {columns}"


def _compare_fits(settings, spectrum, k, rows, columns):
    X = generate_power_law(settings.rows(rows), settings.columns(columns), SPECTRA[spectrum])
    return create_fit_case(X, k, 1, against=EXACT, every_peer=False)


def list_cases(settings):
    sizes = (ROWS[:1], COLUMNS[:2]) if settings.small else (ROWS, COLUMNS)
    for cell in itertools.product(SPECTRA, COMPONENTS, *sizes):
        yield format_name(*cell), partial(_compare_fits, settings, *cell)
