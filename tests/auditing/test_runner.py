"""Broken images, interrupts, a full disk and kills lose no finished result."""

import errno
import json
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

import deepshap
from deepshap.auditing import progress
from deepshap.plot import Sheet
from tests.cli.conftest import (
    MODEL,
    PREPROCESSING,
    add_images,
    read_files,
    read_summary,
    write_colour_image,
)


def assert_same_results(out, expected_out):
    """The results may differ by rounding, which depends on the images that share a batch."""
    for pattern in ("*.png.*", "thumbnails/*/*"):
        assert read_files(out, pattern).keys() == read_files(expected_out, pattern).keys()
    expected_rows = read_summary(expected_out)
    assert list(read_summary(out)) == list(expected_rows)
    for name, row in read_summary(out).items():
        expected = expected_rows[name]
        for column in ("probability", "residual", "output", "base", "net", "border"):
            assert float(row.pop(column)) == pytest.approx(float(expected.pop(column)), abs=1e-3)
        assert row == expected
        values = (deepshap.load(f"{root}/{name}.npz").values for root in (out, expected_out))
        torch.testing.assert_close(*values, atol=1e-7, rtol=1e-5)
        Image.open(f"{out}/{name}.png").load()


def fail_after(monkeypatch, owner, method_name, call_count, error):
    original, allowed_calls = getattr(owner, method_name), iter(range(call_count))

    def call_or_fail(*arguments, **keywords):
        if next(allowed_calls, None) is None:
            raise error
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, method_name, call_or_fail)


