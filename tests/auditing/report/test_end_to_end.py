"""Reports of real runs, in a browser."""

import shlex

import pytest
import torch
from playwright.sync_api import expect

import deepshap
from deepshap.cli import run_command
from tests.auditing.report.browser import get_overlay_pixels
from tests.auditing.shortcuts import synthetic
from tests.cli.conftest import MODEL, create_user_directory


def test_an_audit_opens_on_its_finding_which_links_to_the_marked_images(page, tmp_path):
    images = synthetic.add_marks(synthetic.create_images())
    result = deepshap.audit(
        synthetic.Model(synthetic.score_mark),
        [(image, index % 2) for index, image in enumerate(images)],
        out=tmp_path,
        require="findings < 1",
        labels=synthetic.LABELS,
        references=torch.full_like(images[:1], 0.5),
    )
    page.goto(result.report.as_uri())
    expect(page.locator("#verdict.failed")).to_contain_text("in class odd")
    expect(page.locator(".finding .sentence").first).to_have_text(result.findings[0].sentence)
    page.locator(".finding a").first.click()
    expect(page.locator("#count")).to_have_text(f"{len(images) // 2} of {len(images)}")
    expect(page.locator("#gallery")).not_to_contain_text("plain")


@pytest.mark.parametrize(
    ("command", "suffix"),
    [("audit", ".npz"), ("compare --weights - --weights random", ".a.npz")],
)
def test_the_image_views_command_saves_the_values(page, tmp_path, monkeypatch, command, suffix):
    create_user_directory(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos/blue/a.png").rename(tmp_path / "photos/blue/it's $HOME [1].png")
    assert run_command(shlex.split(f"{command} photos {MODEL} --references black")) == 0
    report = tmp_path / "deepshap-out/index.html"
    content = report.read_bytes()
    page.goto(f"{report.as_uri()}#tab=gallery")
    page.get_by_title("$HOME").locator(".side").first.click()
    red, _, blue = get_overlay_pixels(page).mean((0, 1))
    assert red - blue > 30  # all of the blue image is evidence for its class

    assert run_command(shlex.split(page.locator("#command").text_content())[1:]) == 0
    (path,) = (tmp_path / "deepshap-values").rglob(f"*{suffix}")
    limit = deepshap.plot.sheet(deepshap.load(path)).limit
    assert report.read_bytes() == content
    if command == "audit":  # a comparison's scale also covers B and A − B
        shown = page.locator("#scale .legend span").last.text_content().split()[0]
        assert float(shown) == pytest.approx(limit, rel=0.1)
