"""The argument parser."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from .._options import parse_rule
from .._utils import print_note

_FILES = "delimited text, .xlsx, Parquet, .npy, .safetensors or .h5ad"
_SCORES = "write every row's labels and scores: .csv, .tsv, .parquet or .npy"
_NAMES = "names or FIRST:LAST ranges, separated by spaces or commas"
_NAME_LIST: dict[str, Any] = {"action": "extend", "nargs": "+", "default": [], "metavar": "NAME"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_note(f"Error: {message}. See {self.prog} --help.")
        self.exit(2)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser("eigenspan", description="Exact PCA of tables and arrays of any size.")
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, text: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)

    fit = add_command("fit", "Fit the rows of the files, and print a summary.")
    add = fit.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help=_FILES)
    add("-k", type=_parse_k, help="components to keep: N, a variance fraction, kaiser or mle")
    add("--standardize", action="store_true", help="scale each column to unit variance")
    add("--whiten", action="store_true", help="scale the scores to unit variance")
    add("--impute", choices=["mean", "iterative"], help="fit the rows with missing values too")
    add("--columns", **_NAME_LIST, help=f"use only these: {_NAMES}")
    add("--color", metavar="COLUMN", help="a label that colors the plot")
    add("--save", type=Path, metavar="MODEL", help="write the model")
    add("--scores", type=Path, metavar="OUT", help=_SCORES)
    add("--loadings", type=Path, metavar="OUT", help="write each feature's loadings, likewise")
    add("--plot", type=Path, metavar="OUT.png", help="draw scree, scores and biplot")

    transform = add_command("transform", "Write the scores of a file.")
    show = add_command("show", "Print the summary of a saved model.")
    for command in transform, show:
        command.add_argument("model", type=Path, metavar="MODEL", help="written by fit --save")
    transform.add_argument("file", type=Path, metavar="FILE", help=_FILES)
    transform.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help=_SCORES)
    for command in fit, show:
        command.add_argument("--json", action="store_true", help="print the attributes as JSON")
    _add_input_options(fit)
    _add_input_options(transform)
    return parser


def _add_input_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--exclude", **_NAME_LIST, help=f"keep these as labels: {_NAMES}")
    parser.add_argument("--device", help="where to compute: cpu, cuda, cuda:N or auto")
    add = parser.add_argument_group("reading files").add_argument
    add("--transpose", action="store_true", help="the file has one row for each feature")
    parse_separator = partial(_parse_character, keywords=("whitespace", "aligned"))
    add("--sep", type=parse_separator, help="a character, \\t, whitespace or aligned")
    add("--decimal", choices=[".", ",", ",.", ".,"], metavar="CHAR", help="'.', ',' or both: ',.'")
    add("--thousands", choices=[*",.' "], metavar="CHAR", help="the thousands separator")
    add("--missing", action="append", default=[], metavar="TEXT", help="a missing-value marker")
    add("--comment", type=_parse_character, metavar="CHAR", help="what starts a comment")
    add("--skip", type=_parse_int, metavar="N", help="lines above the header")
    add("--header", type=_parse_int, metavar="N", help="header rows: 0, 1, 2 with units")
    add("--rows", type=partial(_parse_int, minimum=1), metavar="N", help="read only N rows")
    add("--encoding", metavar="NAME", help="the text's encoding, such as cp1251")
    add("--sheet", metavar="NAME", help="which sheet of a workbook")
    add("--tensor", metavar="NAME", help="which tensor of a .safetensors file")


def _parse_k(text: str) -> Any:
    try:
        number = text if text.isalpha() else int(text) if text.isdigit() else float(text)
        return parse_rule(number or -1)
    except ValueError:
        expected = "an integer >= 1, a fraction below 1, kaiser or mle"
        raise argparse.ArgumentTypeError(f"expected {expected}, but got {text!r}") from None


def _parse_character(text: str, keywords: tuple[str, ...] = ()) -> str:
    text = "\t" if text in ("\\t", "tab") else text
    if text not in keywords and (len(text) != 1 or not text.isascii() or text in '"\r\n'):
        raise argparse.ArgumentTypeError(f"expected one character such as ';', but got {text!r}")
    return text


def _parse_int(text: str, minimum: int = 0) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"expected an integer >= {minimum}, but got {text!r}")
    return int(text)
