"""Scans and multispectral files from end to end, each with a signal planted in a known region."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from torch import nn

import deepshap
from deepshap.cli import run_command
from tests.scans import PERSON_NAME, write_dicom, write_nifti

MODULE = "tests.cli.test_scan_files"
CT = {"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": 40, "WindowWidth": 400}


def build_spot_detector(convolution, pool, band_count=1, band=0):
    """Class 1 rises with whatever is brighter than 0.8 in one band."""
    model = nn.Sequential(convolution(band_count, 1, 1), nn.ReLU(), pool(1), nn.Flatten())
    model.append(nn.Linear(1, 2))
    with torch.no_grad():
        model[0].weight.zero_()[0, band] = 1
        model[0].bias.fill_(-0.8)
        model[4].weight.copy_(torch.tensor([[0], [5000]]))
        model[4].bias.copy_(torch.tensor([1, 0]))
    return model


def build_image_model():
    return build_spot_detector(nn.Conv2d, nn.AdaptiveAvgPool2d)


def build_volume_model():
    return build_spot_detector(nn.Conv3d, nn.AdaptiveAvgPool3d)


def build_band_model():
    return build_spot_detector(nn.Conv2d, nn.AdaptiveAvgPool2d, band_count=13, band=7)


def create_scan(shape, region):
    """Stored CT values: soft tissue, and bone in one region."""
    values = np.random.default_rng(0).integers(900, 1100, shape, np.uint16)
    values[region] = 1300
    return values


SQUARE, CUBE = np.s_[2:6, 9:13], np.s_[3:6, 2:6, 9:13]
SLICE, VOLUME = create_scan((16, 16), SQUARE), create_scan((12, 16, 16), CUBE)
NEGATIVE = CT | {"photometric": "MONOCHROME1", "WindowCenter": 1112}
UNITS = VOLUME.astype(np.int16) - 1024
CASES = {  # file: (its writer, the model, options, where the signal is in the input)
    "x-ray.dcm": (
        lambda path: write_dicom(path, 3200 - SLICE, **NEGATIVE),
        build_image_model,
        {},
        SQUARE,
    ),
    "frames.dcm": (
        lambda path: write_dicom(path, VOLUME, **CT),
        build_image_model,
        {"slice": 4},
        SQUARE,
    ),
    "slices.nii": (
        lambda path: write_nifti(path, UNITS.transpose(1, 2, 0)),
        build_image_model,
        {"slice": 4, "window": (40, 400)},
        SQUARE,
    ),
    "volume.dcm": (lambda path: write_dicom(path, VOLUME, **CT), build_volume_model, {}, CUBE),
    "volume.nii.gz": (
        lambda path: write_nifti(path, UNITS),
        build_volume_model,
        {"window": (-40, 560)},
        CUBE,
    ),
    "bands.tif": (
        lambda path: tifffile.imwrite(path, create_scan((13, 16, 16), np.s_[:, 2:6, 9:13])),
        build_band_model,
        {"white": 1400, "bands": (3, 2, 1)},
        SQUARE,
    ),
}


def assert_signal_is_attributed(explanation, model, region):
    assert explanation.method == "deep" and explanation.targets.item() == 1
    evidence = explanation.values[0, 0, 7 if model is build_band_model else 0]
    assert evidence[region].sum() > 0.95 * explanation.values.clamp(min=0).sum() > 0


@pytest.mark.parametrize("name", CASES)
def test_the_signal_is_found_in_python(name, tmp_path):
    write, model, options, region = CASES[name]
    write(tmp_path / name)
    size = VOLUME.shape if model is build_volume_model else 16
    classifier = deepshap.load_model(f"{MODULE}:{model.__name__}", size=size, mean=0, std=1)
    deepshap.explain(classifier, tmp_path / name, **options).save(tmp_path / "saved.npz")
    assert_signal_is_attributed(deepshap.load(tmp_path / "saved.npz"), model, region)


def run_explain(source, name, options):
    """Run `deepshap explain` on `source` with the model of the case `name`."""
    model = CASES[name][1]
    size = "12x16x16" if model is build_volume_model else "16"
    arguments = ["explain", source, "--out", "out", "--model", f"{MODULE}:{model.__name__}"]
    for key, value in {"size": size, "mean": 0, "std": 1, **options}.items():
        arguments += [f"--{key}", ",".join(map(str, np.ravel(value)))]
    return run_command(arguments)


@pytest.mark.parametrize("name", CASES)
def test_a_directory_run_finds_the_signal_and_keeps_no_patient_data(
    name, tmp_path, monkeypatch, capsys
):
    write, model, options, region = CASES[name]
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    write(Path("scans", name))
    Path("scans", f"truncated-{name}").write_bytes(Path("scans", name).read_bytes()[:-200])
    run_explain("scans", name, options)
    if name != "slices.nii":  # whose selected slice is still complete
        assert "damaged" in Path("out/summary.csv").read_text(encoding="utf-8")
    assert_signal_is_attributed(
        deepshap.load(next(Path("out").rglob(f"{name}.npz"))), model, region
    )
    contents = [path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    assert Path("out/index.html").exists()
    for content in (*contents, *map(str.encode, capsys.readouterr())):
        assert not any(
            PERSON_NAME.encode(encoding) in content for encoding in ("utf-8", "utf-32-le")
        )


@pytest.mark.parametrize(
    ("name", "options", "remedy"),
    [
        ("frames.dcm", {}, "--slice 6"),
        ("slices.nii", {"slice": 0}, "--window 40,400"),
        ("bands.tif", {}, "--white 10000"),
    ],
)
def test_an_error_names_the_missing_flag(name, options, remedy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    CASES[name][0](Path(name))
    assert run_explain(name, name, options) != 0
    assert remedy in capsys.readouterr().err
