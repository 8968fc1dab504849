"""The default references hold no evidence for the model in hand; others are taken as named."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

import deepshap
from deepshap import DeepShapError, Pipeline
from deepshap.pipeline.references.synthetic import draw_shared_references
from tests.images import PREPROCESS, create_image, create_small_cnn


class Redness(nn.Module):
    """Classifies red images as defects, and all others, including synthetic ones, as normal."""

    def __init__(self, head):
        super().__init__()
        self.head, self.gain = head, nn.Parameter(torch.tensor(40.0))

    def forward(self, x):
        return self.head(self.gain * (x[:, 0] - x[:, 1]).mean((1, 2))[:, None] - 8)


def to_two_logits(z):
    return torch.cat([-z / 2, z / 2], 1)


def to_ten_logits(z):
    return torch.cat([to_two_logits(z), (0 * z - 3).expand(-1, 8)], 1)


HEADS = {
    "two classes": (to_two_logits, {}),
    "ten classes": (to_ten_logits, {}),
    "a softmax": (lambda z: to_two_logits(z).softmax(1), {}),
    "one logit": (lambda z: z, {"labels": ["normal", "defect"]}),
    "one sigmoid": (torch.sigmoid, {"labels": ["normal", "defect"]}),
    "a single output": (torch.neg, {}),
    "several labels": (lambda z: torch.cat([-z, z], 1), {"returns": "multilabel"}),
}
# A logit of 3 each way, where the leaves as they are drawn score about 8 for "normal".
NORMAL, DEFECT = (Image.new("RGB", (16, 16), (100 + red, 100, 100)) for red in (32, 70))


def wrap_with_numpy(model):
    return lambda batch: model(torch.from_numpy(batch)).detach().numpy()


@pytest.mark.parametrize(("head", "settings"), HEADS.values(), ids=list(HEADS))
@pytest.mark.parametrize("wrap", [lambda model: model, wrap_with_numpy], ids=["torch", "numpy"])
def test_a_member_of_the_catch_all_class_has_a_positive_map(head, settings, wrap):
    model, options = wrap(Redness(head)), {"preprocess": to_tensor, "segments": (2, 2), **settings}
    baseline = deepshap.explain(model, NORMAL, references="leaves", **options)
    explanation = deepshap.explain(model, NORMAL, **options)
    assert baseline.values.sum() < 0 < explanation.values.sum()


def test_a_detector_of_any_sharp_edge_sees_none_in_the_references():
    def detect_edges(x):
        return to_two_logits(50 * x.diff().abs().amax((1, 2, 3))[:, None] - 6)

    scratched = Image.new("RGB", (64, 64), (100, 100, 100))
    scratched.paste((160, 160, 160), (30, 10, 31, 50))
    explanation = deepshap.explain(detect_edges, scratched, preprocess=to_tensor)
    assert int(explanation.targets) == 1 and abs(explanation.base_values) < 0.3


@pytest.mark.parametrize("method", ["deep", "lrp", "exact"])
def test_a_logit_between_zero_and_one_is_not_taken_for_a_probability(method):
    borderline_image, model = Image.new("RGB", (16, 16), (153, 100, 100)), Redness(lambda z: z)
    settings = {"preprocess": to_tensor, "labels": ["normal", "defect"], "method": method}
    explanation = deepshap.explain(model, borderline_image, **settings)
    logit = model(explanation.inputs).detach()
    assert 0 < logit < 0.5
    assert int(explanation.targets) == 1
    torch.testing.assert_close(explanation.probabilities, logit.sigmoid())


def test_a_colour_cast_that_decides_the_class_gets_all_the_credit():
    explanation = deepshap.explain(Redness(to_two_logits), DEFECT, preprocess=to_tensor)
    assert float(explanation.values.sum()) == pytest.approx(float(explanation.outputs), abs=0.35)


def test_all_images_share_the_references_which_the_model_sees_once():
    model, rows = Redness(to_two_logits), []
    explain = Pipeline(model, preprocess=to_tensor)
    first = explain([NORMAL, DEFECT], targets=0)
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    repeated = explain(create_image(16, 16), targets=0)
    assert rows == [1]
    assert first.base_values.unique().tolist() == [float(repeated.base_values)]


def test_tensors_of_one_range_share_their_references_within_a_mixed_batch():
    model, row_counts = Redness(to_two_logits), []
    scales = torch.tensor([1.0, 4.0] * 6).view(-1, 1, 1, 1)
    images = scales * torch.rand(12, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    explain = Pipeline(model)
    singles = [explain(image[None]) for image in images]
    model.register_forward_pre_hook(lambda _, inputs: row_counts.append(len(inputs[0])))
    batch = explain(images)
    assert sum(row_counts) < 2 * len(images) + 2 * 8  # per-image references need 8 for each image
    for name in ("values", "base_values"):
        expected = torch.cat([getattr(single, name) for single in singles])
        torch.testing.assert_close(getattr(batch, name), expected)


@pytest.mark.parametrize("method", ["deep", "gradient", "exact"])
def test_a_retrained_model_gets_new_neutral_references(method):
    model = Redness(to_two_logits)
    explain = Pipeline(model, preprocess=to_tensor, method=method)
    explain(NORMAL)
    model.gain.data *= 2
    fresh = deepshap.explain(model, NORMAL, preprocess=to_tensor, method=method)
    torch.testing.assert_close(explain(NORMAL).values, fresh.values)


@pytest.mark.parametrize("returns", [None, "values"])
def test_a_regression_keeps_the_references_as_they_are_drawn(returns):
    age = Redness(lambda z: z / 10 + 58)
    explanation = deepshap.explain(age, NORMAL, preprocess=to_tensor, returns=returns)
    baseline = draw_shared_references("neutral", (3, 16, 16), seed=0)
    assert float(explanation.base_values) == pytest.approx(age(baseline).mean().item())


def test_neutralising_leaves_no_gradient_on_the_model_and_works_in_inference_mode():
    model = Redness(to_two_logits)
    expected = deepshap.explain(model, NORMAL, preprocess=to_tensor)
    with torch.inference_mode():
        assert deepshap.explain(model, NORMAL, preprocess=to_tensor).values.equal(expected.values)
    assert model.gain.grad is None


@pytest.mark.parametrize(("max_references", "count"), [(None, 16), (3, 3), ("3", 3), ("all", 20)])
def test_a_large_directory_is_sampled_by_the_seed(tmp_path, max_references, count):
    for seed in range(20):
        create_image(40, 40, seed).save(tmp_path / f"{seed}.png")
    model, options = create_small_cnn(), {"references": tmp_path, "max_references": max_references}
    first, repeated, other = (
        deepshap.explain(model, create_image(), preprocess=PREPROCESS, seed=seed, **options)
        for seed in (0, 0, 1)
    )
    assert first.settings["references"] == count
    assert first.values.equal(repeated.values) and first.values.equal(other.values) == (count == 20)


def test_references_of_mixed_shapes_are_refused(tmp_path):
    create_image(40, 30).save(tmp_path / "a.png")
    create_image(20, 30).save(tmp_path / "b.png")
    with pytest.raises(DeepShapError, match=r"a.png has \(3, 30, 40\) and b.png has \(3, 30, 20\)"):
        deepshap.explain(
            create_small_cnn(), create_image(), preprocess=to_tensor, references=tmp_path
        )
    ragged = [torch.zeros(1, 3, 8, 8), torch.zeros(1, 3, 9, 9)]
    for references in (ragged, tuple(ragged), np.array([np.ones(2), np.ones(3)], object)):
        with pytest.raises(DeepShapError, match="references"):
            deepshap.explain(create_small_cnn(), torch.ones(1, 3, 8, 8), references=references)


def test_each_argument_of_a_model_has_its_own_references():
    def compute_scores(image, table):
        return image.mean((1, 2, 3))[:, None] + 2 * table[:, :1]

    table, options = torch.tensor([[3.0, 1.0]]), {"preprocess": to_tensor, "returns": "values"}
    white = Image.new("RGB", (8, 8), "white")
    explanation = deepshap.explain(
        compute_scores, (white, table), references=("black", 0 * table), **options
    )
    assert float(explanation.values[0].sum()) == pytest.approx(1)
    assert explanation.values[1].tolist() == [[[6, 0]]]
    with pytest.raises(DeepShapError, match="set references= to a batch"):
        deepshap.explain(compute_scores, (white, table), **options)


def test_a_tuple_of_images_is_a_batch_unless_the_model_takes_several():
    def paired_model(before, after):
        return (after - 0 * before).mean((2, 3))

    pair = create_image(), create_image(seed=1)
    assert len(deepshap.explain(create_small_cnn(), pair, preprocess=PREPROCESS)) == 2
    explanation = deepshap.explain(paired_model, pair, preprocess=PREPROCESS)
    assert len(explanation) == 1 and not explanation.values[0].any() and explanation.values[1].any()
    assert explanation.argument(1).photos[0].pixels.ne(explanation.photos[0].pixels).any()


def test_a_single_tensor_and_a_uint8_array_are_images():
    explain = Pipeline(create_small_cnn(), preprocess=PREPROCESS)
    expected = explain(create_image()).values
    array = (to_tensor(create_image()) * 255).round().byte().permute(1, 2, 0).numpy()
    torch.testing.assert_close(explain(PREPROCESS(create_image())).values, expected)
    for pixels in (array, to_tensor(create_image()), torch.from_numpy(array).permute(2, 0, 1)):
        torch.testing.assert_close(explain(pixels).values, expected)
    single = deepshap.explain(create_small_cnn(), PREPROCESS(create_image()), references="blur")
    assert single.values.shape == expected.shape
