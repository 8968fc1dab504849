"""No call changes the model or torch's settings, under threads, forks and interrupts too."""

import copy
import inspect
import itertools
import multiprocessing
import random
import signal
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier, Event, Thread

import numpy as np
import pytest
import torch
from torch import nn

from deepshap import DeepExplainer, DeepShapError, ExactExplainer, FeatureMasker, Pipeline
from deepshap.runtime import process_state
from deepshap.runtime.model_state import preserve_state
from deepshap.runtime.runner import ModelRunner

X = torch.ones(1, 3)


def run_model(model):
    runner = ModelRunner(model)
    with runner.preserve_state():
        return runner((X,))


class StatefulLinear(nn.Linear):
    def __init__(self, failure):
        super().__init__(3, 3)
        self.calls, self.table = 0, nn.Embedding(2, 3, max_norm=0.1)
        self.cache, self.failure = {}, failure
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, x):
        self.calls, self.last, self.extra = self.calls + 1, x, nn.ReLU()
        self.weight.data = self.weight.data.renorm(2, 0, 0.1)
        self.bias.data.zero_()
        self.call_count += 1
        self.cache["weight"] = self.weight * 2
        scores = super().forward(x) + self.table(torch.tensor(0))
        if self.failure:
            raise self.failure
        return scores


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt])
def test_what_a_forward_pass_changes_is_restored(failure):
    model = StatefulLinear(failure)
    before, storage = copy.deepcopy(model), model.weight.data_ptr()
    with suppress(KeyboardInterrupt):
        run_model(model)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert (model.calls, model.training, model.weight.data_ptr()) == (0, True, storage)
    assert dir(model) == dir(before) and not model.cache


def add_in_place(weight):
    weight += 1


WRITES = {
    "method": lambda weight: weight.clamp_(0, 0.01),
    "data": lambda weight: weight.data.mul_(2),
    "view": lambda weight: weight[0].zero_(),
    "item": lambda weight: weight.__setitem__(0, 5.0),
    "operator": add_in_place,
    "out": lambda weight: torch.neg(weight, out=weight),
    "initialiser": lambda weight: nn.init.constant_(weight, 2),
    "inplace flag": lambda weight: nn.functional.relu(weight, inplace=True),
    "list": lambda weight: torch._foreach_add_([weight], 1),
    "aten": lambda weight: torch.ops.aten.mul_.Tensor(weight, 2),
    "assignment": lambda weight: setattr(weight, "data", weight.data * 2),
    "set": lambda weight: weight.set_(torch.ones(3, 3)),
    "set and write": lambda weight: weight.set_(torch.ones(3, 3)).mul_(2),
    "assignment and write": lambda weight: setattr(weight, "data", weight.data) or weight.mul_(2),
    "transposition": lambda weight: weight.t_(),
    "numpy": lambda weight: weight.detach().numpy().fill(1),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=list(WRITES))
@pytest.mark.parametrize("as_function", [False, True])
def test_a_weight_that_other_code_overwrites_is_restored(write, as_function):
    model = nn.Sequential(nn.Linear(3, 3))

    @model.register_forward_pre_hook
    def overwrite_weight(module, _):
        write(module[0].weight)

    before = model[0].weight.detach().clone()
    run_model((lambda x: model(x)) if as_function else model)
    assert model[0].weight.equal(before)


def test_statistics_that_a_forward_pass_updates_are_restored():
    model = nn.Sequential(nn.Unflatten(1, (1, 3)), nn.BatchNorm1d(1))
    model.register_forward_pre_hook(lambda module, _: module.train() and None)
    expected = copy.deepcopy(model.eval().state_dict())
    run_model(model)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert not model[1].training


def get_convolution_precision():
    return torch.backends.cudnn.conv.fp32_precision


def test_a_lazy_model_is_refused_rather_than_initialised():
    model = nn.LazyLinear(2)
    with pytest.raises(DeepShapError, match="no weights yet"):
        DeepExplainer(model, torch.zeros(1, 3))(X)
    assert model.has_uninitialized_params()


def test_the_model_keeps_the_default_device_that_deepshap_does_without():
    device_types = []
    with torch.device("meta"):
        run_model(lambda x: device_types.append(torch.empty(0).device.type) or x)
        with preserve_state(None):
            device_types.append(torch.empty(0).device.type)
    assert device_types == ["meta", "cpu"]


def test_a_batch_that_does_not_fit_the_device_is_halved():
    def model(x):
        if len(x) > max_row_count:
            raise torch.OutOfMemoryError("out of memory")
        return x

    rows, max_row_count = torch.randn(9, 3), 2
    assert ModelRunner(model)((rows,)).equal(rows)
    max_row_count = 0
    with pytest.raises(DeepShapError, match="out of memory on one input"):
        ModelRunner(model)((rows,))


