"""The code in the README and the manual runs, page by page, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import skimage.data
import timm
import torch
from PIL import Image

from deepshap.cli import run_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def find_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL
    )


@pytest.fixture
def user_directory(tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    for name, pixels in {"cat": skimage.data.chelsea(), "coffee": skimage.data.coffee()}.items():
        for directory in (tmp_path, tmp_path / "photos"):
            Image.fromarray(pixels).save(directory / f"{name}.jpg")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_blocks(p, "python")], ids=lambda p: p.name
)
def test_python_blocks_run(page, user_directory):
    namespace = {"__name__": "__main__"}
    for block in find_blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)


COMMANDS = {
    line
    for page in PAGES
    for block in find_blocks(page, "sh")
    for line in block.replace("\\\n", "").splitlines()
    if line.startswith("deepshap ")
}
NETWORKS = """
from torch import nn

def Net():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(2 * 26 * 26, 10))

def build():
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 1000))
"""
TRANSFORM = """
from torchvision import transforms

val_transform = transforms.Compose([transforms.Resize((64, 64)), transforms.ToTensor()])
"""


@pytest.fixture
def user_models(user_directory):
    """The directories, checkpoints and code that the commands speak of."""
    for directory in ("val/cat", "train/cat", "train/coffee", "digits"):
        Path(directory).mkdir(parents=True)
        Path(directory, "a.jpg").write_bytes(Path("cat.jpg").read_bytes())
    Path("classes.txt").write_text("cat\ncoffee\n")
    Path("net.py").write_text(NETWORKS)
    exec(NETWORKS, networks := {})
    torch.save(networks["Net"]().state_dict(), "mnist.pt")
    torch.save(networks["build"]().state_dict(), "net.pt")
    Path("train.py").write_text(TRANSFORM)
    torch.save(timm.create_model("resnet18").state_dict(), "tuned.pt")
    torch.save(timm.create_model("resnet18", num_classes=2).state_dict(), "best.pt")
    for name in ("old.pt", "new.pt"):
        Path(name).hardlink_to("best.pt")


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_commands_run(command, user_models):
    assert run_command(shlex.split(command)[1:]) == 0


def read_prose(page):
    return re.sub("```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def find_anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall("^#+ (.+)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading_that_exist(page):
    def has_target(file, anchor):
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in find_anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page))
    assert [link for link in links if not has_target(*link)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [p.name for p in PAGES[1:] if p.relative_to(ROOT).as_posix() not in readme] == []
