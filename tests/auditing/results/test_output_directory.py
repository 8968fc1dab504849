"""The output directory loses none of the user's files, and discloses nothing that it should not."""

import json
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

import deepshap
from deepshap.auditing.results.output_directory import lock_output_directory
from deepshap.auditing.results.redaction import strip_absolute_paths
from tests.cli.conftest import MODEL, add_images, read_files, read_summary, write_colour_image

RELEASED_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "output-0.2.0.zip"


@pytest.mark.parametrize("name", ["red/a.png.png", "red/a.png.npz"])
def test_a_users_file_with_the_name_of_a_result_is_kept(command, name):
    write_colour_image(f"photos/{name}", "green")
    files = read_files("photos")
    for _ in range(2):
        status, _, err = command(f"explain photos {MODEL} --out photos")
        assert status == 1 and "deepshap did not write" in err
        assert files.items() <= read_files("photos").items()
        assert [file for file, row in read_summary("photos").items() if row["error"]] == [
            "red/a.png"
        ]


@pytest.mark.parametrize(
    "name", ["index.html", "summary.csv", "findings.json", "classes.csv", "groups.csv"]
)
def test_a_users_file_with_the_name_of_a_summary_is_kept(explain, name):
    Path("out").mkdir()
    Path("out", name).write_text("the user's")
    assert explain().status == 1
    assert read_files("out") == {name: b"the user's"}


@pytest.mark.parametrize("name", ["findings.json", "groups.csv"])
def test_a_users_file_beside_an_earlier_run_is_kept(explain, audit, name):
    explain()
    Path("out", name).write_text('{\n "notes": "the user\'s"\n}')
    assert audit().status == 1
    assert "the user's" in Path("out", name).read_text()


def test_a_users_image_that_replaced_a_figure_is_kept(explain):
    explain("photos/red/a.png")
    write_colour_image("out/a.png.png", "green")
    content = Path("out/a.png.png").read_bytes()
    assert "deepshap did not write" in explain("photos/red/a.png").err
    assert Path("out/a.png.png").read_bytes() == content


def test_two_runs_cannot_share_a_directory(explain):
    with lock_output_directory(Path("out")):
        assert "another run is writing" in explain().err
    assert explain().status == 0


def test_files_of_earlier_options_are_deleted(explain):
    explain("photos/red/a.png --top-k 2 --view regions")
    explain("photos/red/a.png")
    assert sorted(read_files("out", "a.png.*")) == ["a.png.npz", "a.png.png"]


def test_explain_keeps_the_findings_and_the_cache_of_an_audit(explain, audit):
    audit()
    findings = Path("out/findings.json").read_bytes()
    assert explain("photos/red/a.png").status == 0
    assert Path("out/findings.json").read_bytes() == findings
    assert "4 already done" in audit().out
    assert len(read_files("out", "thumbnails/*/*")) == 4 and Path("out/a.png.npz").exists()


def test_images_of_one_name_keep_separate_files_across_runs(explain, audit):
    for colour in ("red", "green", "red", "green"):
        explain(f"photos/{colour}/a.png")
        audit("photos/red/misfiled.png")
    targets = {
        name: deepshap.load(f"out/{name}").targets.item() for name in read_files("out", "*.npz")
    }
    assert targets == {"a.png.npz": 0, "green/a.png.npz": 1}


@pytest.mark.parametrize("arguments", ["photos", "photos --save-values"])
def test_nothing_of_a_deleted_image_remains_after_a_rerun(audit, command, arguments):
    add_images(12)
    audit(arguments)
    Path("photos/red/misfiled.png").unlink()
    audit(arguments)
    command(f"audit {arguments} {MODEL} --out fresh")
    for pattern in ("thumbnails/*/*", "*.png.*"):
        assert read_files("out", pattern).keys() == read_files("fresh", pattern).keys()
    assert [name for name, content in read_files("out").items() if b"misfiled" in content] == []


