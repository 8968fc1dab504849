import ast
import csv
import inspect
import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import deepshap
from deepshap.cli import options
from tests.cli import models
from tests.cli.conftest import MODEL, PREPROCESSING, add_images, read_summary, write_colour_image

RED = "photos/red/a.png"


def preprocess_file(path):
    """The model's input, computed apart from the package."""
    small = Image.open(path).resize((16, 16), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(small)).permute(2, 0, 1)[None] / 255 * 2 - 1


def test_help_needs_neither_torch_nor_numpy():
    for arguments in (["--help"], ["explain", "-h"], []):
        process = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "deepshap", *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
        assert "Usage: deepshap" in process.stdout
        assert "typer" in imported
        assert not imported & {"torch", "numpy", "matplotlib"}


def test_the_version_is_the_packages(command):
    assert command("--version") == (0, f"deepshap {version('deepshap')}\n", "")


def test_every_keyword_of_audit_has_a_flag(command):
    flags = set(re.findall(r"^  --([\w-]+)", command("audit --help").out, re.MULTILINE))
    singular = {"targets": "target", "probes": "probe"}
    keyarguments = inspect.getfullargspec(inspect.unwrap(deepshap.audit)).kwonlyargs
    assert {singular.get(name, name).replace("_", "-") for name in keyarguments} <= flags
    assert "--probe" not in command("explain --help").out


