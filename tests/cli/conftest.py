import csv
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from deepshap.cli import run_command

COLOURS = ("red", "green", "blue")
PREPROCESSING = "--size 16 --mean 0.5 --std 0.5"
MODEL = f"--model models.py:create_colour_model {PREPROCESSING} --labels labels.txt"


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def write_colour_image(path, colour, seed=0):
    """Write a noisy image in which one colour channel is the brightest."""
    pixels = np.random.default_rng(seed).integers(0, 100, (24, 32, 3), np.uint8)
    pixels[..., COLOURS.index(colour)] += 130
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "PNG")


def add_images(count):
    for index in range(count):
        colour = COLOURS[index % 3]
        write_colour_image(f"photos/{colour}/more{index}.png", colour, seed=10 + index)


def read_summary(out="out"):
    with Path(out, "summary.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["file"]: row for row in csv.DictReader(file)}


def read_files(directory, pattern="*"):
    files = (path for path in Path(directory).rglob(pattern) if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def create_user_directory(directory):
    """Write a user's models, labels, and images by class, of which one is mislabelled."""
    shutil.copy(Path(__file__).with_name("models.py"), directory)
    (directory / "labels.txt").write_text("\n".join(COLOURS))
    for seed, colour in enumerate(COLOURS):
        write_colour_image(directory / "photos" / colour / "a.png", colour, seed)
    write_colour_image(directory / "photos/red/misfiled.png", "blue", 3)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """A function that runs a command line, without the word `deepshap`, in a user's directory."""
    create_user_directory(tmp_path)
    monkeypatch.chdir(tmp_path)

    def run_line(line):
        return CommandResult(run_command(shlex.split(line)), *capsys.readouterr())

    return run_line


@pytest.fixture
def explain(command):
    return lambda arguments="photos", model=MODEL: command(f"explain --out out {model} {arguments}")


@pytest.fixture
def audit(command):
    return lambda arguments="photos", model=MODEL: command(f"audit --out out {model} {arguments}")
