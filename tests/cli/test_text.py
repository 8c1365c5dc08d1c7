"""Text tables as people save them: the same result, or an error that names a working option."""

import gzip
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from .helpers import X, assert_variances, generate_normal, read_csv, write_csv, write_text

VALUES = [
    [1.5, 2000, 3.25],
    [2.5, 1700, -1.75],
    [4.25, 3100, 0.5],
    [3.75, 900, 2.25],
    [0.5, 12500, 8.5],
]
LINES = ["a,b,c", *(",".join(map(str, row)) for row in VALUES)]
CLEAN = "\n".join(LINES) + "\n"
BODY = CLEAN.partition("\n")[2]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def add_row_numbers(header, sep=",", first=0):
    rows = (f"{i},{line}" for i, line in enumerate(LINES[1:], first))
    return "\n".join([header, *rows]).replace(",", sep)


def format_rows(template):
    return "".join(template.format(*row) + "\n" for row in VALUES)


EQUIVALENT = {
    "semicolons": (CLEAN.replace(",", ";"), ""),
    "tabs": (CLEAN.replace(",", "\t"), ""),
    "spaces": (CLEAN.replace(",", " "), ""),
    "padding": (CLEAN.replace(",", " , "), ""),
    "windows": ("\ufeff" + CLEAN.replace("\n", "\r\n"), ""),
    "quoted": ("\n".join('"' + line.replace(",", '","') + '"' for line in LINES), ""),
    "typographic minus": (CLEAN.replace("-", "−"), ""),
    "empty rows": ("\n" + CLEAN.replace("\n", "\n,,\n \n\n"), ""),
    "trailing commas": (CLEAN.replace("\n", ",\n"), ""),
    "title": ("Survey; of 2024\n\n" + CLEAN, "above the table: 'Survey; of 2024'"),
    "padded title": ("Survey,,\n,,\n" + CLEAN, "above the table"),
    "title with a comma": ("Survey, second round\nYear,2024\n" + CLEAN, "skipped 2 row"),
    "sep line": ("sep=,\n" + CLEAN, "above the table"),
    "no header": (BODY, "read the first row as data"),
    "pandas numbered header": ("0,1,2\n" + BODY, "0, 1, 2"),
    "pandas index": (add_row_numbers(",a,b,c"), "index (row index)"),
    "index read back": (add_row_numbers("Unnamed: 0,a,b,c"), "(row index)"),
    "named counter": (add_row_numbers("Id,a,b,c", first=1), "Id (row index)"),
    "R row names": (add_row_numbers("a,b,c", "\t", 1), "(row index)"),
    "day numbers": (add_row_numbers("date,a,b,c", first=45000), "date (date)"),
    "day numbers in Portuguese": (add_row_numbers("Data,a,b,c", first=45000), "Data (date)"),
    "units as dashes": ("a,b,c\n-,-,-\n" + BODY, "a row of units"),
    "repeated names": ("a,a,A\n" + BODY, "a, a_2, A"),
    "decimal commas": (EUROPEAN, "separator ';', decimal mark ','"),
    "tabs and decimal commas": (EUROPEAN.replace(";", "\t"), "decimal mark ','"),
    "spaces and decimal commas": (EUROPEAN.replace(";", " "), "decimal mark ','"),
    "headerless spaces and decimal commas": (
        format_rows("x {:.2f} {:.1f} {:.2f}").replace(".", ","),
        "separator ' '",
    ),
    "quoted decimal commas": (re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN), "decimal mark ','"),
    "headerless decimal commas": (EUROPEAN.partition("\n")[2], "no header"),
    "thousands": (CLEAN.replace("12500", '"12,500"'), "',' as a thousands separator"),
    "spaced thousands": (CLEAN.replace("12500", "12\u202f500"), "' ' as a thousands"),
    "swiss thousands": (CLEAN.replace("12500", "12’500"), "thousands separator"),
    "european thousands": (EUROPEAN.replace("2000", "2.000"), "'.' as a thousands"),
    "european thousands and decimals": (EUROPEAN.replace("2000", "2.000,0"), "'.' as a thousands"),
    "fixed precision": (format_rows("{:.3f}\t{:.3f}\t{:.3f}"), "no header"),
    "aligned": ("    a       b      c\n" + format_rows("{:5} {:7} {:6}"), "'whitespace'"),
    "aligned with spaces in cells": (
        "the city  a a  b b  c c\n" + format_rows("New Town of X  {:5}  {:7}  {:6}"),
        "a a, b b, c c",
    ),
    "trailing spaces": (CLEAN.replace(",", " ").replace("\n", " \n", 3), "a, b, c"),
    "padded quotes": ("n, a, b, c\n" + format_rows('"x, y" , {}, {}, {}'), "n (text)"),
    "inch marks": ("n,a,b,c\n" + format_rows('5" nail,{},{},{}'), "n (text)"),
    "units": ("a,b,c\nm,kg,s\n" + BODY, "a row of units: 'm, kg, s'"),
    "group names": ("size,size,mass\n" + CLEAN, "Columns used (3): a, b, c"),
    "comment": (CLEAN.replace("4.25", "# checked\n4.25"), "comment lines"),
    "comments above": ("# made by X, in 2024, here\n# b\n" + CLEAN, "Columns used (3): a, b, c"),
    "savetxt header": ("# " + CLEAN.replace(",", " "), "Columns used (3): a, b, c"),
    "savetxt comma header": ("# " + CLEAN, "Columns used (3): a, b, c"),
    "savetxt comment": ("# from the second run\n" + BODY.replace(",", " "), "no header"),
    "years as names": ("2021,2022,2023\n" + BODY, "2021, 2022, 2023"),
    "wavelengths as names": ("n,90000.5,90002,90007\n" + format_rows("x,{},{},{}"), "90002"),
    "R row names and commas": ('"a","b","c"\n' + format_rows('"7",{},{},{}'), "index (row index)"),
    "headerless counter": (add_row_numbers("", first=1).lstrip(), "x0 (row index)"),
    "underscore labels": ("n,a,b,c\n" + format_rows("2021_03,{},{},{}"), "n (text)"),
    "cp1252": (CLEAN.replace("a", "é€").encode("cp1252"), "é€, b, c"),
    "utf-16": (CLEAN.replace("a", "é").encode("utf-16"), "é, b, c"),
    "utf-16 without a BOM": (CLEAN.encode("utf-16-le"), "a, b, c"),
    "mixed line ends": (CLEAN.replace("\n", "\r\n", 2), ""),
    "CR line ends": (CLEAN.replace("\n", "\r"), ""),
    "empty column": (CLEAN.replace("\n", ",\n").replace("c,", "c,d"), "d (empty)"),
}


