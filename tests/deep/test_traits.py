"""Models with the traits that break other implementations add up, and are left as they were."""

import copy
import random

import numpy as np
import pytest
import torch

from deepshap import DeepExplainer, UnsupportedModelError
from tests.deep.traits import CASES

LAYERS = {"integer_tokens": "0", "image_and_category": ["conv", "embed"]}
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def to_tuple(data):
    return data if isinstance(data, tuple) else (data,)


def snapshot_state(model, *data):
    """Everything that a call must leave alone, in a form that == compares."""
    modules = [
        (m.training, [len(v) for k, v in vars(m).items() if k.endswith("hooks")], sorted(vars(m)))
        for m in model.modules()
    ]
    tensors = [*model.parameters(), *model.buffers(), *(p for d in data for p in to_tuple(d))]
    return (
        modules,
        [(t.tolist(), t.stride(), t.requires_grad, t.grad is None) for t in tensors],
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        (torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()),
        (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()),
        len(torch.nn.modules.module._global_forward_pre_hooks),
    )


@torch.no_grad()
def compute_logits(model, data):
    returned = model.eval()(*copy.deepcopy(to_tuple(data)))
    if isinstance(returned, tuple | dict):
        returned = returned[0 if isinstance(returned, tuple) else "logits"]
    return returned


@pytest.mark.parametrize("max_rule", ["cross", "shapley"])
@pytest.mark.parametrize("name", CASES)
def test_values_add_up_and_nothing_is_touched(name, max_rule):
    model, inputs, references = CASES[name]()
    before = snapshot_state(model, inputs, references)
    explainer = DeepExplainer(model, references, layer=LAYERS.get(name), max_rule=max_rule)
    values = explainer(inputs, targets="all").values
    assert snapshot_state(model, inputs, references) == before

    scores = compute_logits(model, inputs)
    change = scores.float() - compute_logits(model, references).float().mean(0)
    total = sum(part.flatten(2).sum(2) for part in to_tuple(values))
    assert (total - change).abs().max() < TOLERANCES[scores.dtype] * change.abs().max()


@pytest.mark.parametrize("name", LAYERS)
def test_integer_inputs_are_refused_with_a_pointer_to_layer(name):
    model, inputs, references = CASES[name]()
    before = snapshot_state(model.train(), inputs, references)
    with pytest.raises(UnsupportedModelError, match="Pass layer="):
        DeepExplainer(model, references)(inputs)
    assert snapshot_state(model, inputs, references) == before