def test_no_message_below_the_command_line_names_a_flag():
    """A Python user would find no such option."""
    declared = (*options.MODEL_OPTIONS, *options.PIPELINE_OPTIONS, *options.RUN_OPTIONS)
    root = Path(deepshap.__file__).parent
    flag = re.compile("|".join(option.flag for option in declared))
    matches = [
        f"{path.name}: {node.value}"
        for path in root.rglob("*.py")
        if root / "cli" not in path.parents and path.name not in ("errors.py", "page_data.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and flag.search(str(node.value))
    ]
    assert matches == []


def test_values_add_up_to_the_models_centred_logits(explain):
    status, out, err = explain(f"{RED} --top-k 3 --references black")
    saved = deepshap.load("out/a.png.npz")
    logits = models.create_colour_model()(preprocess_file(RED))[0].detach()  # and 0 for black
    assert (status, err) == (0, "")
    assert saved.targets[0].tolist() == logits.argsort(descending=True, stable=True).tolist()
    torch.testing.assert_close(
        saved.values.sum((2, 3, 4))[0], (logits - logits.mean())[saved.targets[0]]
    )
    assert f"predicts red (softmax {logits.softmax(0)[0]:.0%})" in out
    assert "stretch to 16x16" in out
    assert Image.open("out/a.png.png").width > 1000


@pytest.mark.parametrize(
    ("arguments", "compute_score"),
    [
        ("--target blue", lambda z: z[2] - z.mean()),
        ("--score centred-logit", lambda z: z[0] - z.mean()),
        ("--target 2 --target RED --score logit", lambda z: z[[2, 0]]),
        ("--target blue --against red", lambda z: z[2] - z[0]),
        ("--score probability", lambda z: z.softmax(0)[0]),
        ("--score log-odds", lambda z: z[0] - z[1:].logsumexp(0)),
    ],
)
def test_the_options_select_the_explained_score(explain, arguments, compute_score):
    assert explain(f"{RED} {arguments}").status == 0
    expected = compute_score(models.create_colour_model()(preprocess_file(RED))[0].detach())
    torch.testing.assert_close(deepshap.load("out/a.png.npz").outputs[0], expected.reshape(-1))
    assert read_summary()["a.png"]["prediction"] == "red"


@pytest.mark.parametrize("method", ["deep", "lrp", "kernel", "sampling", "exact", "lime"])
def test_every_method_can_be_chosen(explain, method):
    segments = "" if method in ("deep", "lrp") else "--segments 4"
    assert explain(f"{RED} --method {method} {segments}").status == 0
    assert read_summary()["a.png"]["method"] == deepshap.load("out/a.png.npz").method == method


def test_a_fallback_is_announced_once_and_recorded(explain):
    status, _, err = explain(
        "photos --segments 4", MODEL.replace("create_colour_model", "create_unsupported_model")
    )
    (notice,) = err.splitlines()
    assert status == 0
    assert "instead of Deep SHAP" in notice and "cummax" in notice
    assert all(
        row["method"] != "deep" and "cummax" in row["fallback"] for row in read_summary().values()
    )
    assert "for 4 of 4 images" in Path("out/index.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "arguments", ["--view regions", "--method kernel --segments 9 --budget 60"]
)
def test_the_table_of_regions_adds_up(explain, arguments):
    _, out, _ = explain(f"{RED} {arguments}")
    with Path("out/a.png.regions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    saved = deepshap.load("out/a.png.npz")
    change = float(saved.outputs - saved.base_values)
    assert sum(float(row["value"]) for row in rows) == pytest.approx(change, abs=1e-4)
    assert sum(float(row["area"]) for row in rows) == pytest.approx(1, abs=1e-4)
    assert f"{float(rows[0]['value']):+.3f}" in out
    assert ("std error" in out) == ("kernel" in arguments) == bool(rows[0]["std_error"])


def test_evaluate_reports_the_area_between_the_curves(explain):
    image = Image.new("RGB", (32, 32))
    image.paste("red", (0, 0, 12, 12))
    image.save("corner.png")
    _, out, _ = explain("corner.png --evaluate")
    saved = deepshap.load("out/corner.png.npz")
    area = float(deepshap.metrics.faithfulness(models.create_colour_model(), saved).area)
    assert area > 0
    assert float(read_summary()["corner.png"]["faithfulness"]) == pytest.approx(area, abs=1e-5)
    assert f"faithfulness {area:.2f}" in out


def test_a_checkpoint_and_an_export_stand_for_their_model(explain):
    swapped = models.create_colour_model()
    swapped[4].weight.data = swapped[4].weight.data.flip(0)
    state = {f"module.{name}": value for name, value in swapped.state_dict().items()}
    torch.save({"state_dict": state}, "swapped.pt")
    torch.export.save(torch.export.export(swapped, (torch.zeros(2, 3, 16, 16),)), "swapped.pt2")
    export = "--model swapped.pt2 --mean 0.5 --std 0.5 --labels labels.txt"
    for model in (f"{MODEL} --weights swapped.pt", export):
        assert explain(RED, model).status == 0
        assert read_summary()["a.png"]["prediction"] == "blue"


def test_a_factorys_own_preprocessing_needs_no_size(explain):
    torch.save(models.create_colour_model().state_dict(), "tuned.pt")
    assert (
        explain(RED, "--model models.py:create_model_with_preprocessing --weights tuned.pt").status
        == 0
    )
    assert deepshap.load("out/a.png.npz").values.shape[-2:] == (12, 12)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"explain missing.jpg {MODEL}", "missing.jpg does not exist"),
        (f"explain photos/*.jpg {MODEL}", "*.jpg does not exist"),
        (f"explain photos {MODEL.replace('0.5', '0.5 0.4 0.3')}", "without spaces"),
        (f"explain photos {MODEL.replace('0.5', '[0.5, 0.4, 0.3]')}", "--mean 0.485,0.456"),
        (f"explain photos {MODEL} --out why.png", "Set --out to a directory"),
        (f"explain labels.txt {MODEL}", "not an image"),
        (f"explain empty {MODEL}", "no images in empty"),
        ("explain photos --model no_such_net", "no_such_net"),
        ("explain photos --model models.py:nothing", "nothing"),
        ("explain photos --model models.py:create_colour_model", "--size, --mean and --std"),
        ("explain photos", "--model"),
        (f"explain photos {MODEL} --weights missing.pt", "missing.pt"),
        (f"explain photos {MODEL} --target 3", "out of range"),
        (f"explain photos {MODEL} --against red --against-true", "--against and --against-true"),
        (f"explain photos {MODEL} --target purple", "purple"),
        (f"explain photos {MODEL} --top-k 4", "3 outputs"),
        (f"explain photos {MODEL} --top-k 0", "--top-k"),
        (f"explain photos {MODEL} --method magic", "--method"),
        (f"explain photos {MODEL} --method kernel --segments 9 --budget 2", "budget"),
        (f"explain photos {MODEL} --method deep --budget 50", "budget"),
        (f"explain photos {MODEL} --references empty", "no images in empty"),
        (f"explain photos {MODEL} --references photos --out photos/out", "serve as references"),
        (f"explain photos {MODEL} --device abacus", "abacus"),
        (f"explain photos {MODEL} --out labels.txt", "names a file"),
        (f"explain photos {MODEL} --out labels.txt/out", "labels.txt"),
        (
            f"explain photos --model models.py:create_redness_model {PREPROCESSING} "
            "--labels labels.txt",
            "3 lab",
        ),
        (
            f"explain photos --model models.py:create_unsupported_model {PREPROCESSING} "
            "--method deep",
            "cummax",
        ),
        (f"explain photos {MODEL} --vmax high", "--vmax"),
        (f"explain photos {MODEL} --cmap rainbows", "--cmap"),
        (f"explain photos {MODEL} --num-workers -1", "--num-workers"),
        (f"audit photos {MODEL} --findings missing.json", "missing.json"),
        (f"audit photos {MODEL} --search-budget -1", "--search-budget"),
        (f"audit photos {MODEL} --group-by site", "--group-by"),
        (f"compare photos {MODEL}", "only one model"),
        ("inspect --model models.py:create_colour_model", "Give --size"),
        ("explian", "explain"),
    ],
)
def test_an_error_is_one_line_that_names_its_cause(command, line, cause):
    Path("empty").mkdir()
    status, _, err = command(line)
    (message,) = err.splitlines()
    assert status != 0
    assert message.startswith("error: ") and cause in message