@pytest.mark.parametrize("name", EQUIVALENT)
def test_equivalent_file_gives_the_same_result(run, name):
    text, note = EQUIVALENT[name]
    actual = run.fit(write_text(text))
    assert_variances(actual, VALUES, 1e-7)
    assert note in actual["notes"]


# The text, what the message must name, and the options that it must offer and that must help.
REJECTED = {
    "ambiguous point": (
        "a;b;c\n15e-1;2.000;325e-2\n25e-1;1.700;-175e-2\n425e-2;3.100;5e-1\n"
        "375e-2;900;225e-2\n5e-1;12.500;85e-1\n",
        "'2.000', where '.' is ambiguous",
        "--thousands .",
    ),
    "mixed decimal marks": (EUROPEAN.replace("4,25", "4.25"), "row 3", "--decimal ,."),
    "stray word": (CLEAN + "1,oops,2\n", "row 6: column 'b' holds 'oops'", "--missing=oops"),
    "two rows of units": ("a,b,c\nm,kg,s\nft,lb,h\n" + BODY, "units", "--header 3"),
    "footnote": (CLEAN + "Source: us; them\n", "'Source: us; them'", "--rows 5"),
    "padded footnote": (CLEAN + "Source: us,,\n", "'Source: us'", "--rows 5"),
    "totals": (CLEAN + "12.5,20200,12.75\n", "total", "--rows 5"),
    "commented row": (CLEAN.replace("4.25", "#1,2,3\n4.25"), "row 3", "--comment '#'"),
    "names or data": ("1,2,3\n" + BODY, "names or data", "--header 1"),
}


