import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.auditing.test_runner import assert_same_results
from tests.cli.conftest import MODEL, add_images, read_summary


def run_with_torchrun(line):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m deepshap"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *shlex.split(f"{launcher} {line}")],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        check=False,
    )


def test_two_ranks_share_the_images_and_write_one_report_and_one_cache(command, audit):
    add_images(5)
    Path("logged.py").write_text(
        "import os, models\n"
        "def create_colour_model():\n"
        "    import deepshap\n"
        "    def log_call(self, images, original=deepshap.Pipeline.__call__, **keywords):\n"
        "        print(len(images), file=open('rank' + os.environ['RANK'], 'a'))\n"
        "        return original(self, images, **keywords)\n"
        "    if 'RANK' in os.environ and deepshap.Pipeline.__call__.__name__ != 'log_call':\n"
        "        deepshap.Pipeline.__call__ = log_call\n"
        "    return models.create_colour_model()\n"
    )
    model = MODEL.replace("models.py", "logged.py")
    process = run_with_torchrun(f"audit photos --save-values --out shared {model}")
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("9 explained") == 1
    assert [Path(f"rank{rank}").read_text().split() for rank in (0, 1)] == [["5"], ["4"]]
    assert [path.name for path in Path("shared").rglob("*.sqlite*")] == ["records.sqlite"]
    audit("photos --save-values")
    assert_same_results("shared", "out")
    assert "9 already done" in command(f"audit photos --out shared {model}").out


@pytest.mark.slow
def test_a_broken_image_of_any_rank_fails_the_run_after_the_report(explain):
    Path("photos/blue/b.jpg").write_text("the second image, which belongs to rank 1")
    process = run_with_torchrun(f"explain photos --out out {MODEL}")
    assert process.returncode != 0
    assert "4 explained, 1 failed" in process.stdout
    assert [name for name, row in read_summary().items() if row["error"]] == ["blue/b.jpg"]


@pytest.mark.slow
def test_ranks_with_different_weights_are_refused(explain):
    Path("uneven.py").write_text(
        "import os, models\n"
        "def create_colour_model():\n"
        "    model = models.create_colour_model()\n"
        "    model[4].bias.data += int(os.environ['RANK'])\n"
        "    return model\n"
    )
    process = run_with_torchrun(
        f"explain photos --out out {MODEL.replace('models.py', 'uneven.py')}"
    )
    assert "error: the ranks differ" in process.stderr
    assert not list(Path("out").rglob("*.npz"))
