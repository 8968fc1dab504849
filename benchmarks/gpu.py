"""Print the GPU tables of docs/measurements/performance.md. Run nothing else meanwhile.

pip install --no-deps tangermeme
python -m benchmarks.gpu [TABLE ...] [--only TEXT] [--weights DIRECTORY] [--compile]
"""

import argparse
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import skimage.data
import timm
import torch
from PIL import Image
from torch.profiler import ProfilerActivity, profile
from torchvision import transforms

import deepshap
from benchmarks.speed import peers
from benchmarks.speed.timing import (
    measure_alternately,
    measure_median_seconds,
    measure_seconds,
    print_table,
)
from benchmarks.speed.workloads import TIMM, save_image

MODELS = "ResNet-50", "EfficientNet-B0", "ConvNeXt-T", "ViT-B/16"
NORMALISE = [
    transforms.ToTensor(),
    transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]
PREPROCESS = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), *NORMALISE])


@cache
def load_model(name, weights_directory):
    """Load the published weights or, without a network, NAME.pt from `weights_directory`."""
    model = timm.create_model(TIMM[name], pretrained=weights_directory is None)
    if weights_directory is not None:
        model.load_state_dict(torch.load(weights_directory / f"{TIMM[name]}.pt"))
    return model.eval().cuda()


def create_crops(count, seed):
    """Return random crops of real images, since rounding errors on noise are not typical."""
    sources = [
        getattr(skimage.data, name)() for name in ("chelsea", "coffee", "astronaut", "rocket")
    ]
    crop = transforms.Compose([transforms.RandomResizedCrop(224), *NORMALISE])
    torch.manual_seed(seed)
    return torch.stack([crop(Image.fromarray(sources[i % 4])) for i in range(count)]).cuda()


def warm_up(action):
    for _ in range(5):
        action()


def generate_batch_rows(options):
    yield (
        *("Inputs × references", "Later calls, ms per pair", "Fastest peer, ms", "Ratio"),
        *("Ratio with a new explainer", "Largest error against float32"),
    )
    inputs, references = create_crops(64, seed=0), create_crops(64, seed=1)
    for name in (name for name in MODELS if options.only in name):
        model = load_model(name, options.weights)
        time_peer, peer = peers.find_fastest_peer(model, inputs, references, (64, 128, 256))
        for count in (8, 64):
            create = partial(deepshap.DeepExplainer, model, references[:count], returns="logits")
            explain = partial(create(compile=options.compile), inputs)
            warm_up(explain)
            seconds, peer_seconds = measure_alternately(
                partial(measure_median_seconds, explain, 0.5), time_peer
            )
            cold = measure_seconds(lambda: create()(inputs))  # noqa: B023
            actual, expected = explain().values, create(precision="float32")(inputs).values
            errors = (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
            pair_count = len(inputs) * count
            yield (
                f"{name}, 64 × {count}",
                f"{1e3 * seconds / pair_count:.3g}",
                f"{1e3 * peer_seconds:.3g} ({peer})",
                *(f"{peer_seconds * pair_count / duration:.1f}x" for duration in (seconds, cold)),
                f"{errors.max():.2%}",
            )


def generate_image_rows(options):
    yield "One image", "From a file, ms", "From a tensor, ms", "Fastest peer, from a tensor, ms"
    with tempfile.TemporaryDirectory() as directory:
        path, x = save_image(directory), create_crops(1, seed=0)
        for name in (name for name in MODELS if options.only in name):
            model = load_model(name, options.weights)
            pipeline = deepshap.Pipeline(
                model, preprocess=PREPROCESS, returns="logits", compile=options.compile
            )
            time_peer, peer = peers.find_fastest_peer(model, x, create_crops(8, seed=1), [8])
            warm_up(partial(pipeline, path))
            timers = (partial(measure_median_seconds, partial(pipeline, s), 0.3) for s in (path, x))
            *durations, per_pair = measure_alternately(*timers, time_peer)
            cells = (
                f"{1e3 * seconds:.1f} ({8 * per_pair / seconds:.1f}x)" for seconds in durations
            )
            yield name, *cells, f"{8e3 * per_pair:.1f} ({peer})"


def measure_utilisation(action):
    """Return the seconds of `action`, and the fraction of them in which the GPU runs kernels."""
    action()
    seconds = measure_median_seconds(action, 0.5)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        measure_seconds(action)
    kernels = (event for event in profiler.key_averages() if "Memcpy" not in event.key)
    return seconds, sum(event.device_time_total for event in kernels) / 1e6 / seconds


def generate_utilisation_rows(options):
    yield "ResNet-50", "Seconds", "GPU busy"
    model, inputs = load_model("ResNet-50", options.weights), create_crops(8, seed=0)
    create = partial(deepshap.Pipeline, model, preprocess=PREPROCESS, returns="logits")
    actions = {
        "Kernel SHAP, 2 images": partial(create(method="kernel"), inputs[:2]),
        "Stepped Deep SHAP, 8 images": partial(create(method="stepped"), inputs),
        "Faithfulness curves, 8 images": partial(
            deepshap.metrics.faithfulness, model, create()(inputs)
        ),
    }
    for name, action in actions.items():
        seconds, fraction = measure_utilisation(action)
        yield name, f"{seconds:.2f}", f"{fraction:.0%}"


TABLES = {
    "batches": generate_batch_rows,
    "image": generate_image_rows,
    "utilisation": generate_utilisation_rows,
}
COMMANDS = {
    "audit": "benchmarks.directory throughput --model resnet50 --device cuda --images 5000",
    "tests": "tests.devices --device cuda -q",
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = [*TABLES, *COMMANDS]
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(names)}")
    parser.add_argument("--only", default="", help="time only the models whose name has this text")
    parser.add_argument("--weights", type=Path, help="a directory of state dicts, as TIMM_NAME.pt")
    parser.add_argument("--compile", action="store_true", help="pass compile=True to deepshap")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}\n")
    for name in options.tables or names:
        if name in COMMANDS:
            subprocess.run([sys.executable, "-m", *COMMANDS[name].split()], check=False)
        else:
            print_table(TABLES[name](options))


if __name__ == "__main__":
    main()
