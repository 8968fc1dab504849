"""One image through a warm `Pipeline` with default settings, reading included."""

import tempfile
from functools import partial
from unittest.mock import patch

import torch

import deepshap
from benchmarks.speed import peers
from benchmarks.speed.timing import measure_alternately, measure_median_seconds, measure_seconds
from benchmarks.speed.workloads import Workload, save_image
from deepshap.deep.optimise import fusion

MODELS = "ResNet-18", "ResNet-50", "EfficientNet-B0", "ConvNeXt-T", "ViT-Ti"


def measure_row(name, path, options):
    model, _, references, sizes = Workload(name, 1, 8).build_job(options)
    pipeline = deepshap.Pipeline(model, preprocess="pretrained", labels="imagenet")
    first = measure_seconds(lambda: pipeline(path))
    assert pipeline(path).settings["references"] == len(references)
    x = pipeline.read(path).input[None]
    timers = [
        partial(measure_median_seconds, partial(pipeline, path), 1),
        partial(measure_median_seconds, torch.no_grad()(partial(model, x)), 0.3),
    ]
    if not options.no_peers:
        timer, peer = peers.find_fastest_peer(
            model, x, references, {min(8, size) for size in sizes}
        )
        timers.append(timer)
    with patch.object(fusion, "EAGER_ELEMENT_LIMIT", 0):  # as after a dozen images
        pipeline(path)
        seconds, forward, *per_pair = measure_alternately(*timers)
    yield from (name, f"{first:.2f}", f"{seconds * 1e3:.3g}", f"{seconds / forward:.1f}")
    for peer_seconds in (len(references) * value for value in per_pair):
        yield from (f"{peer_seconds * 1e3:.0f} ({peer})", f"{peer_seconds / seconds:.1f}x")


def generate_rows(options):
    header = ["One image", "First call, s", "Later calls, ms", "In forward passes"]
    yield header + ([] if options.no_peers else ["Fastest peer, ms", "Ratio"])
    with tempfile.TemporaryDirectory() as directory:
        path = save_image(directory)
        yield from ([*measure_row(name, path, options)] for name in MODELS if options.only in name)