@pytest.mark.parametrize("name", REJECTED)
def test_error_names_a_working_option(run, name):
    text, cause, options = REJECTED[name]
    message = run.get_error("fit", write_text(text))
    assert cause in message and options in message
    assert_variances(run.fit("t.csv", *shlex.split(options)), VALUES, 1e-7)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (CLEAN + "1,2,5,3\n", [], "row 6: '1, 2, 5, 3' does not have the table's 3 cells"),
        (CLEAN + "1,2", [], "row 6: '1, 2' does not have"),
        (CLEAN.replace("2.5,", '"2.5,'), [], "quotation mark"),
        ('n,a\n"two\nlines",1\nb,2\nc,4\n"open,3\ne,5\n', [], "quotation mark"),
        ("a,b\n$1.50,1\n$2.25,3\n$4,2\n", [], "column 'a' holds '$1.50'"),
        ("a,b\n10%,1\n25%,3\n4%,2\n", [], "column 'a' holds '10%'"),
        ("a,b\n10 kg,1\n25 kg,3\n4 kg,2\n", [], "column 'a' holds '10 kg'"),
        (CLEAN + "1,inf,2\n", [], "holds 'inf'"),
        (EUROPEAN, ["--decimal", "."], "holds '1,5'"),
        (EUROPEAN.replace("2000", "2.00"), ["--decimal", ","], "holds '2.00'"),
        (CLEAN.replace("900", "2021_03"), [], "holds '2021_03'"),
        (CLEAN.replace("900", "+-5"), [], "holds '+-5'"),
        (CLEAN.replace("900", "0x10"), [], "holds '0x10'"),
        (CLEAN.replace("900", '9"0"0'), [], "row 4"),
        (CLEAN + "1,500,2,\n", [], "row 6: '1, 500, 2' does not have"),
        ("a,b\n1,5,2\n2,5,7\n3,25,1\n", [], "does not have the table's 2 cells"),
        ('a,b\n"1,250",2\n980,7\n"3,100",1\n', [], "ambiguous"),
        ("a\tb\n1.250\t2\n980\t7\n3.100\t1\n", [], "ambiguous"),
        ('a,b\n"27,3",25.461\n"24,82",28.972\n"22,4",30.814\n', [], "ambiguous"),
        ("n,a,b\n#1,1,2\n#2,5,3\n#3,4\n#4,7,1\n", [], "row 3"),
        ("", [], "no rows"),
        (CLEAN.replace("900", '"9,00"'), ["--thousands", ","], "holds '9,00'"),
        ("a,b,c\n", [], "no rows below the header"),
        ("\n\n", [], "no rows"),
        ("a,b\n1,\n,2\n3,\n", [], "found 0. Pass --impute"),
    ],
)
def test_error_names_the_cause(run, text, options, cause):
    assert cause in run.get_error("fit", write_text(text), *options)


def test_skip_sep_and_compression(run):
    Path("t.csv.gz").write_bytes(
        gzip.compress(("x,y,z\n1,2,3\n" + CLEAN.replace(",", ":")).encode())
    )
    assert_variances(run.fit("t.csv.gz", "--skip", 2, "--sep", ":"), VALUES, 1e-7)


LONG = (generate_normal(150_000, 2) * [900, 30]).round().astype(int)
LONG_LINES = [f"{a},{b},x" for a, b in LONG.tolist()]


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    """Make a long file span several blocks."""
    monkeypatch.setattr("eigenspan.cli.text.BLOCK_BYTES", 2**17)


def write_long_file(*ending, header="a,b,tag"):
    return write_text("\n".join([header, *LONG_LINES, *ending]) + "\n")


@pytest.mark.parametrize(
    ("ending", "rows", "n_incomplete", "n_empty"),
    [
        (["0.25,1e-3,x"], [[0.25, 0.001]], 0, 0),
        (['3,4,"x, and\ny"', "5,6,x"], [[3, 4], [5, 6]], 0, 0),
        ([",,", " ", "−3, 4 ,x", '5,6,"x\ny"'], [[-3, 4], [5, 6]], 0, 1),
        (["NA,1,x", ",,x", ",,", "NA,NA,", "7,8,#x"], [[7, 8]], 3, 1),
    ],
)
def test_rows_beyond_the_sample_are_read_exactly(run, ending, rows, n_incomplete, n_empty):
    actual = run.fit(write_long_file(*ending), "--scores", "s.csv")
    values = np.vstack([LONG, rows])
    assert_variances(actual, values)
    np.testing.assert_allclose(actual["mean"], values.mean(axis=0), rtol=0, atol=1e-11)
    assert len(read_csv("s.csv")) == 1 + len(values) + n_incomplete + n_empty
    assert (f"Left out {n_incomplete} of" in actual["notes"]) == bool(n_incomplete)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1,oops,x", "row 150,001: column 'b' holds 'oops'"),
        ('"1,5",2,x', "decimal comma"),
        ("1,5,2,x", "row 150,001"),
        ("1,2,x,,,y", "row 150,001"),
        ("1,2", "row 150,001"),
        ('1,2,"x', "quotation mark"),
        ("1e999,2,x", "holds '1e999'"),
    ],
)
def test_invalid_row_beyond_the_sample_is_reported(run, line, cause):
    assert cause in run.get_error("fit", write_long_file(line, "3,4,x"))


