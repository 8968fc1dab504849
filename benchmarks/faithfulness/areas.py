"""The area between the deletion and insertion curves, by peer, by method and by score."""

from benchmarks.faithfulness import peers
from benchmarks.faithfulness.benchmark import format_interval, format_ratio
from deepshap import metrics
from deepshap.heatmaps.heatmap import heatmap
from deepshap.heatmaps.smoothing import smooth_heatmaps

FAST_PEERS = {"Grad-CAM": peers.compute_grad_cam, "AttnLRP": peers.compute_attn_lrp}
SLOW_PEERS = {
    "Integrated Gradients": peers.compute_integrated_gradients,
    "Partition": peers.compute_partition,
}


def compute_deepshap_areas(benchmark, **settings):
    """Return each image's area for deepshap's heatmap with `settings`."""
    explanation = benchmark.explain_images(benchmark.images, benchmark.targets, **settings)
    return benchmark.compute_areas(heatmap(explanation)[:, 0])


def compare_with_peers(benchmark):
    """Yield Deep SHAP's area and each peer's, with the same smoothing."""
    deep_areas = compute_deepshap_areas(benchmark)
    yield "Deep SHAP", format_interval(deep_areas)
    for name, peer in (FAST_PEERS | SLOW_PEERS).items():
        count = benchmark.options.slow_count if name in SLOW_PEERS else None
        if count == 0 or (name == "AttnLRP" and not benchmark.patch_size):
            continue
        maps = peers.run_peer(benchmark, peer, benchmark.images[:count], benchmark.targets[:count])
        areas = benchmark.compute_areas(smooth_heatmaps(maps, patch_size=benchmark.patch_size))
        yield name, f"{format_interval(areas)}, Deep SHAP ÷ peer {format_ratio(deep_areas, areas)}"


def compare_methods(benchmark):
    """Yield the area of each of deepshap's methods."""
    for method in ("deep", "stepped", "gradient", "kernel"):
        yield method, format_interval(compute_deepshap_areas(benchmark, method=method))


def compare_scores(benchmark):
    """Yield the areas for the centred and the raw logit, paired on the same images."""
    explanations = [
        benchmark.explain_images(benchmark.images, benchmark.targets, score=score)
        for score in ("centred_logit", "logit")
    ]
    centred, raw = (benchmark.compute_areas(heatmap(result)[:, 0]) for result in explanations)
    yield "Centred logit", format_interval(centred)
    yield "Raw logit", format_interval(raw)
    yield "Difference", f"{format_interval(centred - raw, '+')} on {len(raw)} images"
    yield "Correlation of the heatmaps", f"{metrics.agreement(*explanations).mean():.3f}"
