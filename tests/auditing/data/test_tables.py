import csv
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from deepshap import DeepShapError
from tests.auditing.data.helpers import create_files, load_all, resolve_classes

TABLE = "path,label,site\nimages/a.png,cat,Zürich\nimages/b.png,dog,\n"
EXPECTED = {
    "images/a.png": (Path("data/images/a.png"), "cat", {"site": "Zürich"}),
    "images/b.png": (Path("data/images/b.png"), "dog", {"site": ""}),
}


@pytest.fixture(autouse=True)
def image_files(empty_working_directory):
    create_files(*(f"data/images/{name}.png" for name in "abc"))


def write_table(text, encoding="utf-8"):
    Path("data/table.csv").write_bytes(text.encode(encoding))
    return "data/table.csv"


def read_rows(data, **options):
    return {name: item[:3] for name, item in load_all(data, **options).items()}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8"),
        (TABLE.replace("\n", "\r\n").replace("/", "\\"), "utf-8-sig"),
        (TABLE.replace(",", "\t"), "utf-16"),
        ("sep=;\n" + TABLE.replace(",", ";"), "utf-8"),
        ("Validation set,,\n,,\n" + TABLE + ",,\n\n", "utf-8"),
        (TABLE.replace(",", " , ").replace("path", "Image Path"), "utf-8"),
        (TABLE + TABLE, "utf-8"),
    ],
)
def test_a_table_is_read_however_it_was_saved(text, encoding):
    assert read_rows(write_table(text, encoding), group_by="Site") == EXPECTED


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(',;\t|"\n ab=é'), st.sampled_from(",;\t|"))
def test_a_cell_survives_any_delimiter(text, delimiter):
    with Path("data/table.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["note", "x"], [text, "images/a.png"]])
    (item,) = load_all("data/table.csv", image_column="x").values()
    assert item.columns == {"note": text.strip()}


def test_a_dataframe_keeps_its_columns_and_starts_at_the_working_directory():
    paths = [Path("data/images/a.png"), "data/images/b.png"]
    frame = pd.DataFrame({"scan": paths, "y": [1, None], "camera": pd.array([7, None], "Int64")})
    options = {"image_column": "scan", "label_column": "y", "group_by": ["camera"]}
    assert read_rows(frame.set_index("scan"), **options) == {
        "data/images/a.png": (paths[0], "1", {"camera": "7"}),
        "data/images/b.png": (Path(paths[1]), None, {"camera": ""}),
    }


def test_a_dataframe_may_hold_the_images_themselves():
    frame = pd.DataFrame({"image": [Image.new("RGB", (3, 2))], "label": [1], "site": ["A"]})
    (item,) = load_all(frame).values()
    assert (item.image.size, item.target, item.columns) == ((3, 2), 1, {"site": "A"})


def test_accents_match_in_either_unicode_form():
    create_files("data/é.png")
    (item,) = load_all(write_table("file\ne\u0301.png\n")).values()
    assert item.image.exists()


def test_names_never_leave_the_output_directory(tmp_path):
    create_files("other/a.png")
    table = write_table(f"file\n../other/a.png\n{tmp_path}/data/images/a.png\n")
    assert list(load_all(table)) == ["other/a.png", "data/images/a.png"]


@pytest.mark.parametrize(
    ("cells", "labels", "expected"),
    [
        (["dog", "Cat", ""], ["cat", "dog", "fox"], [(1,), (0,), None]),
        (["2", "0.0", "NA"], ["cat", "dog", "fox"], [(2,), (0,), None]),
        (["2.000e+00", "0", "-1"], None, [(2,), (0,), None]),
        (["1", "2", "3"], ["1", "2", "3"], [(0,), (1,), (2,)]),
        (["0", "1", "2"], ["1", "2", "3"], [(0,), (1,), (2,)]),
        (["none", "mild", "none"], ["none", "mild", "severe"], [(0,), (1,), (0,)]),
        (["cat", "dog", "fox"], None, [None] * 3),
    ],
)
def test_labels_are_names_or_else_indices(cells, labels, expected):
    rows = "".join(f"images/{name}.png,{cell}\n" for name, cell in zip("abc", cells, strict=True))
    assert resolve_classes(write_table("image,label\n" + rows), 3, labels)[1] == expected


def test_a_table_without_a_known_label_column_asks_for_it():
    resolver, _ = resolve_classes(write_table(TABLE.replace("label", "diagnosis")), 2)
    assert resolver.expects_classes and "label_column=" in resolver.missing_reason


def test_true_and_false_are_the_classes_of_one_output():
    table = write_table("image,label\nimages/a.png,TRUE\nimages/b.png,False\nimages/c.png,\n")
    assert resolve_classes(table, 1)[1] == [(1,), (0,), None]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TABLE.replace("path", "scan"), {}, "Set image_column= to one of: scan, label, site"),
        (TABLE, {"group_by": "camera"}, "not a column of .* path, label, site"),
        (TABLE, {"label_column": "y"}, 'label_column="y" is not a column'),
        (TABLE.replace(".png", ""), {}, "no file in the column 'path'"),
        (TABLE + ",cat,A\n", {}, "line 4 of .* has no value"),
        (TABLE + "images/c.png,cat,A,B\n", {}, "line 4 of .* has 4 cells"),
        (TABLE + "images/a.png,dog,Zürich\n", {}, "line 4 of .* repeats images/a.png"),
        (TABLE + 'images/c.png,cat,"A\n', {}, "cannot read"),
        (TABLE.replace("site", "label"), {}, "several columns named 'label'"),
        (TABLE.replace("dog", "dgo"), {}, "'dgo', which is not one of the model's 2 labels"),
        ("path,label\n", {}, "has no rows"),
        ("", {}, "it is empty"),
    ],
)
def test_a_malformed_table_is_refused(text, options, message):
    with pytest.raises(DeepShapError, match=message):
        resolve_classes(write_table(text), 2, ["cat", "dog"], **options)


def test_a_legacy_encoding_is_not_guessed():
    with pytest.raises(DeepShapError, match=r"line 2 of .* UTF-8"):
        load_all(write_table(TABLE, "cp1252"))


def test_group_values_that_look_the_same_are_one_group():
    create_files("a.jpg", "b.jpg", "c.jpg")
    rows = [
        "file,site",
        "a.jpg,Gen\xe8ve Nord",
        "b.jpg,Gene\u0300ve Nord",
        "c.jpg,Gen\xe8ve\xa0Nord",
    ]
    Path("table.csv").write_text("\n".join(rows), "utf-8")
    samples = load_all("table.csv", group_by="site").values()
    assert {sample.columns["site"] for sample in samples} == {"Gen\xe8ve Nord"}


def test_a_row_without_a_file_adds_no_directories_to_the_other_names():
    create_files("images/a.jpg", "tables/table.csv")
    Path("tables/table.csv").write_text(f"file\n{Path('images/a.jpg').absolute()}\n/old/disk/b.jpg")
    assert list(load_all("tables/table.csv")) == ["a.jpg", "missing-1/b.jpg"]