def test_explain_keeps_the_saved_values_of_a_deleted_image(explain):
    explain("photos/red/a.png")
    Path("photos/red/a.png").unlink()
    explain("photos/red/misfiled.png")
    assert sorted(read_files("out", "a.png.*")) == ["a.png.npz", "a.png.png"]


def test_a_file_managers_file_among_the_thumbnails_does_not_stop_a_rerun(explain):
    explain("photos/red/a.png")
    Path("out/deepshap-files/thumbnails/.DS_Store").touch()
    assert explain("photos/red/a.png").status == 0


def test_an_edited_record_cannot_make_a_rerun_delete_other_files(explain):
    explain("photos/red/a.png")
    with closing(sqlite3.connect("out/deepshap-files/records.sqlite")) as database, database:
        fields = json.loads(database.execute("SELECT fields FROM records").fetchone()[0])
        fields["files"] |= {"../labels.txt": 1, str(Path("models.py").resolve()): 1}
        database.execute("UPDATE records SET fields = ?", [json.dumps(fields)])
    assert "1 explained" in explain("photos/red/a.png").out
    assert Path("labels.txt").exists() and Path("models.py").exists()


def test_a_damaged_database_is_named_with_a_remedy(explain):
    explain()
    Path("out/deepshap-files/records.sqlite").write_bytes(b"damaged" * 1000)
    assert "records.sqlite: file is not a database. Delete that file" in explain().err
    Path("out/deepshap-files/records.sqlite").unlink()
    assert explain().status == 0


def test_no_file_holds_an_absolute_path(command, tmp_path):
    root = tmp_path / "Private Name" / "second part"
    shutil.copytree("photos", root / "photos")
    shutil.copy("models.py", root)
    (root / "photos/my album").mkdir()
    (root / "photos/my album/broken.jpg").write_text("not an image")
    write_colour_image(root / "refs/one.png", "green")
    (root / "masks/red").mkdir(parents=True)
    (root / "masks/red/misfiled.png").write_text("not a mask")
    model = MODEL.replace(
        "models.py:create_colour_model", f"'{root}/models.py:create_colour_model'"
    )
    paths = f"'{root}/photos' --references '{root}/refs' --masks '{root}/masks'"
    assert str(root) in command(f"audit {paths} {model} --save-values --out '{root}/out'").err
    rows = read_summary(root / "out")
    assert "my album/broken.jpg" in rows["my album/broken.jpg"]["error"]
    assert rows["red/misfiled.png"]["mask_error"]
    secrets = [
        word.encode(code) for word in ("Private", "second part") for code in ("utf-8", "utf-32-le")
    ]
    files = read_files(root / "out")
    assert [name for name in files if any(secret in files[name] for secret in secrets)] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cannot read {0}/a b/c d.png: it is empty", "cannot read c d.png: it is empty"),
        ("net ({0}/a b/w.pt) and '{0}/x.py'", "net (w.pt) and 'x.py'"),
        ("in /absent/directory/a.png or val/a.png", "in a.png or val/a.png"),
        ("1 / 2 and 3/4", "1 / 2 and 3/4"),
    ],
)
def test_absolute_paths_are_shortened_to_their_last_component(tmp_path, text, expected):
    (tmp_path / "a b").mkdir()
    assert strip_absolute_paths(text.format(tmp_path)) == expected


def test_the_directory_of_version_0_2_0_loses_no_saved_file(explain, audit):
    """The fixture is part of what `deepshap audit photos/red` wrote in that version."""
    with zipfile.ZipFile(RELEASED_DIRECTORY) as archive:
        archive.extractall("out")
    saved_files = read_files("out", "*.png.*")
    assert audit("photos/red --findings out/findings.json").status == 0
    assert explain("photos/green/a.png").status == 0  # another image with the name a.png
    assert len(saved_files) == 2 and saved_files.items() <= read_files("out").items()
    assert not Path("out/deepshap-files/previews").exists()
