"""Measure an audit's overhead: time against a plain evaluation loop, disk space and memory.

    python -m benchmarks.directory overhead      CPU time, a rerun, disk space and two workers
    python -m benchmarks.directory scale         50,000 images in 1,000 classes, and their report
    python -m benchmarks.directory variants      explain, compare, --evaluate, --masks and methods
    python -m benchmarks.directory throughput --model resnet50 --device cuda --images 5000

Nothing is downloaded. The images are JPEG files of 500 × 375 pixels, which are synthetic unless
--source names a directory to crop them from, and a timm model has random weights.
"""

import io
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import numpy as np
import psutil
import torch
import typer
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import deepshap
from deepshap.cli import run_command
from deepshap.io.formats import find_images

IMAGE_SIZE = (500, 375)
CLASS_COUNT = 10
Source = Annotated[Path | None, typer.Option(help="A directory of images to crop.")]

app = typer.Typer(help=__doc__, add_completion=False, rich_markup_mode=None)


def create_transform(size: int) -> transforms.Compose:
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    resize = transforms.Resize(size * 8 // 7)
    return transforms.Compose(
        [resize, transforms.CenterCrop(size), transforms.ToTensor(), normalise]
    )


TRANSFORM = create_transform(224)


def set_input_size(size: int) -> None:
    """Scale the model's input to `size`, and the image files in proportion."""
    global IMAGE_SIZE, TRANSFORM
    IMAGE_SIZE, TRANSFORM = (500 * size // 224, 375 * size // 224), create_transform(size)


class Timing(NamedTuple):
    """Milliseconds per image. The CPU time includes that of DataLoader workers."""

    cpu: float
    wall: float


def create_tiny_model(class_count: int = CLASS_COUNT, seed: int = 0) -> nn.Module:
    """Return a model that costs almost nothing, and whose predictions depend on the image."""
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(3, 8, 8, stride=8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(32, class_count),
    ).eval()


def create_model(name: str, class_count: int, device: str) -> nn.Module:
    if name == "tiny":
        return create_tiny_model(class_count).to(device)
    import timm

    torch.manual_seed(0)
    # With timm's default, a residual block starts as the identity.
    options = {"zero_init_last": False} if "resne" in name else {}
    return timm.create_model(name, num_classes=class_count, **options).eval().to(device)


def calibrate_model(model: nn.Module, directory: Path) -> None:
    """Fit batch statistics and the head's bias and scale, so that every class is predicted."""
    dataset = datasets.ImageFolder(directory, TRANSFORM)
    indices = np.linspace(0, len(dataset) - 1, 64, dtype=int)
    inputs = torch.stack([dataset[index][0] for index in indices]).to(next(model.parameters()))
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        model.train()(inputs)
        deviation, mean = torch.std_mean(model.eval()(inputs), dim=0)
        head.weight.mul_(3 / deviation[:, None])
        head.bias.copy_((head.bias - mean) * 3 / deviation)


def create_synthetic_image(rng: np.random.Generator) -> Image.Image:
    """Return noise whose amplitude falls with frequency, so that it compresses like a photo."""
    pixels = np.zeros((*IMAGE_SIZE[::-1], 3), np.float32) + rng.uniform(80, 170, 3)
    for side, amplitude in ((3, 110), (10, 70), (40, 45), (160, 30)):
        noise = Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8))
        pixels += (np.asarray(noise.resize(IMAGE_SIZE), np.float32) / 255 - 0.5) * amplitude
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_images(directory: Path, image_count: int, class_count: int, source: Path | None) -> None:
    """Write distinct random crops into one subdirectory per class."""
    if source is None:
        originals = [create_synthetic_image(np.random.default_rng(seed)) for seed in range(150)]
    else:
        originals = [Image.open(path).convert("RGB") for path in find_images(source)[:300]]

    def write_image(index: int) -> None:
        rng, original = np.random.default_rng(index), originals[index % len(originals)]
        extent = rng.uniform(0.6, 1) * np.array(original.size)
        start = rng.uniform(0, 1, 2) * (original.size - extent)
        image = original.resize(IMAGE_SIZE, Image.Resampling.BILINEAR, (*start, *start + extent))
        path = directory / f"class{index % class_count:04}" / f"{index:06}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, quality=90)

    with ThreadPoolExecutor() as executor:
        list(executor.map(write_image, range(image_count)))


@contextmanager
def create_images(image_count: int, class_count: int, source: Path | None) -> Iterator[Path]:
    """Yield a temporary directory, whose subdirectory `images` holds the data set."""
    with TemporaryDirectory() as directory:
        write_images(Path(directory, "images"), image_count, class_count, source)
        yield Path(directory)


