"""The peers' Deep SHAP, each given the model in the form that it can run."""

import copy
import warnings
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import product

import torch
from torch import nn

from benchmarks.speed.timing import measure_seconds


def copy_without_inplace(model):
    """Return a copy without in-place layers or sums. timm reuses no activation module."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    for module in model.modules():
        if hasattr(module, "inplace"):
            module.inplace = False
    return torch.fx.symbolic_trace(model)  # which writes x += y as x + y


def run_captum(model, inputs, references, target):
    from captum.attr import DeepLift, DeepLiftShap

    method = DeepLiftShap if len(references) > 1 else DeepLift
    return method(model).attribute(inputs, references, target=target)


def run_shap(model, inputs, references, target):
    import shap

    one_output = nn.Sequential(model, _SelectOutput(target))
    return shap.DeepExplainer(one_output, references).shap_values(inputs, check_additivity=False)


def run_tangermeme(model, inputs, references, target):
    """It takes sequences only, so the model gets its shapes back from a first layer."""
    from tangermeme.deep_lift_shap import deep_lift_shap

    return deep_lift_shap(
        nn.Sequential(nn.Flatten(), nn.Unflatten(1, inputs.shape[1:]), model),
        inputs.flatten(1)[:, None],
        references=references.flatten(1)[:, None].expand(len(inputs), -1, -1, -1),
        target=target,
        batch_size=len(inputs) * len(references),
        raw_outputs=True,
        only_warn=True,
        device=inputs.device,
    )


class _SelectOutput(nn.Identity):
    def __init__(self, target):
        super().__init__()
        self.target = target

    def forward(self, scores):
        return scores[:, self.target, None]


PEERS = {"captum": run_captum, "shap": run_shap, "tangermeme": run_tangermeme}


def measure_seconds_per_pair(peer, model, inputs, references, pairs, time_limit):
    """Time the peer in batches of `pairs`, on the batches that start within `time_limit` seconds.

    Peers keep nothing between batches or targets, so their time is proportional to the pairs.
    """
    per_batch = min(pairs, len(references))
    pair_count, elapsed = 0, 0
    with warnings.catch_warnings(action="ignore"):
        for input_batch, reference_batch in product(
            inputs.split(pairs // per_batch), references.split(per_batch)
        ):
            elapsed += measure_seconds(
                partial(peer, model, input_batch.clone(), reference_batch.clone(), 0)
            )
            pair_count += len(input_batch) * len(reference_batch)
            if elapsed > time_limit:
                break
    return elapsed / pair_count


def find_fastest_peer(model, inputs, references, batch_sizes):
    """Return a timer and a description of the best installed peer, batch size and layout."""
    timers = {}
    layouts = {"": torch.contiguous_format, ", channels last": torch.channels_last}
    for note, layout in list(layouts.items())[: 2 if inputs.ndim == 4 else 1]:
        job = [
            item.to(memory_format=layout)
            for item in (copy_without_inplace(model), inputs, references)
        ]
        for name, pairs in product(filter(find_spec, PEERS), sorted(batch_sizes)):
            timers[f"{name}, {pairs}{note}"] = partial(
                measure_seconds_per_pair, PEERS[name], *job, pairs
            )

    def time_candidate(name):
        """The first run also warms up, and one short run is too noisy to choose by."""
        with suppress(torch.OutOfMemoryError):
            return min(timers[name](0), timers[name](0))
        return torch.inf

    finalists = sorted(timers, key=time_candidate)[:3]
    best = min(finalists, key=lambda name: timers[name](0.5))
    return partial(timers[best], 1), best
