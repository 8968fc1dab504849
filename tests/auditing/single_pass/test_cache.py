"""A rerun reuses a result only if the input, the weights, the options and the outputs match."""

import os
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision import transforms

import deepshap
from tests.auditing.test_api import IMAGE_OPTIONS, TRANSFORM
from tests.cli import models
from tests.cli.conftest import MODEL, add_images, read_files, read_summary, write_colour_image


def run_audit(model, out="out", **options):
    return deepshap.audit(model, "photos", out=out, **IMAGE_OPTIONS | options)


def test_a_rerun_rewrites_no_file_of_a_finished_image(explain):
    def get_modification_times():
        paths = [*Path("out").rglob("*.png.*"), *Path("out").rglob("thumbnails/*/*")]
        return {path: path.stat().st_mtime_ns for path in paths}

    explain()
    times, rows = get_modification_times(), read_summary()
    os.utime("photos/red/a.png")
    assert "4 already done" in explain().out
    assert (get_modification_times(), read_summary()) == (times, rows)


def test_a_changed_image_is_detected_whatever_its_size_and_date(explain):
    path = Path("photos/flat.bmp")
    for colour in ("red", "blue"):
        Image.new("RGB", (20, 20), colour).save(path)
        os.utime(path, (0, 0))
        _, out, _ = explain()
        assert read_summary()["flat.bmp"]["prediction"] == colour
    assert "1 explained, 4 already done" in out


def test_every_change_of_the_model_or_the_options_is_detected(explain):
    def is_recomputed(arguments="", model=MODEL):
        line = f"photos/red/a.png --weights weights.pt --references refs {arguments}"
        return "1 explained" in explain(line, model).out

    state = models.create_colour_model().state_dict()
    torch.save(state, "weights.pt")
    write_colour_image("refs/one.png", "green")
    assert is_recomputed() and not is_recomputed()
    torch.save(state | {"4.bias": torch.ones(3)}, "weights.pt")
    assert is_recomputed()
    write_colour_image("refs/one.png", "blue")
    assert is_recomputed()
    Path("labels.txt").write_text("rot\ngrün\nblau", encoding="utf-8")
    assert is_recomputed()
    Path("models.py").write_text(Path("models.py").read_text().replace("ReLU", "Tanh", 1) + "\n")
    assert is_recomputed()
    assert is_recomputed(model=MODEL.replace("--std 0.5", "--std 0.25")) and is_recomputed()
    for arguments in (
        *("--top-k 2", "--against 1", "--view raw", "--max-rule shapley", "--evaluate"),
        *("--interpolation nearest", "--score logit"),
    ):
        assert is_recomputed(arguments) and is_recomputed(), arguments


@pytest.mark.parametrize(
    "hook",
    [lambda output: output.roll(1, 1), lambda output: output / 1.01],
    ids=["permutation", "temperature"],
)
def test_a_change_outside_the_weights_is_detected_by_the_forward_pass(command, hook):
    model = models.create_colour_model()
    run_audit(model)
    model.register_forward_hook(lambda module, inputs, output: hook(output))
    rerun = run_audit(model)
    assert rerun.skipped == 0 and rerun.rows == run_audit(model, "fresh").rows


def test_an_edited_transform_is_detected_by_the_input_tensor(command):
    run_audit(models.create_colour_model())
    flipped = transforms.Compose([TRANSFORM, lambda x: x.flip(2)])  # the outputs stay the same
    assert run_audit(models.create_colour_model(), preprocess=flipped).skipped == 0


def test_changed_ground_truth_changes_the_accuracy_without_explaining_again(command):
    items = [(TRANSFORM(Image.open("photos/red/a.png")), 0)]
    assert deepshap.audit(models.create_colour_model(), items, out="out").measures["accuracy"] == 1
    result = deepshap.audit(models.create_colour_model(), [(items[0][0], 2)], out="out")
    assert (result.measures["accuracy"], result.skipped) == (0, 1)


def test_a_changed_mask_is_detected(command):
    Path("masks/red").mkdir(parents=True)
    for height, skipped_count in ((6, 0), (12, 3)):
        mask = Image.new("L", (32, 24))
        mask.paste(255, (0, 0, 32, height))
        mask.save("masks/red/misfiled.png")
        result = run_audit(models.create_colour_model(), masks="masks")
        assert (result.measures["area"], result.skipped) == (height / 24, skipped_count)


def test_the_search_is_repeated_only_if_its_inputs_change(command):
    add_images(20)
    model, row_counts = models.create_colour_model(), []
    model.register_forward_hook(lambda module, inputs, output: row_counts.append(len(output)))

    def count_model_rows(**options):
        row_counts.clear()
        return run_audit(model, **options), sum(row_counts)

    first, _ = count_model_rows()
    second, row_count = count_model_rows(require="findings > 100")
    assert row_count <= 24 + 8 and not second.passed
    assert second.findings.to_json(include_strips=True) == first.findings.to_json(
        include_strips=True
    )
    assert count_model_rows(search_budget=200)[1] > 48
    assert count_model_rows(search_budget=200, probes={"flip": transforms.functional.hflip})[1] > 48


@pytest.mark.parametrize("name", ["a.png.npz", "a.png.png"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_truncated_file_is_written_again(explain, name, fraction):
    explain("photos/blue")
    content = Path("out", name).read_bytes()
    Path("out", name).write_bytes(content[: int(fraction * len(content))])
    assert "1 explained" in explain("photos/blue").out
    assert Path("out", name).stat().st_size == len(content)


def test_values_that_an_audit_has_outdated_are_saved_again(explain, audit):
    explain()
    audit("photos --score logit")
    assert deepshap.load("out/red/a.png.npz").score == "centred_logit"  # the files are kept
    assert "4 explained" in explain("photos --score logit").out
    assert deepshap.load("out/red/a.png.npz").score == "logit"


def test_another_style_redraws_the_figures_without_explaining_again(explain):
    def draw_saved_values(name, **style):
        return deepshap.plot.sheet(deepshap.load(f"out/{name}.npz"), **style)

    explain()
    values = read_files("out", "*.npz")
    assert "4 already done" in explain("photos --vmax 0.5 --cmap viridis --alpha 0.3").out
    expected = draw_saved_values("red/a.png", vmax=0.5, cmap="viridis", alpha=0.3).image
    assert Image.open("out/red/a.png.png").tobytes() == expected.tobytes()

    assert "4 already done" in explain("photos --vmax shared").out
    limit = float(
        torch.tensor([draw_saved_values(n).limit for n in read_summary()]).double().quantile(0.9)
    )
    for name in read_summary():
        expected = draw_saved_values(name, vmax=limit).image
        assert Image.open(f"out/{name}.png").tobytes() == expected.tobytes()
    assert read_files("out", "*.npz") == values