def test_broken_images_are_reported_and_the_run_continues(explain):
    Path("photos/0 empty.jpg").touch()
    Path("photos/cut.png").write_bytes(Path("photos/red/a.png").read_bytes()[:200])
    Path("photos/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(99))
    Path("photos/link.jpg").symlink_to("nowhere")
    os.mkfifo("photos/pipe.jpg")
    write_colour_image(f"photos/{'x' * 250}.png", "red")  # the names of its results are too long
    status, out, err = explain()
    errors = {name: row["error"] for name, row in read_summary().items() if row["error"]}
    assert status == 1
    assert "4 explained, 6 failed" in out
    assert len(errors) == len(err.splitlines()) == 6
    assert "HEIC" in errors["phone.HEIC"]

    write_colour_image("photos/cut.png", "red")
    assert "1 explained, 4 already done, 5 failed" in explain().out


def test_an_audit_of_only_broken_images_fails_with_a_report(audit):
    Path("broken").mkdir()
    Path("broken/a.jpg").write_text("not an image")
    assert audit("broken").status == 1
    assert json.loads(Path("out/findings.json").read_text())["passed"] is False


@pytest.mark.parametrize("name", ["blue/0 first.png", "green/middle.png"])
def test_an_image_that_breaks_the_model_fails_alone(explain, name):
    Image.new("RGB", (20, 20), "white").save(f"photos/{name}")
    for _ in range(2):
        status, _, err = explain("photos", f"--model models.py:Fragile {PREPROCESSING}")
        assert status == 1
        assert name in err and "NaN" in err
        assert [file for file, row in read_summary().items() if row["error"]] == [name]
        assert len(read_summary()) == 5


def test_an_image_that_deep_shap_refuses_falls_back_alone(explain, monkeypatch):
    original = deepshap.DeepExplainer.__call__

    def refuse_white_images(self, inputs, **keywords):
        if (inputs.flatten(1).amin(1) > 0.5).any():
            raise deepshap.UnsupportedModelError("the image is too bright")
        return original(self, inputs, **keywords)

    monkeypatch.setattr(deepshap.DeepExplainer, "__call__", refuse_white_images)
    names = ["green/silver.png", "green/white.png"]
    for name, colour in zip(names, ["gainsboro", "white"], strict=True):
        Image.new("RGB", (20, 20), colour).save(f"photos/{name}")
    status, _, err = explain("photos --segments 4")
    assert (status, len(err.splitlines())) == (0, 1)
    assert [name for name, row in read_summary().items() if row["method"] != "deep"] == names
    assert Path("out/index.html").read_text(encoding="utf-8").count("for 2 of 6 images") == 1


def test_ctrl_c_keeps_and_reports_the_finished_images(explain, command, monkeypatch):
    add_images(7)
    with monkeypatch.context() as patch:
        fail_after(patch, deepshap.Pipeline, "__call__", 1, KeyboardInterrupt())
        status, _, err = explain()
    assert status == 130 and "8 of 11 images" in err
    assert len(read_summary()) == 8
    assert "before the last 3 images" in Path("out/index.html").read_text(encoding="utf-8")
    assert "3 explained, 8 already done" in explain().out
    command(f"explain photos {MODEL} --out uninterrupted")
    assert_same_results("out", "uninterrupted")


@pytest.mark.parametrize("finished_batch_count", [0, 1])
def test_an_interrupted_audit_revokes_the_earlier_verdict_but_keeps_its_findings(
    audit, monkeypatch, finished_batch_count
):
    add_images(12)
    assert audit().status == 0
    earlier = json.loads(Path("out/findings.json").read_text())
    fail_after(
        monkeypatch, deepshap.Pipeline, "__call__", finished_batch_count, KeyboardInterrupt()
    )
    assert audit("photos --seed 1").status == 130
    assert json.loads(Path("out/findings.json").read_text()) == earlier | {"passed": False}


def test_a_full_disk_stops_the_run_and_corrupts_no_result(explain, monkeypatch):
    explain()
    with monkeypatch.context() as patch:
        fail_after(patch, Sheet, "to_png", 1, OSError(errno.ENOSPC, "No space left on device"))
        status, _, err = explain("photos --score logit")
    assert status == 1 and "No space left on device. Free some space" in err
    assert deepshap.load("out/blue/a.png.npz").score == "logit"
    # The files that the failed run replaced are not mistaken for those of the first run.
    assert "1 explained, 3 already done" in explain().out
    assert {deepshap.load(f"out/{name}.npz").score for name in read_summary()} == {"centred_logit"}


def test_a_log_gets_complete_lines_with_the_remaining_time(explain, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 1e-6)
    add_images(12)
    err = explain().err
    assert "\r" not in err
    assert any(line.startswith("explaining:  50% 8/16 [") for line in err.splitlines())


# Importing torch takes seconds, so one process forks all the processes that are killed.
KILL_SCRIPT = """
import os, random, signal, sys, time, warnings
from deepshap.cli import run_command

run_command([*sys.argv[1:], "--out", "uninterrupted"])
warnings.simplefilter("ignore")
random.seed(0)
for attempt in range(12):
    fatal_rename = random.randrange(1, 20)
    if (child := os.fork()) == 0:
        rename_numbers, replace = iter(range(1, 10**6)), os.replace

        def replace_or_die(*paths):
            if next(rename_numbers) == fatal_rename:
                os.kill(os.getpid(), signal.SIGKILL)
            replace(*paths)

        os.replace = replace_or_die
        os._exit(run_command([*sys.argv[1:], "--out", "out"]))
    if attempt >= 6:  # or at any other moment
        time.sleep(random.uniform(0, 0.15))
        os.kill(child, signal.SIGKILL)
    print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_run_that_is_killed_at_random_moments_ends_as_if_uninterrupted(explain):
    add_images(16)
    process = subprocess.run(
        [sys.executable, "-u", "-c", KILL_SCRIPT, "explain", "photos", *shlex.split(MODEL)],
        env=os.environ | {"OMP_NUM_THREADS": "1"},  # OpenMP's threads do not survive a fork
        capture_output=True,
        text=True,
        check=True,
    )
    assert process.stdout.count("status -9") >= 6 and "status 1" not in process.stdout
    for path in Path("out").rglob("*.png.npz"):
        deepshap.load(path)
    assert explain().status == 0
    assert_same_results("out", "uninterrupted")


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_program_without_a_traceback(explain, signal_number):
    add_images(300)
    line = [sys.executable, "-m", "deepshap", "explain", "photos", "--out", "out"]
    with subprocess.Popen([*line, *shlex.split(MODEL)], stderr=subprocess.PIPE, text=True) as run:
        while run.poll() is None and not list(Path("out").rglob("*.npz")):
            time.sleep(0.05)
        time.sleep(random.Random(signal_number).uniform(0, 0.3))
        run.send_signal(signal_number)
        (message,) = run.communicate()[1].splitlines()
    assert run.returncode == 130
    assert message.startswith(f"Stopped. {len(read_summary())} of 304")
    assert len(read_summary()) == len(list(Path("out").rglob("*.npz")))


def test_a_mistyped_command_leaves_the_last_report_unchanged(explain):
    explain()
    files = read_files("out")
    assert explain("photos --target purple").status == 1
    assert read_files("out") == files
