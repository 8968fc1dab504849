import copy
import json
from dataclasses import replace

import pytest
import torch
from PIL import ImageDraw
from torch.utils.data import TensorDataset

import deepshap
from deepshap import DeepShapError
from tests.auditing.shortcuts.synthetic import MARK, create_images
from tests.repairing.marked_data import (
    LABELS,
    OPTIONS,
    MarkModel,
    compute_accuracy,
    create_dataset,
)


def run_repair(model, data=None, **options):
    data = create_dataset() if data is None else data
    options = OPTIONS | {"labels": LABELS, "search_budget": 1} | options
    return deepshap.repair(model, data, **options)


def test_the_copy_is_repaired_and_the_users_state_is_unchanged(audit, tmp_path):
    model = MarkModel().train()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    with torch.inference_mode():
        result = run_repair(model, findings=audit.findings, out=tmp_path)

    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training and not model.head._forward_pre_hooks
    assert (compute_accuracy(model, 1), compute_accuracy(model, 0)) == (1, 0)
    assert min(compute_accuracy(result.model, 1), compute_accuracy(result.model, 0)) > 0.9
    measures = result.measures
    assert (
        measures["counterfactual_accuracy_before"] < 0.1 < 0.9 < measures["counterfactual_accuracy"]
    )
    assert measures["strength"] < 0.2 < 0.8 < measures["strength_before"]
    assert result.passed and result.sentence in result.report.read_text("utf-8")
    torch.testing.assert_close(torch.load(result.checkpoint), result.model.state_dict())


def test_the_held_out_images_do_not_affect_the_weights(audit):
    data = create_dataset()
    first = run_repair(MarkModel(), data, findings=audit.findings)
    held_out = list(map(int, first.held_out))
    assert len(held_out) == len(data) // 4
    data.tensors[0][held_out] = data.tensors[0][held_out].flip(1)

    second = run_repair(MarkModel(), data, findings=audit.findings)

    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict())


@pytest.mark.parametrize(("output_count", "returns"), [(1, "logits"), (2, "multilabel")])
def test_sigmoid_heads_are_repaired(audit, output_count, returns):
    result = run_repair(MarkModel(output_count), findings=audit.out, returns=returns)
    assert result.passed
    assert min(compute_accuracy(result.model, 1), compute_accuracy(result.model, 0)) > 0.9


def test_without_true_classes_the_predictions_are_the_targets(audit):
    result = run_repair(MarkModel(), TensorDataset(create_dataset()[:][0]), findings=audit.findings)
    assert "accuracy" not in result.measures
    assert result.measures["counterfactual_consistency"] > 0.9
    assert compute_accuracy(result.model, 0) > 0.9


def test_a_model_that_has_only_the_shortcut_fails_and_gets_no_checkpoint(audit, tmp_path):
    result = run_repair(MarkModel(sees_colour=False), findings=audit.findings, out=tmp_path)
    assert not result.passed and "did not" in result.sentence
    assert result.checkpoint is None and not list(tmp_path.glob("repaired*"))
    assert result.report.is_file()
    assert json.loads((tmp_path / "findings.json").read_bytes())["passed"] is False


def draw_mark(image):
    image = image.copy()
    for row, column in torch.ones_like(MARK).nonzero().tolist():
        ImageDraw.Draw(image).point((column + 2, row + 2), (255 * int(MARK[row, column]),) * 3)
    return image


def test_a_users_probe_is_repaired_against():
    model = MarkModel()
    model.head.weight.data = torch.tensor([[-4.0, -2.0], [4.0, 2.0]])
    model.head.bias.data.zero_()
    images, classes = create_images(48), torch.arange(48) % 2
    images[:, 0] += 0.2 * classes[:, None, None] - 0.1

    result = run_repair(model, TensorDataset(images, classes), probes={"mark": draw_mark})

    assert compute_accuracy(model, 0) == 0.5
    assert result.passed and compute_accuracy(result.model, 0) > 0.9


def test_workers_give_the_same_weights(audit):
    serial, parallel = (
        run_repair(MarkModel(), findings=audit.findings, num_workers=count) for count in (0, 2)
    )
    torch.testing.assert_close(parallel.model.state_dict(), serial.model.state_dict())


def test_an_existing_checkpoint_and_the_audit_are_never_replaced(audit, tmp_path):
    (tmp_path / "repaired.pt").write_bytes(b"weights")
    with pytest.raises(DeepShapError, match="never replaces a checkpoint"):
        run_repair(MarkModel(), findings=audit.findings, out=tmp_path)
    with pytest.raises(DeepShapError, match="would replace the audit"):
        run_repair(MarkModel(), findings=audit.findings, out=audit.out)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"weights"]


def test_a_finding_of_a_background_needs_masks(audit):
    with pytest.raises(DeepShapError, match="masks="):
        run_repair(MarkModel(), findings=replace(audit.findings[0], kind="background"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"findings": None}, "nothing to repair"),
        ({"findings": []}, "no proven finding"),
        ({"select": 0}, "does not number a finding"),
        ({"select": [1, 9]}, "does not number a finding"),
        ({"data": create_dataset(count=8)}, "at least 32 readable images, but the data has 8"),
    ],
)
def test_invalid_options_are_refused(audit, options, message):
    with pytest.raises(DeepShapError, match=message):
        run_repair(MarkModel(), **{"findings": audit.findings} | options)
