"""The user's own code as the model or its preprocessing, and what cannot be loaded."""

import sys
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from torch.nn.utils import prune

from deepshap import DeepShapError, load_model
from deepshap.models.input_options import InputOptions
from deepshap.models.loader import load_for_inspection, resolve_classifier
from tests.images import MEAN, PREPROCESS, STD, create_image, create_small_cnn


def assert_same_outputs(classifier, model):
    batch = classifier.preprocessing.read_input(create_image())[None]
    torch.testing.assert_close(classifier.model(batch), model.eval()(batch))


@pytest.mark.parametrize("name", ["my_net.py:build", "my_net:build"])
def test_a_factory_takes_weights_and_preprocessing_options(name, project):
    model, path = create_small_cnn(2), list(sys.path)
    torch.save(model.state_dict(), "w.pt")
    classifier = load_model(name, weights="w.pt", size=32, resize=36, mean=MEAN, std=STD)
    assert classifier.preprocessing.read_input(create_image()).equal(PREPROCESS(create_image()))
    assert_same_outputs(classifier, model)
    assert sys.path == path


def test_an_imported_module_is_copied_before_it_gets_weights(project, monkeypatch):
    imported, tuned = create_small_cnn().train(), create_small_cnn()
    before = imported[0].weight.clone()
    monkeypatch.setattr(torch, "my_model", imported, raising=False)
    torch.save(tuned.state_dict(), "w.pt")
    assert load_model("torch:my_model", weights="w.pt").model[0].weight.equal(tuned[0].weight)
    assert imported.training and imported[0].weight.equal(before)


def test_a_factory_may_return_its_preprocessing(project):
    torch.save(create_small_cnn(2).state_dict(), "w.pt")
    classifier = load_model("my_net.py:with_preprocessing", weights="w.pt")
    assert classifier.preprocessing.read_input(create_image()).equal(PREPROCESS(create_image()))


@pytest.mark.parametrize("name", ["build", "instance", "half_loaded", "function", "transformer"])
def test_a_factory_without_its_weights_is_refused(name, project):
    torch.save(create_small_cnn(2).state_dict(), "w.pt")
    with pytest.raises(DeepShapError, match=r'random weights.*weights="best.pt"'):
        load_model(f"my_net.py:{name}")
    assert load_model(f"my_net.py:{name}", weights="random").name == f"my_net.py:{name}"


def test_a_traced_model_without_its_weights_is_refused(project):
    Path("traced.py").write_text(
        "import torch\nnet = torch.jit.trace(torch.nn.Linear(3, 2), torch.zeros(1, 3))\n"
    )
    with pytest.raises(DeepShapError, match="random weights"):
        load_model("traced.py:net")


@pytest.mark.parametrize("name", ["loaded", "traced", "loaded_instance"])
def test_a_factory_may_load_its_weights(name, project):
    model = create_small_cnn(2)
    torch.save(model.state_dict(), "w.pt")
    assert_same_outputs(load_model(f"my_net.py:{name}", preprocess=PREPROCESS), model)


def test_a_factory_may_build_a_pruned_model(project):
    model = create_small_cnn(2)
    prune.l1_unstructured(model[4], "weight", 0.5)
    torch.save(model.state_dict(), "w.pt")
    assert_same_outputs(
        load_model("my_net.py:pruned", weights="w.pt", preprocess=PREPROCESS), model
    )


@pytest.mark.parametrize("name", ["py:PREPROCESS", "py:transforms.val", "py:make_transform"])
def test_a_transform_by_name(name, project):
    classifier = resolve_classifier(create_small_cnn(), f"my_net.{name}")
    assert classifier.preprocessing.read_input(create_image()).equal(PREPROCESS(create_image()))


def test_read_options_outlast_a_later_transform(project):
    classifier = load_model("my_net.py:build", weights="random", white=4095)
    for _ in range(2):
        classifier = resolve_classifier(classifier, PREPROCESS)
        assert classifier.preprocessing.read_options.white == 4095
    assert resolve_classifier(classifier) is classifier


def test_the_name_holds_no_absolute_path(project):
    assert load_model(f"{project}/my_net.py:build", weights="random").name == "my_net.py:build"


