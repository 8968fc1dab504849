"""CPU time to read and preprocess files: against a plain torchvision loop, and by format.

python -m benchmarks.files [--formats]
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import skimage.data
import tifffile
import torch
from PIL import ExifTags, Image
from torchvision import transforms
from torchvision.datasets.folder import default_loader

from deepshap.core.normalisation import Normalisation
from deepshap.io.read_options import ReadOptions
from deepshap.preprocessing.resize_crop import ResizeCropNormalize
from deepshap.preprocessing.user_transform import ProbedTransform
from deepshap.preprocessing.volume import ResizeVolume
from tests.scans import write_dicom, write_nifti

NORMALISATION = Normalisation((0.5,), (0.5,))
TRANSFORM = transforms.Compose(
    [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize(*NORMALISATION),
    ]
)
CT_ELEMENTS = {"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": 40, "WindowWidth": 400}
IMAGE_COUNT, REPEAT_COUNT = 40, 5


def build_image_steps(channel_count: int, **options: object) -> ResizeCropNormalize:
    """Return built-in steps equal to `TRANSFORM`, with these read options."""
    shape, read_options = (channel_count, 224, 224), ReadOptions(**options)
    return ResizeCropNormalize(shape, NORMALISATION, (256, 256), "center", "bilinear", read_options)


def build_volume_steps(**options: object) -> ResizeVolume:
    """Return steps that stretch a volume to 96³ voxels, with these read options."""
    return ResizeVolume((1, 96, 96, 96), NORMALISATION, read_options=ReadOptions(**options))


def write_jpeg(path: Path, size: tuple[int, ...], orientation: int = 1) -> None:
    """Write a sample image of `size` (width, height)."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(skimage.data.coffee()).resize(size).save(path, quality=90, exif=exif)


def write_noise(write: Callable, path: Path, shape: tuple[int, ...]) -> None:
    """Call `write` with 16-bit noise of `shape`."""
    write(path, np.random.default_rng(0).integers(800, 1300, shape, np.uint16))


def measure_milliseconds(read: Callable[[Path], object], paths: Sequence[Path]) -> float:
    """Return the CPU time of `read` per path."""
    start = time.process_time()
    for path in paths:
        read(path)
    return 1000 * (time.process_time() - start) / len(paths)


def compare_with_plain_loop(directory: Path) -> None:
    """Print the cost of each way to read JPEGs of about 500 × 375, as a ratio to torchvision's."""
    paths = [directory / f"{index}.jpg" for index in range(IMAGE_COUNT)]
    for index, path in enumerate(paths):
        write_jpeg(path, (500, 375 - IMAGE_COUNT // 2 + index))
    probed, built_in = ProbedTransform(TRANSFORM), build_image_steps(3)
    times: dict[str, float] = {}
    for _ in range(REPEAT_COUNT):  # interleaved, so that all rows see the same load
        fresh = ProbedTransform(TRANSFORM)
        fresh.locate_crop((512, 512))  # the measurements that are made once per transform
        readers = {
            "Plain loop": lambda path: TRANSFORM(default_loader(path)),
            "User transform, input only": probed.read_input,
            "User transform, 1 px thumbnail": partial(probed.read, thumbnail_size=1),
            "User transform, 160 px thumbnail": partial(probed.read, thumbnail_size=160),
            "User transform, 400 px thumbnail": probed.read,
            "User transform, 160 px thumbnail, first image of its size": partial(
                fresh.read, thumbnail_size=160
            ),
            "Built-in steps, input only": built_in.read_input,
            "Built-in steps, 160 px thumbnail": partial(built_in.read, thumbnail_size=160),
        }
        for name, read in readers.items():
            times[name] = min(times.get(name, np.inf), measure_milliseconds(read, paths))
    print("| Reading | ms per image | Ratio |\n|---|---|---|")
    for name, milliseconds in times.items():
        print(f"| {name} | {milliseconds:.1f} | {milliseconds / times['Plain loop']:.2f} |")


def compare_formats(directory: Path) -> None:
    """Print the cost of reading small and large files of each format."""
    jpeg_sizes = [(500, 375), (4000, 3000), (8000, 6000)]
    volume_shapes = [(48, 48, 48), (120, 512, 512)]
    write_ct = partial(write_noise, partial(write_dicom, **CT_ELEMENTS))
    write_volume = partial(write_noise, write_nifti)
    cases = {
        "landscape.jpg": (write_jpeg, jpeg_sizes, build_image_steps(3)),
        "portrait.jpg": (partial(write_jpeg, orientation=6), jpeg_sizes, build_image_steps(3)),
        "x-ray.dcm": (write_ct, [(512, 512), (3000, 3000)], build_image_steps(1)),
        "frames.dcm": (write_ct, volume_shapes, build_volume_steps()),
        "volume.nii": (write_volume, volume_shapes, build_volume_steps(window=(40, 400))),
        "slice.nii": (
            write_volume,
            volume_shapes,
            build_image_steps(1, white=4095, slice="middle"),
        ),
        "bands.tif": (
            partial(write_noise, tifffile.imwrite),
            [(13, 64, 64), (13, 2000, 2000)],
            build_image_steps(13, white=10_000, bands=(3, 2, 1)),
        ),
    }
    print("| File | Shape | ms | ms per million values |\n|---|---|---|---|")
    for name, (write, shapes, preprocessing) in cases.items():
        for shape in shapes:
            write(path := directory / name, shape)
            milliseconds = min(measure_milliseconds(preprocessing.read, [path]) for _ in range(3))
            rate = milliseconds / np.prod(shape) * 1e6
            print(f"| {name} | {' × '.join(map(str, shape))} | {milliseconds:.0f} | {rate:.1f} |")


def main() -> None:
    """Run the benchmark on one thread."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", action="store_true", help="time each format and file size")
    benchmark = compare_formats if parser.parse_args().formats else compare_with_plain_loop
    torch.set_num_threads(1)
    with TemporaryDirectory() as directory:
        benchmark(Path(directory))


if __name__ == "__main__":
    main()
