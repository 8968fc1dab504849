import pytest
import torch

from deepshap import DeepExplainer, DeepShapError
from deepshap.runtime import runner, torchscript


def embedding_and_logits(x):
    return x, 2 * x[:, :2]


@pytest.mark.parametrize("rows", [1, 3])
def test_a_tuple_with_two_candidates_for_the_scores_is_asked_about(rows):
    x, zeros = torch.rand(rows, 5), torch.zeros(1, 5)
    with pytest.raises(DeepShapError, match=r"output=0 \(5 numbers.*output=1 \(2 numbers"):
        DeepExplainer(embedding_and_logits, zeros)(x)
    actual = DeepExplainer(embedding_and_logits, zeros, output=1)(x, targets=1)
    torch.testing.assert_close(actual.outputs[:, 0], 2 * x[:, 1])


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    "other", [torch.sum, lambda x: x.argmax(1), lambda x: x.view(-1, 2, 3), lambda x: None]
)
def test_a_tuples_first_item_is_taken_if_no_other_could_be_the_scores(rows, other):
    x = torch.rand(rows, 6)
    actual = DeepExplainer(lambda x: (x, other(x)), 0 * x)(x, targets=4)
    torch.testing.assert_close(actual.outputs[:, 0], x[:, 4])


@pytest.fixture
def fusing_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(runner, "use_unfused_torchscript", lambda *_: torchscript.disable_fusion())
    before = torch._C._jit_can_fuse_on_cpu(), torch._C._jit_get_te_must_use_llvm_cpu()
    torch._C._jit_override_can_fuse_on_cpu(True)
    torch._C._jit_set_te_must_use_llvm_cpu(False)
    yield
    torch._C._jit_override_can_fuse_on_cpu(before[0])
    torch._C._jit_set_te_must_use_llvm_cpu(before[1])


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_fused_torchscript_is_followed_and_stays_fused(fusing_as_on_a_gpu):
    def gate(x):
        return (x + 1).tanh() * x.sigmoid()

    def is_fused():
        for _ in range(4):
            scripted(x[:1])
        return "TensorExprGroup" in str(torch.jit.last_executed_optimized_graph())

    (x, references), scripted = torch.randn(2, 2, 5), torch.jit.script(gate)
    assert is_fused()
    actual, expected = (DeepExplainer(model, references)(x).values for model in (scripted, gate))
    torch.testing.assert_close(actual, expected)
    assert is_fused() and not torch.is_autocast_enabled("cpu")
