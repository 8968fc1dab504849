"""A process cannot return to torch's initial precision settings, so each case forks a fresh one."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, sys, traceback, torch
from deepshap.runtime.precision import use_full_precision
backends, cudnn = torch.backends, torch.backends.cudnn
mkldnn = backends.mkldnn
operators = cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.matmul, mkldnn.conv

def read_settings():
    values = [setting.fp32_precision for setting in (backends, cudnn, *operators)]
    for getter in (lambda: cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            values.append(getter())
        except RuntimeError:
            values.append("raises")
    return values

def read_inheritance():
    values = [read_settings()]
    for precision in ("ieee", "tf32", "none"):
        backends.fp32_precision = precision
        values.append(read_settings())
    return values

def run_forked(function):
    reader, writer = os.pipe()
    if not os.fork():
        try:
            os.write(writer, repr(function()).encode())
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writer)
    return os.read(reader, 10_000).decode()

def run_case(setup, is_guarded):
    exec(setup)
    if is_guarded:
        with use_full_precision():
            assert {setting.fp32_precision for setting in operators} == {"ieee"}
            assert read_settings()[-2:] == [False, "highest"]
            assert backends.cuda.matmul.allow_tf32 is False
    return read_inheritance()

def run_model_with_flags(setup):
    exec(setup)
    with use_full_precision():
        with cudnn.flags(enabled=False):
            pass
        precision = cudnn.conv.fp32_precision
    return precision, cudnn.allow_tf32, cudnn.conv.fp32_precision

for setup in sys.argv[1:]:
    expected, actual = (run_forked(lambda: run_case(setup, flag)) for flag in (False, True))
    assert expected and actual == expected, (setup, expected, actual)
for setup in ("pass", "cudnn.allow_tf32 = True"):
    assert run_forked(lambda: run_model_with_flags(setup)) == "('ieee', True, 'tf32')"
"""
SETUPS = [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "cudnn.fp32_precision = 'tf32'",
    "cudnn.conv.fp32_precision = 'tf32'",
    "cudnn.conv.fp32_precision = 'ieee'",
    "backends.mkldnn.matmul.fp32_precision = 'bf16'",
    "cudnn.allow_tf32 = True",  # the initial state of torch 2.10 and 2.11
    "cudnn.allow_tf32 = True; backends.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "cudnn.allow_tf32 = False",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_legacy_flags_are_readable_during_a_call_and_all_settings_are_restored():
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT, *SETUPS], capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
