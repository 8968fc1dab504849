"""The audit's numbers on each kind of data, against an evaluation loop or a known area."""

import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, get_worker_info
from torchvision.datasets import ImageFolder

import deepshap
from deepshap.cli import run_command
from tests.auditing.data.helpers import TRANSFORM, write_images

COLOURS = ("red", "green", "blue")


def create_colour_model():
    """Return a model that predicts the strongest channel."""
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def run_audit(model, data, **options):
    return deepshap.audit(model, data, out="out", references="black", returns="logits", **options)


def test_an_rgba_image_folder_gives_the_evaluation_loops_probabilities():
    write_images(*(f"val/{name}/{index}.png" for name in "abc" for index in range(2)), mode="RGBA")
    model, dataset = create_colour_model(), ImageFolder("val", TRANSFORM)
    inputs, targets = next(iter(DataLoader(dataset, len(dataset))))
    probabilities, predictions = model(inputs).softmax(1).max(1)
    rows = run_audit(model, DataLoader(dataset, 4, drop_last=True)).rows
    assert [row["probability"] for row in rows] == pytest.approx(probabilities.tolist(), abs=1e-6)
    assert [row["correct"] for row in rows] == (predictions == targets).tolist()


def test_one_logit_is_correct_where_its_sign_matches_the_target():
    inputs = torch.tensor([0.1, 0.2, 0.8, 0.9]).view(4, 1, 1, 1).repeat(1, 3, 8, 8)
    dataset = TensorDataset(inputs, torch.tensor([[0.0], [1], [1], [1]]))
    result = run_audit(lambda x: 10 * x.mean((1, 2, 3))[:, None] - 5, dataset)
    assert [row["correct"] for row in result.rows] == [True, False, True, True]


def test_a_target_that_does_not_fit_stops_the_run_wherever_it_is():
    targets = torch.zeros(20, dtype=torch.long).index_fill(0, torch.tensor(1), 3)
    with pytest.raises(deepshap.DeepShapError, match="3 outputs"):
        run_audit(create_colour_model(), TensorDataset(torch.rand(20, 3, 8, 8), targets))


def test_targets_counted_from_one_are_refused_without_an_image_of_the_last_class():
    inputs = torch.eye(3)[:2].view(2, 3, 1, 1).repeat(1, 1, 8, 8)
    with pytest.raises(deepshap.DeepShapError, match="counted from 1"):
        run_audit(create_colour_model(), TensorDataset(inputs, torch.tensor([1, 2])))


def test_a_transform_from_a_script_works_with_a_loader_that_spawns_workers():
    Path("train.py").write_text(
        "from torchvision.transforms.functional import to_tensor\n"
        "class Shrink:\n"
        "    def __call__(self, image): return to_tensor(image.resize((8, 8)))\n"
        "transform = Shrink()\n"
    )
    items = [(Image.new("RGB", (16, 16), colour), index) for index, colour in enumerate(COLOURS)]
    loader = DataLoader(items, num_workers=1, multiprocessing_context="spawn")
    result = run_audit(create_colour_model(), loader, preprocess="train.py:transform")
    assert result.measures["accuracy"] == 1


def test_a_table_gives_the_accuracy_per_group_and_keeps_its_columns():
    for colour in COLOURS:
        Image.new("RGB", (8, 8), colour).save(f"{colour}.png")
    rows = ["file,label,site,age", "red.png,red,A,1", "green.png,green,B,2", "blue.png,red,B,3"]
    Path("table.csv").write_text("\n".join(rows))
    options = {"preprocess": TRANSFORM, "labels": COLOURS, "group_by": "site"}
    result = run_audit(create_colour_model(), "table.csv", **options)
    assert result.measures["accuracy"] == pytest.approx(2 / 3)
    assert result.measures["worst_group_accuracy"] == 0.5
    assert [(row["file"], row["age"]) for row in result.rows][2] == ("blue.png", "3")


def test_absolute_paths_in_a_table_are_shortened_in_every_file_without_merging_groups():
    rows = ["file,label,source,export"]
    for colour, site in zip(COLOURS, ["north", "south", "south"], strict=True):
        Image.new("RGB", (8, 8), colour).save(f"{colour}.png")
        rows.append(rf"{colour}.png,red,/home/alice/{site}/raw,C:\Users\alice\{colour}.dcm")
    Path("table.csv").write_text("\n".join(rows))
    options = {"preprocess": TRANSFORM, "labels": COLOURS, "group_by": "source"}
    result = run_audit(create_colour_model(), "table.csv", **options)
    accuracies = {group.value: group.accuracy for group in result.groups}
    assert accuracies == {"north/raw": 1, "south/raw": 0}
    assert result.rows[0]["export"] == "red.dcm"
    files = filter(Path.is_file, Path("out").rglob("*"))
    assert [path for path in files if b"alice" in path.read_bytes()] == []


@pytest.mark.parametrize("is_dataset", [False, True])
def test_a_misclassified_image_is_measured_on_its_own_object(is_dataset):
    Path("val/red").mkdir(parents=True)
    image = Image.new("RGB", (64, 32), "blue")
    image.save("val/red/a.png")
    Path("labels").mkdir()
    Path("labels/classes.txt").write_text("green\nred\n")
    Path("labels/a.txt").write_text("1 0.125 0.5 0.25 1\n0 0.75 0.5 0.5 1\n")
    data = ImageFolder("val", TRANSFORM) if is_dataset else "val"
    options = {} if is_dataset else {"preprocess": TRANSFORM}
    (row,) = run_audit(create_colour_model(), data, masks="labels", labels=COLOURS, **options).rows
    assert row["prediction"] == "blue" and row["area"] == pytest.approx(0.25, abs=0.01)


def test_explain_continues_without_ground_truth_that_it_does_not_need(capsys):
    write_images("val/red/green/a.png")
    Path("net.py").write_text(
        "from torch import nn\nmodel = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())"
    )
    arguments = ["val", "--model", "net.py:model", "--labels", ",".join(COLOURS)]
    arguments += ["--size", "8", "--mean", "0", "--std", "1", "--references", "black"]
    assert run_command(["explain", *arguments]) == 0
    for command in (["audit"], ["explain", "--mistakes"]):
        capsys.readouterr()
        assert run_command([*command, *arguments]) == 1
        assert "names 2 classes" in capsys.readouterr().err


class OpenedByWorker(Dataset):
    """A data set whose storage only `worker_init_fn` opens."""

    storage = None

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.storage[index].view(3, 1, 1).repeat(1, 8, 8), index


@pytest.mark.skipif(sys.platform != "linux", reason="needs forked workers")
def test_a_dataset_that_needs_its_worker_init_fn_is_audited_and_unchanged():
    def open_storage(worker_id):
        torch.manual_seed(worker_id)
        get_worker_info().dataset.dataset.storage = torch.eye(3)

    dataset, random_state = OpenedByWorker(), torch.get_rng_state()
    loader = DataLoader(Subset(dataset, [0, 2]), num_workers=1, worker_init_fn=open_storage)
    result = run_audit(create_colour_model(), loader)
    assert [row["correct"] for row in result.rows] == [True, True]
    assert dataset.storage is None and get_worker_info() is None
    assert torch.equal(torch.get_rng_state(), random_state)