def test_compare_finds_twins_alike_and_opposites_opposed(command):
    opposite = models.create_colour_model()
    opposite[4].weight.data.neg_()
    torch.save(opposite.state_dict(), "opposite.pt")
    torch.save(models.create_colour_model().state_dict(), "twin.pt")
    for weights, sign in (("twin.pt", 1), ("opposite.pt", -1)):
        status, out, _ = command(
            f"compare photos --out out {MODEL} --weights - --weights {weights} "
            "--references black --save-values"
        )
        first, second = (deepshap.load(f"out/red/a.png.{side}.npz") for side in "ab")
        assert status == 0
        torch.testing.assert_close(second.values, sign * first.values)
        assert float(read_summary()["red/a.png"]["agreement"]) == pytest.approx(sign, abs=1e-4)
        assert f"accuracy A 75.0%, accuracy B {'75.0%' if sign > 0 else '25.0%'}" in out


def test_inspect_names_each_rule_and_each_gap(command):
    status, out, _ = command("inspect --model models.py:create_colour_model --size 16")
    rules = {line.split()[0]: line.split()[1] for line in out.splitlines() if line[:2] == "  "}
    assert status == 0
    assert (rules["Conv2d"], rules["ReLU"], rules["Linear"]) == ("linear", "rescale", "linear")

    status, out, _ = command("inspect --model models.py:create_unsupported_model --size 16")
    assert status == 1
    assert "No rule for aten.cummax, called in layer 1." in out


def test_the_demo_finds_a_cat_and_keeps_the_users_files(command):
    write_colour_image("deepshap-demo.png", "red")
    content = Path("deepshap-demo.png").read_bytes()
    assert command("demo").status == 1
    assert Path("deepshap-demo.png").read_bytes() == content

    Path("deepshap-demo.png").unlink()
    assert command("demo").status == 0
    saved = deepshap.load("deepshap-demo.npz")
    assert 281 <= saved.targets[0, 0] <= 285  # ImageNet's house cats
    assert saved.residual.abs().max() < 1e-3
    assert Image.open("deepshap-demo.png").width > 1000


@pytest.mark.parametrize(("limit", "is_sampled"), [("3", True), ("4", False), ("all", False)])
def test_a_sample_of_references_is_announced(explain, limit, is_sampled):
    status, out, _ = explain(f"photos/blue --references photos --max-references {limit}")
    assert status == 0
    assert ("References: 3 of the 4 images in photos" in out) == is_sampled
    assert out.count("References:") == is_sampled


def test_probes_and_earlier_findings_reach_the_search(audit):
    add_images(30)
    Path("probes.py").write_text(
        "from PIL import Image\n"
        "def swap_channels(image):\n"
        "    return Image.merge('RGB', image.split()[::-1])\n"
    )
    status, out, _ = audit(
        "photos --probe probes.py:swap_channels --require 'probe_strength < 20%'"
    )
    assert status == 3 and "swap_channels" in out and "with finding 1" in out
    assert "counterfactual accuracy" in out
    audit("photos --findings out/findings.json --probe probes.py:swap_channels")
    assert any(f["replayed"] for f in json.loads(Path("out/findings.json").read_text())["findings"])
