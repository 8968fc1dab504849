"""Peak memory and time as the job grows, each in a process of its own."""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import psutil

from benchmarks.speed.timing import measure_seconds
from benchmarks.speed.workloads import Workload

JOBS = [  # with a cap on further memory, in GB
    (Workload("ResNet-18", 1, 50), None),
    (Workload("ResNet-18", 1, 500), None),
    (Workload("ResNet-18", 8, 1), None),
    (Workload("ResNet-18", 80, 1), None),
    (Workload("ResNet-18", 1, 1, size=2048), None),
    (Workload("ResNet-18", 1, 1, size=2048), 3),
    (Workload("ResNet-18", 1, 1, size=4096), 3),
]


def measure_row(workload, cap, options):
    from deepshap import DeepExplainer, DeepShapError

    model, inputs, references, _ = workload.build_job(options)
    explainer, outcome = DeepExplainer(model, references, returns="logits"), ""
    before = psutil.Process().memory_info()
    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (before.data + cap * 10**9,) * 2)

    def explain():
        nonlocal outcome
        try:
            explainer(inputs)
        except DeepShapError:
            outcome = ", and refused"

    elapsed = measure_seconds(explain)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before.rss
    return (
        f"{workload}" + f", capped at {cap} GB" * bool(cap),
        f"{elapsed:.1f}{outcome}",
        f"{peak / 1e9:.1f}",
    )


def generate_rows(options):
    yield "Inputs × references", "Seconds", "Peak GB beyond the model and inputs"
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as pool:
        for workload, cap in JOBS:
            if options.only in str(workload):
                yield pool.submit(measure_row, workload, cap, options).result()
