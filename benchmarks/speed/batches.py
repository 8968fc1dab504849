"""Many inputs against many references, set-up included, beside the fastest peer."""

from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import deepshap
from benchmarks.speed import peers
from benchmarks.speed.timing import measure_alternately, measure_median_seconds, measure_seconds
from benchmarks.speed.workloads import WORKLOADS
from deepshap.runtime.precision import use_full_precision


@torch.no_grad()
@use_full_precision()
def measure_seconds_per_flop():
    """The arithmetic limit: the speed of a large float32 convolution."""
    layer = torch.nn.Conv2d(256, 256, 3, padding=1).to(memory_format=torch.channels_last)
    x = torch.randn(8, 256, 40, 40)
    x = x.contiguous(memory_format=torch.channels_last)
    return min(measure_seconds(lambda: layer(x)) for _ in range(8)) / (2 * x.numel() * 256 * 9)


def count_flops(model, x):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def measure_row(workload, options):
    model, inputs, references, sizes = workload.build_job(options)
    explainer = partial(
        deepshap.DeepExplainer, model, references, precision=workload.precision, returns="logits"
    )
    pairs = workload.inputs * workload.references * workload.targets

    def time_deepshap():
        return (
            measure_median_seconds(lambda: explainer()(inputs, top_k=workload.targets), 1) / pairs
        )

    timers = [time_deepshap, measure_seconds_per_flop]
    if not options.no_peers:
        timer, peer = peers.find_fastest_peer(model, inputs, references, sizes)
        timers.append(timer)
    actual, limit, *per_pair = measure_alternately(*timers)
    share = count_flops(model, inputs[:1]) * limit / actual
    yield from (str(workload), f"{actual * 1e3:.3g}", f"{share:.0%} of {1e-9 / limit:,.0f}")
    for peer_seconds in per_pair:
        yield from (f"{peer_seconds * 1e3:.3g} ({peer})", f"{peer_seconds / actual:.1f}x")


def generate_rows(options):
    header = ["Inputs × references", "Ours, ms", "Share of the limit, GFLOP/s"]
    yield header + ([] if options.no_peers else ["Fastest peer, ms", "Ratio"])
    for workload in WORKLOADS:
        if options.only in str(workload):
            yield [*measure_row(workload, options)]
