import torch

from deepshap.cli import run_command
from tests.repairing.marked_data import MarkModel, compute_accuracy, save_dataset

MODEL_OPTIONS = "--model tests.repairing.marked_data:MarkModel --labels plain,odd --returns logits"
INPUT_OPTIONS = "--size 40 --mean 0 --std 1"


def run_with_model(command):
    return run_command(f"{command} {MODEL_OPTIONS} {INPUT_OPTIONS}".split())


def test_audit_and_repair_give_a_checkpoint_that_the_users_code_loads(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    save_dataset(tmp_path / "val")
    torch.save({"model": MarkModel().state_dict(), "epoch": 7}, "best.pth")
    torch.save(MarkModel(sees_colour=False).state_dict(), "blind.pt")
    repair = "repair val --findings audit/findings.json --search-budget 1"

    assert run_with_model("audit val --weights best.pth --out audit") == 0
    assert run_with_model(f"{repair} --weights blind.pt --out fixed") == 3
    assert "Checkpoint: not written" in capsys.readouterr().out
    assert run_with_model(f"{repair} --weights best.pth --select 1 --out fixed") == 0
    assert "The repair helped" in capsys.readouterr().out

    content, model = torch.load("fixed/repaired.pth"), MarkModel()
    model.load_state_dict(content["model"])
    assert content["epoch"] == 7 and compute_accuracy(model, marked_class=0) > 0.9
