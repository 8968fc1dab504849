import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest
import tifffile
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from deepshap import DeepShapError, load, load_model
from deepshap.cli.model_options import parse_model_options
from deepshap.cli.options import MODEL_OPTIONS
from deepshap.core.errors import use_flag_spelling


def parse_options(model_count, **values):
    with use_flag_spelling():
        return parse_model_options(values, model_count)


@given(
    st.lists(st.floats(0, 1), min_size=1, max_size=3),
    st.sampled_from([",", ", ", " "]),
    st.sampled_from(["{}", "[{}]", "({},)", " {} "]),
)
def test_numbers_are_read_however_they_are_pasted(numbers, separator, brackets):
    text = brackets.format(separator.join(map(repr, numbers)))
    assert parse_options(1, model=["m"], mean=[text])[0].keywords == {"mean": numbers}


@pytest.mark.parametrize("text", ["224x320", "224X320", "224 × 320", "224,320"])
def test_a_size_is_height_and_width(text):
    assert parse_options(1, model=["m"], size=[text])[0].keywords == {"size": [224, 320]}


def test_two_checkpoints_share_their_architectures_options():
    a, b = parse_options(2, model=["m"], weights=["-", "b.pt"], channels=["1"])
    assert (a.name, a.keywords) == ("m", {"channels": 1})
    assert (b.name, b.keywords) == ("m", {"channels": 1, "weights": "b.pt"})


@pytest.mark.parametrize(
    ("count", "typed", "message"),
    [
        (2, {"model": ["a", "b"], "mean": ["0.5"]}, "once for two different models"),
        (2, {"model": ["a", "b", "c"]}, "3 times"),
        (1, {"model": ["a", "b"]}, "deepshap compare"),
        (1, {"model": ["a"], "size": ["big"]}, "224x320"),
        (1, {"model": ["a"], "std": [""]}, "--std"),
    ],
)
def test_ambiguous_options_are_refused(count, typed, message):
    with pytest.raises(DeepShapError, match=message):
        parse_options(count, **typed)


@pytest.mark.parametrize(
    ("option", "text", "expected"),
    [
        ("labels", "cat, hot dog", ["cat", "hot dog"]),
        ("labels", "data/a,b.txt", "data/a,b.txt"),
        ("output", "-1", -1),
        ("output", "logits", "logits"),
        ("window", "-600,1500", [-600, 1500]),
        ("slice", "middle", "middle"),
        ("transform_input", "false", False),
    ],
)
def test_typed_text_becomes_load_models_keyword(option, text, expected):
    assert parse_options(1, model=["m"], **{option: [text]})[0].keywords == {option: expected}


def test_every_keyword_of_load_model_can_be_typed():
    keywords = list(inspect.signature(load_model).parameters)[1:]
    assert sorted(["device", *(option.name for option in MODEL_OPTIONS)]) == sorted(keywords)


TRAINING_SCRIPT = """
import torch
from torch import nn
from torchvision import datasets, models, transforms

normalise = [transforms.ToTensor(), transforms.Normalize([0.4, 0.5, 0.6], [0.3, 0.2, 0.25])]
train_transform = transforms.Compose([transforms.RandomResizedCrop(40), *normalise])
val_transform = transforms.Compose([transforms.Resize(44), transforms.CenterCrop(40), *normalise])
train = datasets.ImageFolder("photos", train_transform)
val = datasets.ImageFolder("photos", val_transform)

model = models.shufflenet_v2_x0_5()
model.fc = nn.Linear(model.fc.in_features, len(train.classes))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
for epoch in range(6):
    for images, labels in torch.utils.data.DataLoader(train, batch_size=4, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
torch.optim.swa_utils.update_bn(torch.utils.data.DataLoader(val, batch_size=4), model)
saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
torch.save({**saved, "class_to_idx": train.class_to_idx}, "best.pt")

model.eval()
probabilities = {
    path: dict(zip(val.classes, model(val[index][0][None]).softmax(1)[0].tolist()))
    for index, (path, _) in enumerate(val.samples)
}
"""


def test_a_fine_tuned_model_has_its_training_scripts_probabilities(command):
    Path("train.py").write_text(TRAINING_SCRIPT)
    probabilities = runpy.run_path("train.py", run_name="__main__")["probabilities"]
    checkpoint = Path("best.pt").read_bytes()
    arguments = (
        "explain photos --model torchvision:shufflenet_v2_x0_5 --weights best.pt --references black"
    )

    without_preprocessing = command(f"{arguments} --size 40")
    assert (
        without_preprocessing.status == 1
        and "--preprocess train.py:val_transform" in without_preprocessing.err
    )
    for out, preprocessing in {
        "own": "--preprocess train.py:val_transform",
        "typed": "--resize 44 --size 40 --mean 0.4,0.5,0.6 --std 0.3,0.2,0.25",
    }.items():
        assert command(f"{arguments} {preprocessing} --out {out}").status == 0
        for path, expected in probabilities.items():
            explanation = load(Path(out, f"{Path(path).relative_to('photos')}.npz"))
            assert explanation.display_values[0].tolist() == pytest.approx(
                [*expected.values()], abs=1e-4
            )
            assert explanation.labels[int(explanation.targets)] == max(expected, key=expected.get)
    assert Path("best.pt").read_bytes() == checkpoint


def test_a_multispectral_checkpoint_credits_the_band_that_it_reads(command):
    model = timm.create_model("test_resnet", in_chans=13, num_classes=2)
    model.conv1[0].weight.data[:, torch.arange(13) != 7] = 0
    torch.save(model.state_dict(), "best.pt")
    bands = np.random.default_rng(0).integers(0, 10000, (32, 32, 13), np.uint16)
    tifffile.imwrite("tile.tif", bands, photometric="minisblack", planarconfig="contig")
    options = "--size 32 --mean 0.2 --std 0.1 --white 10000 --bands 3,2,1"
    assert command(f"explain tile.tif --model test_resnet --weights best.pt {options}").status == 0

    explanation = load("deepshap-out/tile.tif.npz")
    assert explanation.values[0, 0].abs().sum((1, 2)).nonzero().flatten().tolist() == [7]
    expected = model.eval()((torch.tensor(bands / 10000).float().movedim(2, 0)[None] - 0.2) / 0.1)
    torch.testing.assert_close(explanation.class_outputs, expected)
