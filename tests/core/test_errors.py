from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from deepshap.core.errors import DeepShapError, check_choice, format_option, use_flag_spelling


@pytest.mark.parametrize(
    ("arguments", "keyword", "flag"),
    [
        (("returns", "logits"), 'returns="logits"', "--returns logits"),
        (("top_k",), "top_k=", "--top-k"),
        (("window", (-40, 400)), "window=(-40, 400)", "--window -40,400"),
        (("targets", [3]), "targets=[3]", "--target 3"),
        (("score", "log_odds"), 'score="log_odds"', "--score log-odds"),
        (("evaluate", True), "evaluate=True", "--evaluate"),
        (("out", Path("my runs")), 'out="my runs"', "--out 'my runs'"),
    ],
)
def test_an_option_is_spelled_as_its_interface_takes_it(arguments, keyword, flag):
    with use_flag_spelling():
        assert format_option(*arguments) == flag
    assert format_option(*arguments) == keyword


def test_an_invalid_choice_names_the_flag():
    with use_flag_spelling(), pytest.raises(DeepShapError, match="--max-rule is 'x'"):
        check_choice("max_rule", "x", ["cross"])


@pytest.mark.slow
def test_spawned_workers_spell_flags():
    loader = DataLoader(
        ["top_k"], None, num_workers=1, collate_fn=format_option, multiprocessing_context="spawn"
    )
    with use_flag_spelling():
        assert list(loader) == ["--top-k"]
