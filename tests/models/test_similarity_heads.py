"""Zero-shot classifiers, and the similarity between images."""

import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cosine_similarity
from torchvision import transforms

import deepshap
from deepshap import DeepShapError, explain, load, load_model
from deepshap.cli import run_command
from tests.images import PREPROCESS, create_image

TEXTS = ["a cat", "a dog", "a big dog"]
TINY_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def draw_square(corner, colour=(255, 0, 0), image=None):
    """Fill one quarter of a black image, or of `image`."""
    image = image or Image.new("RGB", (32, 32))
    image.paste(colour, (*corner, corner[0] + 16, corner[1] + 16))
    return image


def compute_share(values, corner):
    """Return the fraction of a heatmap's absolute values in the quarter at `corner`."""
    x, y = corner
    return float(values[..., y : y + 16, x : x + 16].abs().sum() / values.abs().sum())


@pytest.fixture(scope="module", params=["CLIP", "Siglip", "ChineseCLIP", "AltCLIP", "Blip"])
def dual_encoder(request, tmp_path_factory):
    """A directory with a small random model, and that model's own logits for an image."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    is_siglip = request.param == "Siglip"
    vocabulary = ["<pad>", "a", "cat", "dog", "big", "<end>", "?"]
    words = {word: index for index, word in enumerate(vocabulary)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.TemplateProcessing("$A <end>", None, [("<end>", 5)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        model_max_length=8,
        model_input_names=["input_ids"] + ["attention_mask"] * (not is_siglip),
    )
    ids = {"bos_token_id": 0, "eos_token_id": 5, "pad_token_id": 0, "vocab_size": 7}
    text_config = {"max_position_embeddings": 8 if is_siglip else 10, "initializer_range": 0.5}
    config = getattr(transformers, f"{request.param}Config")(
        text_config={**TINY_CONFIG, **ids, **text_config},
        vision_config={**TINY_CONFIG, "image_size": 32, "patch_size": 8, "initializer_range": 0.1},
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval()
    model.logit_scale.data.fill_(2)
    getattr(model, "logit_bias", torch.zeros(1)).data.fill_(-1)
    processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    directory = tmp_path_factory.mktemp(request.param)
    for part in (model, tokenizer, processor):
        part.save_pretrained(directory)

    @torch.no_grad()
    def get_probabilities(image):
        # Each text is passed by itself, so that only SigLIP's is padded.
        padding = "max_length" if is_siglip else False
        pixels = processor(image, return_tensors="pt")
        tokens = (tokenizer([text], padding=padding, return_tensors="pt") for text in TEXTS)
        logits = torch.cat([model(**row, **pixels).logits_per_image for row in tokens], dim=1)
        return logits.sigmoid() if is_siglip else logits.softmax(1)

    return directory, get_probabilities


def test_labels_are_a_zero_shot_models_prompts(dual_encoder):
    directory, get_probabilities = dual_encoder
    explanation = explain(directory, draw_square((16, 0)), labels=TEXTS, references="black")
    torch.testing.assert_close(explanation.display_values, get_probabilities(draw_square((16, 0))))
    assert explanation.method == "deep" and compute_share(explanation.values, (16, 0)) > 0.999


def test_only_siglips_prompts_are_lower_cased(dual_encoder):
    directory, _ = dual_encoder
    upper, lower = (load_model(directory, labels=[text]) for text in ("A Cat", "a cat"))
    assert upper.model.anchors.equal(lower.model.anchors) == ("Siglip" in directory.name)
    assert upper.labels == ("A Cat",)


def test_zero_shot_from_the_command_line(dual_encoder, tmp_path):
    directory, get_probabilities = dual_encoder
    draw_square((0, 16)).save(tmp_path / "a.png")
    options = ["--labels", "cat,dog,big dog", "--prompt", "a {}", "--references", "black"]
    paths = [f"{tmp_path}/a.png", "--model", str(directory), "--out", f"{tmp_path}/out"]
    assert run_command(["explain", *paths, *options]) == 0
    explanation = load(tmp_path / "out/a.png.npz")
    torch.testing.assert_close(explanation.display_values, get_probabilities(draw_square((0, 16))))
    assert compute_share(explanation.values, (0, 16)) > 0.999


def test_a_single_prompt_has_no_softmax(dual_encoder):
    expected = "multilabel" if "Siglip" in dual_encoder[0].name else "values"
    assert load_model(dual_encoder[0], labels=["a cat"]).returns == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass the texts as labels="),
        ({"labels": ["cat"], "prompt": "a photo"}, "no placeholder"),
        ({"labels": ["a " * 9]}, "over 8 tokens"),
    ],
)
def test_unusable_prompts_are_refused(options, message, dual_encoder):
    with pytest.raises(DeepShapError, match=message):
        load_model(dual_encoder[0], **options)


def test_a_directory_without_its_tokenizer_is_refused(dual_encoder, tmp_path):
    shutil.copytree(
        dual_encoder[0], tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*")
    )
    with pytest.raises(DeepShapError, match="tokenizer"):
        load_model(tmp_path / "model", labels=TEXTS)


def test_new_labels_do_not_rename_the_old_prompts(dual_encoder):
    with pytest.raises(DeepShapError, match="fixed when it was loaded"):
        explain(load_model(dual_encoder[0], labels=TEXTS), create_image(), labels=TEXTS[::-1])


BACKBONE = """
from torch import nn

