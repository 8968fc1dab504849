import csv
import io
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchvision.datasets.folder import find_classes

from deepshap import DeepShapError
from deepshap.models.label_files import read_labels

NAMES = ("tabby, tabby cat", "Möwe", '12" single', "007")
TEXT = "\n".join(NAMES)


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n") + "\r\n\r\n \r\n",
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", " \t\n\n"),
        unicodedata.normalize("NFD", TEXT),
        '"tabby, tabby cat"\nMöwe\n"12"" single"\n007\n',  # a spreadsheet's column
    ],
)
def test_label_files_as_people_save_them(text, tmp_path):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.txt") == NAMES


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32"])
def test_other_unicode_encodings_are_read(encoding, tmp_path):
    (tmp_path / "labels.txt").write_bytes(TEXT.encode(encoding))
    assert read_labels(tmp_path / "labels.txt") == NAMES


def test_a_legacy_encoding_is_refused_not_misread(tmp_path):
    (tmp_path / "labels.txt").write_bytes(TEXT.encode("cp1252"))
    with pytest.raises(DeepShapError, match=r"line 2 of .* Save it as UTF-8"):
        read_labels(tmp_path / "labels.txt")


def test_an_empty_file_is_refused(tmp_path):
    (tmp_path / "labels.txt").write_text("\n")
    with pytest.raises(DeepShapError, match="is empty"):
        read_labels(tmp_path / "labels.txt")


def test_a_dict_is_read_by_index():
    assert read_labels({1: "b", 0: "a"}) == ("a", "b")


@pytest.mark.parametrize("labels", [{"cat": 1, "dog": 2}, {1: "a"}, {"a", "b"}, 3])
def test_labels_without_an_order_are_refused(labels):
    with pytest.raises(DeepShapError, match="order"):
        read_labels(labels)


def test_class_directories_are_sorted_like_torchvisions(tmp_path):
    for name in ("dog", "Zebra", "10", "9"):
        (tmp_path / name).mkdir()
    expected = tuple(find_classes(tmp_path)[0])
    (tmp_path / ".ipynb_checkpoints").mkdir()
    (tmp_path / "notes.txt").touch()
    assert read_labels(tmp_path) == expected


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels")

    def read_text(text, name="labels.txt"):
        (directory / name).write_text(text, encoding="utf-8")
        return read_labels(directory / name)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"2{s}red fox\n0{s}cat\n1{s}dog"
            for s in (",", ", ", ";", "\t", " ", ": ", "=", ". ", " - ")
        ),
        *(f"red fox{s}2\ncat{s}0\ndog{s}1" for s in (",", "\t", ";")),
        "２,red\xa0fox\n0.00,cat\n1E+00,dog",
        'id,name\n2,"red\nfox"\n0,cat\n1,dog',
        "id,name\n2,red fox\n0,cat\n1,dog",
        "Classes, March\n\nName;Class ID;Photos\nred fox;2;10\ncat;0;30\ndog;1;20\n;;",
        ",id,name\n0,2,red fox\n1,0,cat\n2,1,dog",  # a data frame with its row numbers
        ",0\n0,cat\n1,dog\n2,red fox",
        "label,class\n2,red fox\n0,cat\n1,dog",
        "wnid,name\nn02121620,cat\nn02084071,dog\nn02119022,red fox",
        "0,cat,120\n2,red fox,7\n1,dog,80",
        "name,count\ncat,2\ndog,30\nred fox,1",
        "  0: cat\n  1: 'dog'\n  2: red fox",
        "n02121620 cat\nn02084071 dog\nn02119022 red fox",
        "2 n02119022 red fox\n0 n02121620 cat\n1 n02084071 dog",
        '["cat", "dog", "red fox"]',
        '{"red fox": 2, "cat": 0, "dog": 1}',
        "{2: 'red fox',\n 0: 'cat',\n 1: 'dog'}",
        '[{"id": 2, "name": "red fox"}, {"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}]',
        '{"model_type": "vit", "id2label": {"2": "red fox", "0": "cat", "1": "dog"}}',
        '{"2": ["n02119022", "red fox"], "0": ["n02121620", "cat"], "1": ["n02084071", "dog"]}',
    ],
)
def test_an_index_beside_a_name_gives_the_order(text, read_text):
    assert read_text(text) == ("cat", "dog", "red fox")


