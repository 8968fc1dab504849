"""Models from timm, by name and as the user's own modules."""

import threading

import pytest
import timm
import torch
from timm.data import create_transform, resolve_model_data_config
from torchvision import transforms

from deepshap import DeepShapError, explain, load_model
from deepshap.models.loader import resolve_classifier
from tests.images import MEAN, PREPROCESS, STD, create_image

TINY_MODEL = "test_resnet"  # timm's smallest
PRETRAINED_MODEL = "mobilenetv3_small_100.lamb_in1k"


def assert_same_outputs(classifier, model):
    batch = classifier.preprocessing.read_input(create_image())[None]
    torch.testing.assert_close(classifier.model(batch), model.eval()(batch))


@pytest.fixture(scope="module")
def pretrained():
    return load_model(PRETRAINED_MODEL)


def test_a_timm_name_provides_its_preprocessing_and_labels(pretrained):
    expected_transform = create_transform(**resolve_model_data_config(pretrained.model))
    assert pretrained.preprocessing.read_input(create_image()).equal(
        expected_transform(create_image())
    )
    assert pretrained.labels[281].startswith("tabby") and pretrained.returns == "logits"
    assert pretrained.patch_size is None
    assert_same_outputs(pretrained, timm.create_model(PRETRAINED_MODEL, pretrained=True))


def test_a_downloaded_model_loads_without_the_hub(pretrained, monkeypatch):
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", None)
    assert_same_outputs(load_model(f"hf-hub:timm/{PRETRAINED_MODEL}"), pretrained.model)


def test_loading_leaves_the_generator_to_other_threads(pretrained):
    expected = torch.Generator().manual_seed(0)
    loading, samples = threading.Thread(target=load_model, args=[PRETRAINED_MODEL]), []
    loading.start()
    while loading.is_alive():
        samples.append(torch.rand(1))
        loading.join(0.002)
    assert all(number.equal(torch.rand(1, generator=expected)) for number in samples)


@pytest.mark.parametrize("change", ["nothing", "two classes", "trained"])
def test_a_module_keeps_its_configuration_only_with_the_published_head(change, pretrained):
    model = timm.create_model(PRETRAINED_MODEL, pretrained=True)
    if change == "two classes":
        model.classifier = torch.nn.Linear(1024, 2)
    model.classifier.weight.data *= 1.01 if change == "trained" else 1
    classifier = resolve_classifier(torch.nn.DataParallel(model))
    configuration = classifier.preprocessing, classifier.labels, classifier.returns
    if change == "nothing":
        assert configuration == (pretrained.preprocessing, pretrained.labels, "logits")
        assert resolve_classifier(torch.nn.Sequential(model)).preprocessing is None
        return
    assert configuration == (None, None, None)
    with pytest.raises(DeepShapError, match='preprocess="pretrained"') as raised:
        explain(model, create_image())
    assert "size=" not in str(raised.value)  # explain has no such option
    assert resolve_classifier(model, "pretrained").preprocessing == pretrained.preprocessing


@pytest.mark.parametrize("interpolation", [None, "bicubic", "nearest"])
@pytest.mark.parametrize("resize", [None, 40])
def test_size_is_torchvisions_resize(interpolation, resize, tmp_path):
    torch.save(timm.create_model(TINY_MODEL, num_classes=2).state_dict(), tmp_path / "w.pt")
    options = {
        "size": 32,
        "resize": resize,
        "interpolation": interpolation,
        "mean": MEAN,
        "std": STD,
    }
    classifier = load_model(
        TINY_MODEL, weights=tmp_path / "w.pt", preprocess="pretrained", **options
    )
    mode = transforms.InterpolationMode(interpolation or "bilinear")
    resized = transforms.CenterCrop(32)(transforms.Resize(resize or (32, 32), mode)(create_image()))
    expected = transforms.Normalize(MEAN, STD)(transforms.ToTensor()(resized))
    assert classifier.preprocessing.read_input(create_image()).equal(expected)


@pytest.mark.parametrize(
    "options", [{"size": 32, "preprocess": "pretrained"}, {"preprocess": PREPROCESS}]
)
def test_a_transformer_is_built_for_the_size_it_was_trained_at(options, tmp_path):
    model = timm.create_model("test_vit", img_size=32, num_classes=2)
    torch.save(model.state_dict(), tmp_path / "vit.pt")
    classifier = load_model("timm/test_vit.r160_in1k", weights=tmp_path / "vit.pt", **options)
    assert_same_outputs(classifier, model)
    assert classifier.patch_size == 16


@pytest.mark.parametrize("names", [["ok", "cracked"], {"1": "cracked", "0": "ok"}])
def test_a_timm_directory_provides_its_own_labels_and_takes_a_size(names, tmp_path):
    model = timm.create_model("test_vit", num_classes=2)
    timm.models._hub.save_for_hf(model, tmp_path, {"label_names": names})
    classifier = load_model(tmp_path)
    assert (classifier.labels, classifier.returns) == (("ok", "cracked"), None)
    assert_same_outputs(classifier, model)
    assert load_model(tmp_path, size=64).input_shape == (3, 64, 64)


TOWER = "vit_base_patch32_clip_224.openai"


@pytest.mark.parametrize("source", ["", "timm/", "hf-hub:timm/", "directory"])
def test_a_clip_tower_is_no_classifier_under_any_name(source, tmp_path):
    if source == "directory":
        shape = {"depth": 1, "embed_dim": 12, "num_heads": 1}
        timm.models._hub.save_for_hf(timm.create_model(TOWER, **shape), tmp_path, model_args=shape)
    with pytest.raises(DeepShapError, match="without a trained classifier"):
        load_model(tmp_path if source == "directory" else source + TOWER)