def colours():
    return nn.Sequential(nn.ConstantPad2d(1, 0.1), nn.AdaptiveAvgPool2d(1))
"""
# They share their red, at different positions. One also has green, and the other blue.
FIRST = draw_square((16, 16), (0, 255, 0), draw_square((0, 0)))
SECOND = draw_square((0, 16), (0, 0, 255), draw_square((16, 0)))


def assert_credits_the_red_in_both_images(explanation):
    assert explanation.returns == "values"
    assert explanation.outputs[:, 0].tolist() == pytest.approx([0.546, 0.546], abs=0.02)
    positive = explanation.values.clamp_min(0)
    assert compute_share(positive[0], (0, 0)) > 0.99 and compute_share(positive[1], (16, 0)) > 0.99


def test_similarity_has_a_map_on_both_images(tmp_path):
    model = nn.Sequential(nn.ConstantPad2d(1, 0.1), nn.AdaptiveAvgPool2d(1))
    settings = {"preprocess": transforms.ToTensor(), "references": "black"}
    deepshap.similarity(model, FIRST, SECOND, **settings).save(tmp_path / "pair.npz")
    assert_credits_the_red_in_both_images(load(tmp_path / "pair.npz"))
    assert model.training


def test_similarity_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(BACKBONE)
    FIRST.save("a.png")
    SECOND.save("b.png")
    model = "--model net.py:colours --size 32 --mean 0 --std 1 --references black"
    assert run_command(f"similarity a.png b.png {model} --out pair.png".split()) == 0
    assert_credits_the_red_in_both_images(pair := load("pair.npz"))
    assert np.ptp(np.array(Image.open("pair.png")))
    assert run_command(f"explain a.png --similar-to b.png {model} --out out".split()) == 0
    torch.testing.assert_close(load("out/a.png.npz").values[0], pair.values[0])


def test_a_classifiers_embedding_is_what_its_head_reads():
    model, images = (
        timm.create_model("test_resnet").eval(),
        [create_image(seed=0), create_image(seed=1)],
    )
    explanation = deepshap.similarity(model, *images, preprocess=PREPROCESS, references="black")
    model.reset_classifier(0)
    expected = cosine_similarity(*(model(PREPROCESS(image)[None]) for image in images))
    torch.testing.assert_close(explanation.outputs[:, 0], expected.expand(2))


def test_a_hugging_face_backbone_gives_its_class_token(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(**TINY_CONFIG, image_size=32, patch_size=8)
    model = transformers.ViTModel(config, add_pooling_layer=False).eval()
    model.save_pretrained(tmp_path)
    images = [create_image(seed=0), create_image(seed=1)]
    explanation = deepshap.similarity(tmp_path, *images, preprocess=PREPROCESS, references="black")
    tokens = [model(PREPROCESS(image)[None]).last_hidden_state[:, 0] for image in images]
    torch.testing.assert_close(explanation.outputs[:, 0], cosine_similarity(*tokens).expand(2))
