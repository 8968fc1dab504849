"""Models from Hugging Face, by directory and as the user's own modules."""

import numpy as np
import pytest
import timm
import torch

from deepshap import DeepShapError, explain, load_model
from deepshap.models.loader import resolve_classifier
from tests.images import MEAN, STD, create_image


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def save_model(transformers, tmp_path):
    """A function that saves a tiny fine-tuned model with its processor."""

    def save(**settings):
        config = transformers.ResNetConfig(
            hidden_sizes=[8], depths=[1], embedding_size=8, **settings
        )
        model = transformers.ResNetForImageClassification(config).eval()
        model.save_pretrained(tmp_path)
        transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path)
        return model

    return save


def test_a_hugging_face_directory_provides_its_processor_and_labels(
    save_model, transformers, tmp_path
):
    model = save_model(id2label={0: "ok", 1: "cracked"})
    classifier = load_model(tmp_path)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    expected = processor(create_image(), return_tensors="pt").pixel_values
    assert (classifier.labels, classifier.returns) == (("ok", "cracked"), None)
    assert classifier.preprocessing.read_input(create_image()).equal(expected[0])
    assert classifier.model(expected).logits.equal(model(expected).logits)

    (tmp_path / "preprocessor_config.json").unlink()
    assert load_model(tmp_path).preprocessing is None
    model.resnet.save_pretrained(tmp_path)
    with pytest.raises(DeepShapError, match="without a trained classifier"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("problem", "reading"),
    [
        ("single_label_classification", lambda logits: logits.softmax(1)),
        ("multi_label_classification", torch.sigmoid),
        ("regression", lambda logits: logits),
    ],
)
def test_the_problem_type_says_what_the_outputs_are(problem, reading, save_model, tmp_path):
    model = save_model(problem_type=problem)
    explanation = explain(tmp_path, create_image(), references="black")
    torch.testing.assert_close(
        explanation.display_values, reading(model(explanation.inputs).logits)
    )
    assert not explanation.output_spec.assumed and not explanation.labels  # LABEL_0 is no name


def test_a_hugging_face_module_with_a_new_head(save_model, transformers, tmp_path):
    save_model(id2label={0: "ok", 1: "cracked"}, problem_type="regression")
    load = transformers.AutoModelForImageClassification.from_pretrained
    model = load(tmp_path)
    assert resolve_classifier(model).preprocessing is not None
    model.classifier[1] = torch.nn.Linear(8, 2)
    with_new_head = resolve_classifier(model)
    assert with_new_head.preprocessing is with_new_head.labels is with_new_head.returns is None

    settings = {"id2label": dict(enumerate("abc")), "problem_type": "multi_label_classification"}
    configured = resolve_classifier(load(tmp_path, **settings, ignore_mismatched_sizes=True))
    assert (configured.labels, configured.returns) == (("a", "b", "c"), "multilabel")
    assert configured.preprocessing is None


def test_a_hugging_face_architecture_takes_a_checkpoint(save_model, tmp_path):
    wider = save_model(num_labels=4, num_channels=5)
    torch.save(wider.state_dict(), tmp_path / "wider.pt")
    save_model(id2label={0: "ok", 1: "cracked"}, problem_type="regression")
    classifier = load_model(tmp_path, weights=tmp_path / "wider.pt")
    batch = torch.randn(1, 5, 32, 32)
    assert classifier.model(batch).logits.equal(wider(batch).logits)
    assert classifier.preprocessing is classifier.labels is classifier.returns is None


def test_a_video_model_credits_the_frame_that_differs(transformers, tmp_path):
    shape = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    config = transformers.VideoMAEConfig(**shape, image_size=16, patch_size=8, num_frames=6)
    transformers.VideoMAEForVideoClassification(config).save_pretrained(tmp_path)
    sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    processor = transformers.VideoMAEImageProcessor(**sizes, image_mean=MEAN, image_std=STD)
    processor.save_pretrained(tmp_path)
    frames = [np.zeros((16, 16, 3), np.uint8)] * 6
    frames[4] = np.array(create_image(16, 16))
    clip = processor(frames, return_tensors="pt").pixel_values

    explanation = explain(tmp_path, clip, references="black")
    per_frame = explanation.values[0, 0].abs().sum((1, 2, 3))
    assert explanation.method == "deep" and per_frame[4] > 0.999 * per_frame.sum()
    with pytest.raises(DeepShapError, match="takes video"):
        explain(tmp_path, create_image())


def test_a_timm_wrapper_directory_is_loaded(transformers, tmp_path):
    source = timm.create_model("test_resnet", num_classes=2)
    timm.models._hub.save_for_hf(source, tmp_path / "timm", safe_serialization=True)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        tmp_path / "timm", id2label={0: "ok", 1: "cracked"}, label2id={"ok": 0, "cracked": 1}
    )
    model.save_pretrained(tmp_path / "wrapper")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "timm")
    expected = model.eval()(**processor(create_image(), return_tensors="pt")).logits

    explanation = explain(tmp_path / "wrapper", create_image(), references="black")
    torch.testing.assert_close(explanation.class_outputs, expected)
    assert load_model(tmp_path / "wrapper").labels == ("ok", "cracked")
    assert explanation.settings["model"] == "wrapper"
