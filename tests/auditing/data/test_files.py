from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from deepshap import DeepShapError
from tests.auditing.data.helpers import create_files, load_all

NAMES = ["blue/a.png", "red/a.png", "red/b.png"]


@pytest.fixture(autouse=True)
def image_directory(empty_working_directory):
    create_files(*(f"val/{name}" for name in NAMES))


def test_names_are_relative_paths_without_hidden_and_other_files():
    create_files("val/.DS_Store", "val/red/._a.png", "val/notes.txt")
    assert {name: item.image for name, item in load_all("val").items()} == {
        name: Path("val", name) for name in NAMES
    }


def test_a_pattern_is_expanded_unless_a_file_has_that_name():
    assert list(load_all("**/a.png")) == NAMES[:2]
    create_files("val/red/[a].png")
    assert list(load_all("val/red/[a].png")) == ["[a].png"]


def test_equal_names_from_two_arguments_stay_distinct_and_repeats_count_once():
    assert list(load_all(["val/red/a.png", "val/blue", "val/red/a.png"])) == NAMES[1::-1]


def test_heatmaps_written_by_deepshap_are_not_inputs():
    header = PngImagePlugin.PngInfo()
    header.add_text("Software", "deepshap")
    Image.new("RGB", (4, 4)).save("val/red/a.png.png", pnginfo=header)
    assert list(load_all("val")) == NAMES


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("missing", {}, "missing does not exist"),
        ("val", {"group_by": "site"}, "val is not a table"),
        (["val", "a.csv"], {}, "Pass it alone"),
        (3, {}, "data is a int"),
        ([], {}, "no items"),
        ({"train": [], "test": []}, {}, "keys train, test"),
    ],
)
def test_unusable_data_is_refused(data, options, message):
    with pytest.raises(DeepShapError, match=message):
        load_all(data, **options)
