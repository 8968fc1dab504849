from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from timm.data.readers.reader_image_folder import find_images_and_targets
from torch import nn
from torch.nn.utils import prune

from deepshap import DeepShapError, load_model
from deepshap.models.checkpoint import read_checkpoint
from tests.images import PREPROCESS, create_image

TINY_MODEL = "test_resnet"  # timm's smallest


@pytest.fixture(scope="module")
def state():
    return timm.create_model(TINY_MODEL, num_classes=3).state_dict()


@pytest.fixture
def save_and_load(tmp_path):
    def save_and_load(content, name=TINY_MODEL, **options):
        torch.save(content, tmp_path / "best.pt")
        return load_model(name, weights=tmp_path / "best.pt", **options)

    return save_and_load


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def double_weights(state):
    return {key: 2 * tensor for key, tensor in state.items()}


def assert_has_weights(classifier, state):
    torch.testing.assert_close(classifier.model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": add_prefix("module.", state), "epoch": 3},
        lambda state: {"net_g": state, "best": np.float64(0.9), "args": Namespace(lr=np.ones(2))},
        lambda state: {
            "model_state_dict": add_prefix("_orig_mod.", state),
            "acc": torch.tensor(0.9),
        },
        lambda state: {"model": state, "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}},
        lambda state: {"state_dict": add_prefix("model.", state) | {"loss.weight": torch.ones(3)}},
        lambda state: {"model": state, "criterion": {"weight": torch.ones(3)}, "path": Path("a")},
        lambda state: {"model": state, "history": defaultdict(list, loss=[torch.ones(())])},
        lambda state: defaultdict(dict, model=state, counts=defaultdict(int, cat=3)),
    ],
)
def test_checkpoints_as_trainers_save_them(wrap, state, save_and_load):
    classifier = save_and_load(wrap(state))
    assert_has_weights(classifier, state)
    assert classifier.labels is classifier.returns is classifier.preprocessing is None


def test_safetensors_are_known_by_their_contents(state, tmp_path):
    safetensors.torch.save_file(state, tmp_path / "best")
    assert_has_weights(load_model(TINY_MODEL, weights=tmp_path / "best"), state)


@pytest.mark.parametrize(
    ("wrap", "first", "second"),
    [
        (
            lambda a, b: add_prefix("model.", a) | add_prefix("swa.module.", b),
            "model",
            "swa.module",
        ),
        (lambda a, b: {"state_dict": a, "state_dict_ema": b}, "state_dict", "state_dict_ema"),
        (lambda a, b: {"s": add_prefix("net.", a) | add_prefix("ema.", b)}, "s.net", "s.ema"),
        (lambda a, b: a | add_prefix("ema.", b), ".", "ema"),
    ],
)
def test_the_user_chooses_between_two_copies(wrap, first, second, state, save_and_load):
    content = wrap(state, double_weights(state))
    with pytest.raises(DeepShapError, match="several copies") as raised:
        save_and_load(content)
    for key, expected in ((first, state), (second, double_weights(state))):
        assert f'weights_key="{key}"' in str(raised.value)
        assert_has_weights(save_and_load(content, weights_key=key), expected)


HEAD = {"weight": torch.ones(2, 3), "bias": torch.ones(2)}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: add_prefix("backbone.", state) | add_prefix("head.", HEAD),
        lambda state: {"backbone": state, "head": HEAD},
        lambda state: add_prefix("backbone.", state) | {"temperature": torch.tensor(2.0)},
    ],
)
def test_weights_beside_the_backbone_are_not_ignored(wrap, state, save_and_load):
    with pytest.raises(DeepShapError, match=r'do not fit.*weights_key="backbone"'):
        save_and_load(wrap(state))
    assert_has_weights(save_and_load(wrap(state), weights_key="backbone"), state)


def test_a_head_is_noticed_within_the_chosen_copy_too(state, save_and_load):
    def add_head(part):
        return add_prefix("backbone.", part) | add_prefix("head.", HEAD)

    content = {"model": add_head(state), "ema": add_head(double_weights(state))}
    with pytest.raises(DeepShapError, match=r'"model.backbone" or weights_key="ema.backbone"'):
        save_and_load(content)
    with pytest.raises(DeepShapError, match="builds the whole model"):
        save_and_load(content, weights_key="ema")
    with pytest.raises(DeepShapError, match="one of: model, ema"):
        save_and_load(content, weights_key="swa")


def test_class_names_are_read_from_the_checkpoint(state, save_and_load):
    content = {"model": state, "class_to_idx": {"fox": 2, "dog": 0, "cat": 1}}
    assert save_and_load(content).labels == ("dog", "cat", "fox")
    assert save_and_load(content, labels=["a", "b", "c"]).labels == ("a", "b", "c")
    with pytest.raises(DeepShapError, match="another order: 'dog', 'cat', 'fox'"):
        save_and_load(content, labels=["cat", "dog", "fox"])