def measure_call(function: Callable[[], object], image_count: int) -> Timing:
    start_cpu, start_wall = sum(os.times()[:4]), time.perf_counter()
    function()
    seconds = sum(os.times()[:4]) - start_cpu, time.perf_counter() - start_wall
    return Timing(*(1000 * value / image_count for value in seconds))


def evaluate_model(model: nn.Module, directory: Path, worker_count: int = 0) -> float:
    """Run the plain evaluation loop, and return the accuracy."""
    loader = DataLoader(datasets.ImageFolder(directory, TRANSFORM), 64, num_workers=worker_count)
    device = next(model.parameters()).device
    with torch.no_grad():
        correct_count = sum(
            int((model(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in loader
        )
    return correct_count / len(loader.dataset)


def audit_model(model: nn.Module, root: Path, out: str, **options):
    """Audit `root`/images, and check that no image failed or needed a fallback."""
    images = root / "images"
    options |= {"preprocess": TRANSFORM, "labels": images, "returns": "logits"}
    result = deepshap.audit(model, images, out=root / out, **options)
    if not result.passed or any(record.attributions[0].fallback for record in result.records):
        sys.exit(f"the audit is not comparable: {result!r} {result.notices}")
    return result


def warm_up(model: nn.Module, root: Path) -> None:
    """Pay for imports and compilation, which do not depend on the number of images."""
    paths = find_images(root / "images")
    options = {"preprocess": TRANSFORM, "labels": root / "images", "search_budget": 50}
    deepshap.audit(model, paths[:: max(len(paths) // 64, 1)][:64], out=root / "warm-up", **options)


def measure_disk_usage(directory: Path) -> int:
    """Return the bytes that `directory` occupies, counting whole blocks."""
    return sum(512 * path.stat().st_blocks for path in directory.rglob("*"))


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


@app.command()
def overhead(images: int = 400, source: Source = None, sleep_ms: float = 7) -> None:
    """Compare an audit of a tiny model with the plain loop, on one thread.

    For the row about workers, the model sleeps for --sleep-ms per image, as if a GPU were busy.
    """
    torch.set_num_threads(1)
    with create_images(images, CLASS_COUNT, source) as root:
        model = create_tiny_model()
        calibrate_model(model, root / "images")
        warm_up(model, root)
        loop = measure_call(lambda: evaluate_model(model, root / "images"), images)
        print_header("Work", "Per image", "Ratio")
        print_row("The plain evaluation loop, CPU time", f"{loop.cpu:.1f} ms", "")
        for title in ("An audit, search included", "A rerun with nothing changed"):
            timing = measure_call(lambda: audit_model(model, root, "out", num_workers=0), images)
            print_row(f"{title}, CPU time", f"{timing.cpu:.1f} ms", f"{timing.cpu / loop.cpu:.1f}x")
        print_row("Disk space", f"{measure_disk_usage(root / 'out') / images / 1000:.1f} KB", "")

        def sleep_per_row(module: nn.Module, inputs: object, outputs: torch.Tensor) -> None:
            time.sleep(sleep_ms * len(outputs) / 1000)

        model.register_forward_hook(sleep_per_row)
        serial, parallel = (
            measure_call(lambda n=count: audit_model(model, root, f"out{n}", num_workers=n), images)
            for count in (0, 2)
        )
        print_row("A sleeping model without workers, wall time", f"{serial.wall:.1f} ms", "")
        speedup = f"{serial.wall / parallel.wall:.2f}x faster"
        print_row("The same with two workers", f"{parallel.wall:.1f} ms", speedup)


@app.command()
def scale(
    images: int = 50_000,
    classes: int = 1000,
    source: Source = None,
    browser: bool = True,
    size: int = 224,
) -> None:
    """Audit a tenth of --images and then all of them, each in a new process."""
    set_input_size(size)
    print_header(
        "Images", "CPU time per image", "Ratio to the loop", "Peak memory", "Disk per image"
    )
    for image_count in (images // 10, images):
        with create_images(image_count, classes, source) as root:
            command = [
                sys.executable,
                "-m",
                "benchmarks.directory",
                "measure-audit",
                str(root),
                str(size),
            ]
            figures = json.loads(subprocess.check_output(command))
            print_row(
                f"{image_count:,}",
                f"{figures['audit']:.1f} ms",
                f"{figures['audit'] / figures['loop']:.1f}x",
                f"{figures['megabytes']:,.0f} MB",
                f"{measure_disk_usage(root / 'out') / image_count / 1000:.1f} KB",
            )
            if browser and image_count == images:
                from benchmarks.report import time_browser

                print()
                print_header("That report in Chromium", "Median", "Slowest")
                time_browser(root / "out", repeat_count=3)


@app.command(hidden=True)
def measure_audit(root: Path, size: int) -> None:
    """Print one row of `scale` as JSON."""
    set_input_size(size)
    torch.set_num_threads(1)
    dataset = datasets.ImageFolder(root / "images", TRANSFORM)
    model = create_tiny_model(len(dataset.classes))
    calibrate_model(model, root / "images")
    warm_up(model, root)
    subset = torch.utils.data.Subset(dataset, range(min(len(dataset), 2000)))
    with torch.no_grad():
        loop = measure_call(
            lambda: [model(x).argmax(1) for x, _ in DataLoader(subset, 64)], len(subset)
        )
    audit = measure_call(lambda: audit_model(model, root, "out", num_workers=0), len(dataset))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    print(json.dumps({"loop": loop.cpu, "audit": audit.cpu, "megabytes": peak / 1e6}))


@app.command()
def throughput(
    model: str = "tiny",
    device: str = "cpu",
    images: int = 2000,
    classes: int = CLASS_COUNT,
    workers: Annotated[int | None, typer.Option(help="By default, the audit chooses.")] = None,
    source: Source = None,
) -> None:
    """Measure images per second of wall time, with all cores. --model is tiny or a timm name."""
    with create_images(images, classes, source) as root:
        module = create_model(model, classes, device)
        calibrate_model(module, root / "images")
        warm_up(module, root)
        loop_workers = min(psutil.cpu_count() - 1, 15) if workers is None else workers
        works = {
            "The plain evaluation loop": lambda: evaluate_model(
                module, root / "images", loop_workers
            ),
            "An audit, search included": lambda: audit_model(
                module, root, "out", num_workers=workers
            ),
            "A rerun with nothing changed": lambda: audit_model(
                module, root, "out", num_workers=workers
            ),
            "A rerun that repeats the search": lambda: audit_model(
                module, root, "out", num_workers=workers, search_budget=max(1500, images // 4)
            ),
        }
        print_header(f"{model} on {device}, {images:,} images", "Seconds", "Images per second")
        for title, work in works.items():
            milliseconds = measure_call(work, images).wall
            print_row(title, f"{milliseconds * images / 1000:.1f}", f"{1000 / milliseconds:,.0f}")


@app.command()
def variants(images: int = 400, source: Source = None) -> None:
    """Time the other commands and options with the tiny model, on one thread."""
    torch.set_num_threads(1)
    with create_images(images, CLASS_COUNT, source) as root:
        for seed in (0, 1):
            model = create_tiny_model(seed=seed)
            calibrate_model(model, root / "images")
            torch.save(model.state_dict(), root / f"{seed}.pt")
        paths = find_images(root / "images")
        mask = Image.new("L", IMAGE_SIZE)
        mask.paste(255, (150, 100, 350, 275))
        for path in paths:
            mask_path = root / "masks" / path.parent.name / f"{path.stem}.png"
            mask_path.parent.mkdir(parents=True, exist_ok=True)
            mask.save(mask_path)
        warm_up(model, root)
        loop = measure_call(lambda: evaluate_model(model, root / "images"), images)
        shared_arguments = [
            *("--model", "benchmarks.directory:create_tiny_model", "--weights", root / "0.pt"),
            *("--preprocess", "benchmarks.directory:TRANSFORM", "--labels", root / "images"),
            *("--device", "cpu", "--num-workers", 0),
        ]
        few_paths = paths[
            :: max(images // 20, 1)
        ]  # these methods call the model for each coalition
        commands = {
            "audit": (["audit"], paths),
            "audit --masks": (["audit", "--masks", root / "masks"], paths),
            "audit --evaluate": (["audit", "--evaluate"], paths),
            "compare": (["compare", "--weights", root / "1.pt"], paths),
            "explain": (["explain"], paths),
            "explain --method kernel": (["explain", "--method", "kernel"], few_paths),
            "explain --method lime": (["explain", "--method", "lime"], few_paths),
        }
        print_header("Command", "CPU time per image", "Ratio to the loop")
        for index, (title, (arguments, inputs)) in enumerate(commands.items()):
            data = [root / "images"] if inputs is paths else inputs
            line = [*arguments, *data, *shared_arguments, "--out", root / f"out{index}"]
            timing = measure_call(lambda line=line: run_silently(list(map(str, line))), len(inputs))
            print_row(f"`{title}`", f"{timing.cpu:.1f} ms", f"{timing.cpu / loop.cpu:.1f}x")


def run_silently(arguments: list[str]) -> None:
    with redirect_stdout(io.StringIO()):
        if run_command(arguments):
            sys.exit(f"failed: {arguments}")


if __name__ == "__main__":
    app()
