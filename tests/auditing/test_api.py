"""`deepshap.audit` on directories, Datasets and DataLoaders."""

import inspect
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest
from torch import nn
from torch.utils import data
from torchvision import datasets, transforms

import deepshap
from tests.cli import models
from tests.cli.conftest import COLOURS, add_images, read_files, read_summary

TRANSFORM = transforms.Compose(
    [transforms.Resize((16, 16)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
)
FILES = ["blue/a.png", "green/a.png", "red/a.png", "red/misfiled.png"]
CLASSES = [2, 1, 0, 0]
IMAGE_OPTIONS = {"preprocess": TRANSFORM, "labels": COLOURS}


def create_pairs(convert=Image.Image.copy):
    images = (convert(Image.open(f"photos/{name}")) for name in FILES)
    return list(zip(images, CLASSES, strict=True))


def create_tensor_dataset():
    inputs = torch.stack([tensor for tensor, _ in create_pairs(TRANSFORM)])
    return data.TensorDataset(inputs, torch.tensor(CLASSES))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(create_tensor_dataset())


def collate_and_transform(items):
    images, classes = zip(*items, strict=True)
    return {"pixel_values": torch.stack(list(map(TRANSFORM, images))), "labels": classes}


SOURCES = {
    "directory": (lambda: "photos", IMAGE_OPTIONS),
    "files": (lambda: [Path("photos", name) for name in FILES], IMAGE_OPTIONS),
    "ImageFolder": (lambda: datasets.ImageFolder("photos", TRANSFORM), {"labels": COLOURS}),
    "tensors": (create_tensor_dataset, {}),
    "shuffled loader": (lambda: data.DataLoader(create_tensor_dataset(), 3, shuffle=True), {}),
    "PIL images": (create_pairs, IMAGE_OPTIONS),
    "arrays": (lambda: create_pairs(np.array), IMAGE_OPTIONS),
    "dicts": (
        lambda: [{"image": image, "label": COLOURS[index]} for image, index in create_pairs()],
        IMAGE_OPTIONS,
    ),
    "stream": (lambda: data.DataLoader(Stream(), 2), {}),
    "collate_fn": (
        lambda: data.DataLoader(create_pairs(), 2, collate_fn=collate_and_transform),
        {},
    ),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_kind_of_data_gives_the_models_own_predictions(command, kind):
    create_data, options = SOURCES[kind]
    model, source = models.create_colour_model(), create_data()
    expected = model(create_tensor_dataset().tensors[0]).softmax(1).amax(1).tolist()
    random_state = torch.get_rng_state()
    result = deepshap.audit(model, source, out="out", require="accuracy > 0.8", **options)
    assert torch.equal(torch.get_rng_state(), random_state) and model.training
    assert [row["correct"] for row in result.rows] == [True, True, True, False]
    assert [row["probability"] for row in result.rows] == pytest.approx(expected, abs=1e-5)
    assert (result.measures["accuracy"], result.passed) == (0.75, False)
    assert [row["file"] for row in result.rows] == list(read_summary()) and result.report.exists()
    assert deepshap.audit(model, create_data(), out="out", **options).skipped == 4


def write_bordered_images(directory, count, rng):
    """The class is the centre's colour. The border has the next class's colour, at random width."""
    for index in range(count):
        label, width = index % 3, rng.integers(1, 12)
        pixels = rng.integers(0, 120, (40, 48, 3), np.uint8)
        pixels[..., (label + 1) % 3] += 100
        pixels[width:-width, width:-width] = np.roll(pixels[width:-width, width:-width], -1, 2)
        path = Path(directory, COLOURS[label], f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def evaluate_model(model, dataset):
    model.eval()
    with torch.no_grad():
        batches = [model(x).argmax(1) == y for x, y in data.DataLoader(dataset, 16)]
    model.train()
    return torch.cat(batches).tolist()


def test_a_trained_models_accuracy_is_that_of_its_own_loop_after_any_transform(command):
    rng = np.random.default_rng(0)
    write_bordered_images("train", 60, rng)
    write_bordered_images("val", 30, rng)
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(8, 3)),
    )
    finish = [transforms.ToTensor(), transforms.Normalize(0.4, 0.3)]
    cropped = transforms.Compose([transforms.Resize(64), transforms.CenterCrop(16), *finish])
    stretched = transforms.Compose([transforms.Resize((16, 16)), *finish])
    inputs, targets = next(iter(data.DataLoader(datasets.ImageFolder("train", cropped), 60)))
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(30):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimiser.step()

    accuracies = []
    for transform in (cropped, stretched):  # each output directory is used twice
        dataset = datasets.ImageFolder("val", transform)
        expected = evaluate_model(model, dataset)
        accuracies.append(np.mean(expected))
        for out, source, options in (
            ("directory", "val", {"preprocess": transform, "labels": "train"}),
            ("dataset", dataset, {}),
            ("loader", data.DataLoader(dataset, 7, shuffle=True, num_workers=1), {}),
        ):
            result = deepshap.audit(model, source, out=out, search_budget=20, **options)
            correct = {row["file"]: row["correct"] for row in result.rows}
            assert [
                correct[os.path.relpath(path, "val")] for path, _ in dataset.samples
            ] == expected
            assert (result.measures["accuracy"], result.skipped) == (accuracies[-1], 0)
    assert accuracies[0] > accuracies[1] + 0.1


def test_saved_values_keep_the_names_and_sizes_of_an_image_folder(command):
    dataset = datasets.ImageFolder("photos", TRANSFORM)
    loader = data.DataLoader(data.Subset(dataset, [3, 0, 1]), sampler=[0, 1])
    result = deepshap.audit(models.create_colour_model(), loader, out="out", save_values=True)
    assert [(row["file"], row["true_class"]) for row in result.rows] == [
        ("blue/a.png", "blue"),
        ("red/misfiled.png", "red"),
    ]
    assert deepshap.load("out/blue/a.png.npz").photos[0].size == (32, 24)


def test_out_none_writes_nothing_and_measures_the_same(command):
    add_images(12)
    files = read_files(".")
    result = deepshap.audit(models.create_colour_model(), "photos", out=None, **IMAGE_OPTIONS)
    assert read_files(".") == files and result.report is None
    written = deepshap.audit(models.create_colour_model(), "photos", out="out", **IMAGE_OPTIONS)
    assert result.measures == written.measures and result.measures["findings"] is not None
    with pytest.raises(deepshap.DeepShapError, match="out=None"):
        deepshap.audit(models.create_colour_model(), "photos", out=None, save_values=True)


def test_workers_give_the_same_records_as_the_main_process(command):
    add_images(20)
    Path("photos/broken.png").write_text("not an image")

    def log_and_transform(image):  # a closure, which cannot be pickled
        Path(f"process{os.getpid()}").touch()
        return TRANSFORM(image)

    options = {"preprocess": log_and_transform, "labels": COLOURS, "search_budget": 20}
    expected = deepshap.audit(
        models.create_colour_model(), "photos", out="a", num_workers=0, **options
    )
    assert len(read_files(".", "process*")) == 1
    actual = deepshap.audit(
        models.create_colour_model(), "photos", out="b", num_workers=2, **options
    )
    assert len(read_files(".", "process*")) == 3
    assert actual.records == expected.records
    assert read_files("a", "thumbnails/*/*") == read_files("b", "*.jpg")


def test_a_changed_or_broken_item_is_the_only_one_affected(command):
    add_images(20)
    items = list(datasets.ImageFolder("photos", TRANSFORM))
    deepshap.audit(models.create_colour_model(), items, out="out")
    items[-3], items[-2] = (items[-3][0].flip(1), 1), (None, 0)
    result = deepshap.audit(models.create_colour_model(), items, out="out")
    assert (result.skipped, len(result.explained), result.passed) == (22, 23, False)
    assert "NoneType" in result.rows[-2]["error"]


def test_items_of_different_sizes_are_all_explained():
    items = [(torch.rand(3, 8 + index % 3, 12), 0) for index in range(7)]
    result = deepshap.audit(models.create_colour_model(), items, out=None, references="black")
    expected = [float(models.create_colour_model()(x[None]).softmax(1).max()) for x, _ in items]
    assert [row["probability"] for row in result.rows] == pytest.approx(expected)


def test_multi_hot_targets_must_match_in_full():
    yellow = TRANSFORM(Image.new("RGB", (16, 16), "yellow"))
    items = [(yellow, torch.tensor(target)) for target in ([1.0, 1, 0], [1.0, 0, 0])]
    result = deepshap.audit(
        models.create_multilabel_model(), items, out=None, returns="multilabel", labels=COLOURS
    )
    assert [(row["true_class"], row["correct"]) for row in result.rows] == [
        ("red + green", True),
        ("red", False),
    ]


def test_two_models_are_compared(command):
    pair, black = (
        [models.create_colour_model(), models.create_multilabel_model()],
        -torch.ones(1, 3, 16, 16),
    )
    result = deepshap.audit(pair, create_tensor_dataset(), out="out", references=black)
    assert result.measures["agreement"] == pytest.approx(1, abs=1e-3)
    assert result.measures["accuracy_a"] == result.measures["accuracy_b"] == 0.75


def test_groups_have_their_own_accuracy_and_rows_keep_their_columns(command):
    sites = ["north", "north", "south", "south"]
    rows = [
        f"photos/{name},{name.split('/')[0]},{site},x"
        for name, site in zip(FILES, sites, strict=True)
    ]
    Path("val.csv").write_text("\n".join(["path,colour,site,method", *rows]))
    columns = {"image_column": "path", "label_column": "colour", "group_by": "site"}
    requirement = "worst_group_accuracy > 0.5"
    result = deepshap.audit(
        models.create_colour_model(),
        "val.csv",
        out="out",
        require=requirement,
        **columns,
        **IMAGE_OPTIONS,
    )
    north, south = result.groups
    assert (north.value, north.accuracy, south.images, south.accuracy) == ("north", 1, 2, 0.5)
    assert south.accuracy_interval == pytest.approx(binomtest(1, 2).proportion_ci(method="wilson"))
    assert (result.measures["worst_group_accuracy"], result.passed) == (0.5, False)
    assert [row["site"] for row in read_summary().values()] == sites
    assert (result.rows[0]["method"], result.rows[0]["table_method"]) == ("deep", "x")
    assert "site,south,2,0.5" in Path("out/groups.csv").read_text(encoding="utf-8")


def test_a_group_without_true_classes_leaves_the_worst_accuracy_unknown(command):
    Path("val.csv").write_text(f"path,colour,site\nphotos/{FILES[0]},blue,A\nphotos/{FILES[1]},,B")
    options = {"image_column": "path", "label_column": "colour", "group_by": "site", "out": None}
    result = deepshap.audit(models.create_colour_model(), "val.csv", **options, **IMAGE_OPTIONS)
    assert [group.accuracy is None for group in result.groups] == [False, True]
    assert result.measures["worst_group_accuracy"] is None


def test_a_requirement_on_groups_is_refused_without_group_by(audit):
    status, _, err = audit("photos --require worst_group_accuracy>0.5")
    assert status == 1 and "needs groups. Add --group-by" in err


def test_an_audit_of_another_subset_keeps_the_saved_values(command):
    for indices in ([0, 1], [2, 3]):
        subset = data.Subset(create_tensor_dataset(), indices)
        deepshap.audit(models.create_colour_model(), subset, out="out", save_values=True)
    assert len(read_files("out", "*.npz")) == 4


def test_the_notebook_summary_shows_the_verdict_as_text(command):
    labels = ["<b>red</b>", "green", "blue"]
    result = deepshap.audit(
        models.create_colour_model(),
        create_tensor_dataset(),
        out=None,
        labels=labels,
        require="accuracy[*] > .9",
    )
    assert "accuracy 75.0%" in result._repr_html_() and "<b>" not in result._repr_html_()
    assert "FAILED: accuracy[*] &gt; .9 (&lt;b&gt;red&lt;/b&gt;: 0.5)" in result._repr_html_()
    assert not result.findings and list(result.findings) == []


def test_audit_is_a_plain_function_that_documents_every_parameter():
    assert inspect.isfunction(deepshap.audit)
    for name in inspect.signature(deepshap.audit).parameters:
        assert f"{name}: " in deepshap.audit.__doc__