def test_a_long_file_with_a_title_or_a_numbered_header(run):
    for header in "Title\n\na,b,tag", "\n\n0,1,2", ",,\n0,1,2", "0,1,2":
        assert_variances(run.fit(write_long_file(header=header)), LONG)


@pytest.mark.parametrize("start", ["", "offline"])
def test_column_whose_numbers_start_beyond_the_sample(run, start):
    rows = [f"{a},{start if i < 5000 else b}" for i, (a, b) in enumerate(LONG[:20_000].tolist())]
    write_text("\n".join(["a,b", *rows]))
    if start:
        assert "mostly numbers, but column 'b' holds 'offline'" in run.get_error("fit", "t.csv")
    assert_variances(run.fit("t.csv", "--missing", start), LONG[5000:20_000])


@pytest.mark.parametrize("column", [0, 1, 2])
@pytest.mark.parametrize("distance", [1, 10_000])
def test_two_stray_quotes_do_not_hide_the_rows_between_them(run, column, distance):
    rows = [[str(a), str(b)] for a, b in LONG[:20_000].tolist()]
    for index, row in enumerate(rows):
        row.insert(column, '"' if index in (5000, 5000 + distance) else "x")
    write_text("\n".join(["a,b,c", *map(",".join, rows)]))
    assert "quotation mark" in run.get_error("fit", "t.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_labels_survive_block_boundaries(run, monkeypatch, encoding):
    monkeypatch.setattr("eigenspan.cli.text.BLOCK_BYTES", 251)
    labels = ["plain"] * 40 + [f'Zürich "{i}",\nfloor {i}' for i in range(160)]
    write_csv("t.csv", "nabc", [[label, *row] for label, row in zip(labels, X, strict=True)])
    write_text(Path("t.csv").read_bytes().decode().encode(encoding))
    assert_variances(run.fit("t.csv", "--scores", "s.csv"), X)
    assert [row[0] for row in read_csv("s.csv")[1:]] == labels


def test_explicit_encoding_with_compression(run):
    write_text(gzip.compress(CLEAN.replace("a", "Длина").encode("cp1251")), "t.csv.gz")
    assert "assumed --encoding" in run.fit("t.csv.gz")["notes"]
    assert run.fit("t.csv.gz", "--encoding", "cp1251")["feature_names_in"][0] == "Длина"


def test_decimal_mark_that_first_appears_beyond_the_sample(run):
    text = "a;b\n" + "".join(f"{a};{b}\n" for a, b in LONG[:30_000].tolist())
    assert_variances(run.fit(write_text(text + "1,5;2\n")), [*LONG[:30_000], [1.5, 2]])
    assert "ambiguous" in run.get_error("fit", write_text(text + "1.500;2\n"))
    assert_variances(run.fit("t.csv", "--decimal", "."), [*LONG[:30_000], [1.5, 2]])


@pytest.mark.parametrize(
    "text",
    [
        "cat,0,1\ndog,3,4\nfox,2,7\nowl,5,1\n",
        "cat,0,1\ndog,0.5,1.5\nfox,0.25,0.75\nowl,1.5,0.1\n",
        "cat,0,1\ndog,30,40\ncat,32,41\ndog,31,44\n",
        "5.1,3.5,1.4,a\n4.9,3.0,1.4,a\n4.7,3.2,1.3,b\n4.6,3.1,1.5,c\n",
        "5.1,3.5,1.4\n4.9,3.0,1.4\n4.7,3.2,1.3\n4.6,3.1,1.5\n",
    ],
)
def test_first_row_of_data_is_not_a_header(run, text):
    assert run.fit(write_text(text))["n_samples"] == 4


def test_single_spaces_keep_an_empty_cell(run):
    text = CLEAN.replace("4.25", "7,,8\n4.25").replace(",", " ")
    actual = run.fit(write_text(text))
    assert_variances(actual, VALUES, 1e-7)
    assert "Left out 1 of 6" in actual["notes"]