@given(
    st.lists(st.text('ab ,;"é', min_size=1).map("x{}y".format), min_size=2, max_size=12),
    st.sampled_from(",;\t"),
    st.booleans(),
    st.randoms(),
)
def test_a_shuffled_table_is_read_back(read_text, names, delimiter, has_header, random):
    rows = list(enumerate(names))
    random.shuffle(rows)
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("index", "name")] * has_header + rows)
    assert read_text(text.getvalue(), "labels.csv") == tuple(names)


@pytest.mark.parametrize(
    "names",
    [
        ("grade 1", "grade 0", "grade 2"),
        ("grade 0", "stage 2", "type 1"),
        ("1 mm", "0 mm", "2 mm"),
        ("1 cat", "2 dogs"),
        ("20 km", "50 km", "30 mph"),
        ("0-9", "10-19"),
        ("1", "0", "2"),
        ("cat",),
        ("label", "no label"),
    ],
)
def test_numbers_that_belong_to_the_names_stay(names, read_text):
    assert read_text("\n".join(names)) == names


def test_directory_names_that_are_numbers_are_names():
    assert read_labels({"1": 0, "10": 1, "2": 2}) == ("1", "10", "2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,name\n1,cat\n2,dog", "none as 0"),
        ("1,cat\n2,dog", "indices 0 to 1"),
        ("0,cat\n0,dog\n2,fox", "indices 0 to 2"),
        ("0,cat\ndog\n2,fox", "give every row both"),
        ("id,name\n1,cat\n,dog\n0,fox", "give every row both"),
        ("index,name", "no rows"),
        ("index,count\n0,120\n1,80", "one column of names"),
        ("index,name,count\n0,,120\n1,,80", "give every row both"),
        ("0,1,cat\n1,0,dog", "header index,name"),
        ("0,cat,pet\n1,fox,wild", "header index,name"),
        ("index,name\n0,tabby, tabby cat\n1,dog", "quote names"),
        ('{"a": 1, "b": 2}', "none as 0"),
        ('{"model_type": "vit"}', "no order"),
        ('[{"id": 0}]', "no order"),
    ],
)
def test_an_unclear_order_is_refused(text, message, read_text):
    with pytest.raises(DeepShapError, match=message):
        read_text(text)


@pytest.mark.parametrize("text", ["{", "3", "[" * 5000])
def test_json_without_names_is_refused(text, read_text):
    with pytest.raises(DeepShapError, match="list"):
        read_text(text, "labels.json")


def test_the_categories_of_places365_are_read(read_text):
    assert read_text("/b/bar 1\n/a/airfield 0") == ("/a/airfield", "/b/bar")


def create_directories(root, paths):
    for path in paths.split():
        (root / path).mkdir(parents=True)
    return root


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("train/cat train/dog val/cat test/cat", ("cat", "dog")),
        ("Training/cat Training/dog Testing/cat annotations", ("cat", "dog")),
        ("train/cat train/dog", ("cat", "dog")),
        ("bus train", ("bus", "train")),
    ],
)
def test_a_directory_of_splits_gives_the_training_classes(paths, expected, tmp_path):
    assert read_labels(create_directories(tmp_path, paths)) == expected


@pytest.mark.parametrize("paths", ["val/cat test/cat", "train val"])
def test_splits_without_training_classes_are_refused(paths, tmp_path):
    with pytest.raises(DeepShapError, match=r"splits|no subdirectories"):
        read_labels(create_directories(tmp_path, paths))
