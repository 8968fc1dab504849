"""The command line with ResNet-18, from start to exit, each run in its own process."""

import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.speed.timing import measure_alternately, measure_seconds
from benchmarks.speed.workloads import TIMM, save_image


def time_python(*arguments):
    command = [sys.executable, *arguments]
    return measure_seconds(partial(subprocess.run, command, check=True, capture_output=True))


def time_explain_command():
    with tempfile.TemporaryDirectory() as directory:
        options = "--model", TIMM["ResNet-18"], "--out", f"{directory}/out"
        return time_python("-m", "deepshap", "explain", save_image(directory), *options)


def generate_rows(options):
    yield "Command", "Seconds"
    yield "`deepshap --help`", f"{time_python('-m', 'deepshap', '--help'):.2f}"
    time_import = partial(time_python, "-c", "import torch, timm")
    import_seconds, explain_seconds = measure_alternately(time_import, time_explain_command)
    yield "Importing torch and timm", f"{import_seconds:.1f}"
    yield "`deepshap explain` on one image", f"{explain_seconds:.1f}"
