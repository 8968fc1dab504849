"""Print a table of docs/measurements/faithfulness.md."""

import argparse
from pathlib import Path

import torch

from benchmarks.faithfulness import areas, distance, mosaics, sanity_checks
from benchmarks.faithfulness.benchmark import FILLS, MODELS, Benchmark

TABLES = {
    "peers": areas.compare_with_peers,
    "methods": areas.compare_methods,
    "scores": areas.compare_scores,
    "mosaics": mosaics.compare_on_mosaics,
    "distance": distance.compare_with_shapley,
    "random-weights": sanity_checks.compare_with_random_weights,
    "overlays": sanity_checks.save_overlays,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks.faithfulness", description=__doc__)
parser.add_argument("table", choices=TABLES)
parser.add_argument("images", type=Path, help="a directory of ImageNet images")
parser.add_argument("--models", nargs="+", choices=MODELS, default=["ResNet-18"])
parser.add_argument("--count", type=int, default=32, help="the number of images")
parser.add_argument("--slow-count", type=int, default=8, help="the number for the slow peers")
parser.add_argument("--score", choices=["centred_logit", "logit"], default="centred_logit")
parser.add_argument("--fills", nargs="+", choices=FILLS, default=FILLS)
parser.add_argument("--dtype", default="float32", help="of the calls that need no gradient")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
options = parser.parse_args()
print("| Model | Measure | Result |\n|---|---|---|")
for name in options.models:
    for measure, result in TABLES[options.table](Benchmark(name, options)):
        print(f"| {name} | {measure} | {result} |", flush=True)