def test_a_thousand_classes_are_imagenets_only_if_the_user_says_so(save_and_load):
    state = timm.create_model(TINY_MODEL).state_dict()
    assert save_and_load(state).labels is None
    assert save_and_load(state, labels="imagenet").labels[281].startswith("tabby")


@pytest.mark.parametrize("channels", [1, 13])
def test_the_first_layer_follows_the_checkpoint(channels, save_and_load):
    model = torchvision.models.squeezenet1_1(num_classes=2).eval()
    model.features[0] = nn.Conv2d(channels, 64, 3, 2, bias=False)
    name = "torchvision:squeezenet1_1"
    with pytest.raises(DeepShapError, match="with mean= and std="):
        save_and_load(model.state_dict(), name, preprocess="pretrained")
    classifier = save_and_load(model.state_dict(), name, size=32, mean=0.5, std=0.2)
    batch = torch.randn(1, *classifier.input_shape)
    assert batch.shape[1] == channels and classifier.model(batch).equal(model(batch))


def test_a_backbone_takes_the_head_that_the_checkpoint_has(save_and_load, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *a, **k: create(*a, **{"num_classes": 0} | k))
    state = create(TINY_MODEL, num_classes=3).state_dict()
    assert_has_weights(save_and_load(state), state)


def test_layer_versions_and_batch_counts_are_not_needed(save_and_load):
    state = torchvision.models.mnasnet0_5(num_classes=2).state_dict()
    minimal_state = {key: tensor for key, tensor in state.items() if "num_batches" not in key}
    assert_has_weights(save_and_load(minimal_state, "torchvision:mnasnet0_5"), state)


@pytest.mark.parametrize("saved_with_head", [False, True])
@pytest.mark.parametrize("name", [TINY_MODEL, "torchvision:shufflenet_v2_x0_5"])
def test_similarity_uses_a_checkpoints_features(name, saved_with_head, save_and_load):
    model = (
        timm.create_model(TINY_MODEL)
        if name == TINY_MODEL
        else torchvision.models.shufflenet_v2_x0_5()
    )
    full_state = model.state_dict()
    model.fc = nn.Identity()
    state = full_state if saved_with_head else model.state_dict()
    classifier = save_and_load(state, name, preprocess=PREPROCESS, similar_to=create_image())
    batch = PREPROCESS(create_image(seed=1))[None]
    torch.testing.assert_close(
        classifier.model.encoder(batch), model.eval()(batch), atol=0, rtol=1e-5
    )


def test_class_names_that_fit_no_layer_are_ignored(state, save_and_load):
    assert save_and_load({"model": state, "classes": list("abcde")}).labels is None


def test_each_weight_is_located_in_the_file(state, tmp_path):
    torch.save({"state_dict": add_prefix("module._orig_mod.", state)}, tmp_path / "best.pt")
    model = timm.create_model(TINY_MODEL, num_classes=3)
    saved = read_checkpoint(tmp_path / "best.pt").match_tensors(model)
    assert saved["fc.weight"].location == ("state_dict", "module._orig_mod.fc.weight")


def test_a_pruned_state_dict_gives_the_pruned_outputs(save_and_load):
    model = timm.create_model(TINY_MODEL, num_classes=3).eval()
    for layer, name in ((model.conv1[0], "weight"), (model.fc, "weight"), (model.fc, "bias")):
        prune.random_unstructured(layer, name, 0.5)
    batch = torch.randn(2, 3, 32, 32)
    assert save_and_load({"model": model.state_dict()}).model(batch).equal(model(batch))


@pytest.fixture
def grades(tmp_path):
    for name in ("grade1", "grade10", "Grade2"):
        (tmp_path / "train" / name).mkdir(parents=True)
        (tmp_path / "train" / name / "a.png").touch()
    return tmp_path / "train"


def test_timms_training_script_numbers_the_classes_in_natural_order(state, grades, save_and_load):
    def create_content(**args):
        return {"arch": TINY_MODEL, "version": 2, "state_dict": state, "args": Namespace(**args)}

    timm_order = tuple(find_images_and_targets(str(grades))[1])
    sorted_order = tuple(torchvision.datasets.ImageFolder(grades).classes)
    assert timm_order != sorted_order
    assert save_and_load(create_content(class_map=""), labels=grades).labels == timm_order
    assert save_and_load(state, labels=grades).labels == sorted_order
    with_image_folder = create_content(dataset="torch/image_folder")
    assert save_and_load(with_image_folder, labels=grades).labels == sorted_order
    with pytest.raises(DeepShapError, match="class map"):
        save_and_load(create_content(class_map="map.txt"), labels=grades)