@pytest.mark.parametrize("name", ["my_net.py:transformer", "test_vit"])
@pytest.mark.parametrize("options", [{}, {"size": 160}, {"mean": 0.5, "std": 0.5}])
def test_a_checkpoints_preprocessing_is_never_guessed(name, options, project):
    torch.save(load_model("my_net.py:transformer", weights="random").model.state_dict(), "w.pt")
    with pytest.raises(DeepShapError, match="size="):
        load_model(name, weights="w.pt", **options).get_image_preprocessing()


def test_listing_layers_needs_no_weights_and_no_normalisation(project):
    assert load_for_inspection("my_net.py:build", size=20).input_shape == (3, 20, 20)
    assert load_for_inspection("my_net.py:transformer").input_shape == (3, 160, 160)


def test_a_volume_models_size_is_a_cube():
    classifier = resolve_classifier(torch.nn.Conv3d(2, 3, 8))
    assert InputOptions(size=8, mean=0, std=1).build_preprocessing(classifier).input_shape == (
        2,
        8,
        8,
        8,
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet81", {}, "Did you mean resnet18 or (?!resnet18 )"),
        ("resnet18.a9_in1k", {}, r"Did you mean resnet18\.a"),
        ("torchvision:resnet81", {}, "Did you mean resnet18"),
        ("torchvision:vgg16.IMAGENET1K_FEATURES", {}, "without a trained classifier"),
        ("vit_small_patch14_dinov2", {}, "without a trained classifier"),
        ("./absent", {}, "no absent/config.json"),
        ("best.pth", {}, 'weights="best.pth"'),
        ("absent.pt2", {}, "does not exist"),
        ("absent.onnx", {}, "does not exist"),
        ("absent.py:build", {}, "FileNotFoundError"),
        ("my_net.py:absent", {}, "no attribute 'absent'"),
        ("my_net.py:build", {"weights": "absent.pt"}, "No such file"),
        ("my_net.py:build", {"weights": "my_net.py"}, "my_net.py"),
        (
            "my_net.py:build",
            {"weights": "object.pt"},
            "pickled fractions.Fraction, and loading it could run code",
        ),
        ("my_net.py:build", {"weights": "part.pt"}, "3 missing, such as 0.bias"),
        ("my_net.py:build", {"weights": "wider.pt"}, "size mismatch for 4.weight"),
        ("my_net.py:build", {"size": 0}, "size=0 is invalid"),
        ("my_net.py:build", {"size": 32, "mean": 127.5, "std": 1}, "by 255"),
        ("my_net.py:build", {"size": 32, "mean": [0, 0], "std": 1}, "one per channel"),
        ("my_net.py:build", {"size": 32, "mean": 0, "std": 0}, "above 0"),
        ("my_net.py:build", {"size": 32, "mean": 0, "std": 1, "channels": 1}, "model failed"),
        ("my_net.py:with_preprocessing", {"labels": ["a"]}, "1 labels, but the model has 2"),
        (
            "my_net.py:build",
            {"size": 32, "resize": 16, "mean": 0, "std": 1},
            "less than the crop of 32x32",
        ),
        ("my_net.py:build", {"interpolation": "cubic"}, "'bicubic'"),
        ("my_net.py:build", {"preprocess": "pretrained"}, "no pretrained preprocessing"),
        ("my_net.py:build", {"preprocess": "train.py"}, "train.py:val_transform"),
        ("my_net.py:build", {"preprocess": PREPROCESS, "mean": 0.5}, "Leave out mean="),
        ("my_net.py:build", {"preprocess": PREPROCESS, "size": 64}, "Leave out size="),
        ("my_net.py:build", {"returns": "scores"}, "'multilabel'"),
        ("my_net.py:build", {"weights_key": "ema"}, "Pass weights= too"),
        ("my_net.py:build", {"transform_input": True}, "applies only to checkpoints"),
        ("my_net.py:build", {"prompt": "a {}"}, "Leave out prompt="),
    ],
)
def test_a_loading_error_is_one_line_with_the_remedy(name, options, message, project):
    torch.save({"state_dict": Fraction(1)}, "object.pt")
    torch.save({"0.weight": create_small_cnn()[0].weight}, "part.pt")
    torch.save(create_small_cnn(7).state_dict(), "wider.pt")
    with pytest.raises(DeepShapError, match=message) as raised:
        load_model(name, **({"weights": "random"} if ".py:" in name else {}) | options)
    assert "\n" not in str(raised.value)