def test_two_models_are_explained_at_the_same_time():
    barrier = Barrier(2, timeout=20)

    def wait_for_both(*_):
        barrier.wait()

    def explain(model):
        model.register_forward_pre_hook(wait_for_both)
        return DeepExplainer(model, 0 * X)(X, targets=0).values[0, 0]

    models = [nn.Linear(3, 2), nn.Linear(3, 2)]
    with ThreadPoolExecutor(2) as pool:
        values = list(pool.map(explain, models))
    torch.testing.assert_close(values, [model.weight[0].detach() for model in models])


def test_a_layer_that_two_models_share_stays_in_eval_mode_until_both_are_done():
    shared, entered, exited = nn.Dropout(), Event(), Event()

    def run_second_model():
        with preserve_state(nn.Sequential(shared)):
            entered.set()
            assert exited.wait(20)
            return shared.training, get_convolution_precision()

    with ThreadPoolExecutor() as pool:
        with preserve_state(nn.Sequential(shared)):
            future = pool.submit(run_second_model)
            assert entered.wait(20)
        exited.set()
    assert future.result() == (False, "ieee")
    assert shared.training and get_convolution_precision() == "tf32"


def test_a_child_forked_during_another_threads_call_has_the_model_as_its_owner_left_it():
    def check_child():
        assert model.training and get_convolution_precision() == "tf32"
        with preserve_state(model):  # it need not wait for a thread that it does not have
            pass

    model = nn.Dropout()
    child = multiprocessing.get_context("fork").Process(target=check_child, daemon=True)
    with preserve_state(model):
        (thread := Thread(target=child.start)).start()
        thread.join()
        child.join(30)
    assert child.exitcode == 0


DRAWS = {
    "torch": lambda: float(torch.rand((), dtype=float)),
    "numpy": np.random.rand,
    "python": random.random,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=list(DRAWS))
def test_another_threads_random_numbers_are_not_rewound(draw):
    def model(x):
        numbers.append(pool.submit(draw).result())
        return x

    numbers = []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(10):
            run_model(model)
    assert len(set(numbers)) == 10


@pytest.mark.parametrize("draw", DRAWS.values(), ids=list(DRAWS))
def test_the_models_own_draws_are_undone_while_other_threads_wait(draw):
    (thread := Thread(target=(done := Event()).wait)).start()
    time.sleep(0.05)
    try:
        assert run_model(lambda x: x * draw()).equal(run_model(lambda x: x * draw()))
    finally:
        done.set()
        thread.join()


def assert_another_thread_can_enter(model):
    def enter_guard():
        with preserve_state(model):
            pass

    (thread := Thread(target=enter_guard, daemon=True)).start()
    thread.join(20)
    assert not thread.is_alive()


def get_torch_state(model):
    hooks, backends = nn.modules.module, torch.backends
    return (
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        len(hooks._global_forward_pre_hooks) + len(hooks._global_forward_hooks),
        list(warnings.filters),
        torch.is_grad_enabled(),
        (backends.cudnn.allow_tf32, backends.cuda.flash_sdp_enabled()),
        [module.training for module in model.modules()],
        signal.getsignal(signal.SIGINT),
    )


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize("count", [200, pytest.param(5_000, marks=pytest.mark.slow)])
def test_an_interrupt_at_any_moment_restores_all_state(count):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2))
    explainer, pipeline = DeepExplainer(model, 0 * X), Pipeline(model, references=0 * X)
    calls = [
        lambda: DeepExplainer(lambda x: model(x), 0 * X)(X),
        lambda: explainer(X),
        lambda: pipeline(X),
        lambda: ExactExplainer(model, FeatureMasker(0))(X),
    ]
    expected, seconds = [explain().values for explain in calls], []
    for explain in calls:
        start = time.perf_counter()
        explain()
        seconds.append(time.perf_counter() - start)
    before, generator, interrupted = get_torch_state(model), random.Random(0), 0
    original_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        while interrupted < count:
            index = generator.randrange(len(calls))
            try:
                signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-5, seconds[index]))
                calls[index]()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            assert get_torch_state(model) == before
            assert_another_thread_can_enter(model)
            assert signal.getsignal(signal.SIGALRM) is signal.default_int_handler
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, original_handler)
    torch.testing.assert_close([explain().values for explain in calls], expected)


def test_an_interrupt_at_each_line_of_the_guard_restores_all_state():
    model = nn.Dropout()
    files = process_state.__file__, inspect.getfile(inspect.unwrap(preserve_state))

    def is_interrupted_at(line_index):
        line_counter = itertools.count()

        def trace_lines(frame, event, _):
            is_guard_line = event == "line" and frame.f_code.co_filename in files
            if is_guard_line and next(line_counter) == line_index:
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
            return trace_lines

        sys.settrace(trace_lines)
        try:
            with preserve_state(model):
                return False
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)

    expected = get_torch_state(model)
    for line_index in itertools.takewhile(is_interrupted_at, itertools.count()):
        assert get_torch_state(model) == expected, line_index
        assert_another_thread_can_enter(model)
    assert line_index > 100
