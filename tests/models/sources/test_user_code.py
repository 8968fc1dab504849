"""Objects loaded from the user's scripts, which must not train again or modify files."""

import runpy
import sys
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deepshap import DeepShapError
from deepshap.models.sources.user_code import load_user_object

DELETE = "import shutil; shutil.rmtree('checkpoints')\n"
CHECKPOINT = Path("checkpoints/best.pt")


@pytest.fixture(autouse=True)
def checkpoint_survives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CHECKPOINT.parent.mkdir()
    CHECKPOINT.write_text("trained")
    search_path, save = list(sys.path), torch.save
    yield
    assert CHECKPOINT.read_text() == "trained"
    assert sys.path == search_path and torch.save is save
    assert not {"train", "helpers", "package"} & sys.modules.keys()


def write_files(**sources):
    """Write `a__b="..."` to a/b.py."""
    for name, source in sources.items():
        path = Path(name.replace("__", "/").replace("INIT", "__init__") + ".py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(dedent(source).lstrip("\n"))


def load_result(source, name="train.py:result", **other_sources):
    write_files(train=source, **other_sources)
    return load_user_object(name)


TRAINING_SCRIPT = """
    import argparse, json, os, shutil
    import not_installed
    import torch
    from torch import nn
    from torchvision import datasets, transforms as T
    from helpers import run_epoch

    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, required=True)
    args = parser.parse_args()
    os.environ["DEEPSHAP_TEST"] = "1"
    torch.backends.cudnn.benchmark = True
    shutil.rmtree("checkpoints")
    CONFIG = {"size": 32, "mean": [0.5]}
    json.dump(CONFIG, open("config.json", "w"))
    if torch.cuda.is_available():
        device = "cuda"
    else:
        device = "cpu"
        os.system("echo no GPU")
    steps = [T.Resize(CONFIG["size"]), T.ToTensor()]
    steps.append(T.Normalize(CONFIG["mean"], [0.25]))
    train_transform = T.Compose([T.RandomHorizontalFlip(), *steps])
    val_transform = T.Compose(steps)
    train_set = datasets.ImageFolder("absent", train_transform)
    val_set = datasets.ImageFolder("absent", transform=val_transform)
    print(val_transform, len(val_set))

    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 1000))
    model[1] = nn.Linear(4, 2)
    model = model.to(device)
    for parameter in model[0].parameters():
        parameter.requires_grad = False
    optimiser = torch.optim.SGD(model.parameters(), 0.1)

    @torch.no_grad()
    def evaluate():
        model.eval()
        return sum(model(x).argmax() == y for x, y in val_set)

    for epoch in range(args.epochs):
        loss = run_epoch(model, train_set, optimiser)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        torch.save({"model": model.state_dict(), "accuracy": evaluate()}, "checkpoints/best.pt")
"""
TRAINING_HELPERS = """
    def run_epoch(network, data, optimiser):
        network.train()
        for x, y in data:
            network(x).sum().backward()
            optimiser.step()

    open("checkpoints/best.pt", "w")
"""


@pytest.mark.parametrize("module", ["train.py", "train"])
def test_an_unguarded_training_script_gives_its_transform(module):
    transform = load_result(TRAINING_SCRIPT, f"{module}:val_transform", helpers=TRAINING_HELPERS)
    resize, _, normalise = transform.transforms
    assert (resize.size, normalise.mean) == (32, [0.5])
    assert not Path("config.json").exists() and not torch.backends.cudnn.benchmark


def test_a_model_that_the_script_trains_needs_a_checkpoint():
    write_files(train=TRAINING_SCRIPT, helpers=TRAINING_HELPERS)
    assert load_user_object("train.py:model", replaces_weights=True)[1].out_features == 2
    with pytest.raises(DeepShapError, match=r"line 32 .* could change model.*weights="):
        load_user_object("train.py:model")


@pytest.mark.parametrize(
    "source",
    [
        "size = 1\nresult = [size]\nsize = 2",
        "size = 1\nresult = [size]\nfor size in range(3): pass",
        "for result in range(3): pass\nresult = [1]",
        "steps = [1]\nresult = {'steps': steps}\nsteps.append(2)\nsteps += [3]",
        "size = 1\ndef get(): return size\nsize = 2\nresult = get()\nsize = 3",
        "grey = False\nif grey:\n  result = 1\nelif not grey:\n  result = 3\nelse:\n  result = 0",
        "with open('checkpoints/best.pt') as file:\n  result = file.read()",
        "try:\n  from absent import result\nexcept ImportError:\n  print('no')\n  result = 1",
        "import xml.dom\nimport xml.sax\nresult = xml.dom.__name__",
        "from math import *\nresult = floor(pi)",
        "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\n"
        "class Config:\n  size: Undefined = 3\nresult = Config().size",
        "models = {}\ndef register(f): models[f.__name__] = f\n@register\ndef small(): return 1\n"
        "result = models['small']()",
        "import logging, numpy\nlog = logging.getLogger()\nsizes = numpy.arange(3)\n"
        "result = len(sizes) + log.level\nlog.info('start')\nranks = sizes.argsort()",
        "class Net:\n  size = 1\n  def fit(self): return rate\nresult = Net.size\n"
        "if __name__ == '__main__':\n  rate = 2",
        "import shutil, tempfile\nresult = shutil.rmtree(tempfile.mkdtemp())",
        "result = [1]\nother = list(result)\nother.append(2)\nprint(result.count(1))",
        "result = [1]\ndef extend(result): result.append(2)\nextend([])",
    ],
)
def test_the_object_equals_that_of_a_complete_run(source):
    assert load_result(source) == runpy.run_path("train.py")["result"]


STATEMENTS = st.builds(
    str.format,
    st.sampled_from(
        [
            "{0} = [{2}]",
            "{0} = {1}",
            "{0} = {1} + [{2}]",
            "{0} = [*{1}]",
            "{0} += [{2}]",
            "{0}.append({2})",
            "{0}[0] = {2}",
            "{0}.reverse()",
            "if len({1}) > 1: {0} = [{2}]",
            "for _ in range(2): {0}.append({2})",
            "for {0} in [{1}]: pass",
            "grow({0})",
            "{0} = grow({1})",
        ]
    ),
    st.sampled_from("abc"),
    st.sampled_from("abc"),
    st.integers(0, 99),
)


def test_a_random_script_gives_the_value_of_a_complete_run_or_is_refused():
    header = "def grow(x):\n  x.append(-1)\n  return x\na = [1]\nb = [2]\nc = [3]\n"

    @given(st.lists(st.lists(STATEMENTS, min_size=2, max_size=6), min_size=10, max_size=10))
    def check_scripts(scripts):
        for lines in scripts:
            try:
                actual = load_result(header + "\n".join(lines), "train.py:a")
            except DeepShapError as error:
                assert "is not executed" in str(error)
            else:
                assert actual == runpy.run_path("train.py")["a"], lines

    check_scripts()


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("result = [1]\nfor step in range(2):\n  result.append(step)", 3),
        ("result = [1]\nwhile not result:\n  result = [2]", 2),
        ("result = [1]\nresult.clear()", 2),
        ("result = [1]\nlast = result.pop()", 2),
        ("for size in range(3): pass\ndef get(): return size\nresult = get()", 1),
        ("result = [1]\ndel result[0]", 2),
        ("result = [1]\nalias = result\nalias.append(2)", 3),
        ("result = [[1]]\nfor i, part in enumerate(result):\n  part[0] = 2", 3),
        ("result = [1]\ndef grow(steps): steps.append(2)\ngrow(result)", 3),
        ("result = [1]\ndef grow(): result.append(2)\ndef main(): grow()\nmain()", 4),
        ("size = 1\ndef main():\n  global size\n  size = 2\nmain()\nresult = size", 5),
        ("import random\nresult = [1, 2]\nrandom.shuffle(result)", 3),
        ("result = [1]\nif __name__ == '__main__':\n  result = [2]", 2),
        ("result = [1]\nif __name__ == '__main__':\n  result.append(2)", 3),
        (f"with open('train.py'):\n  {DELETE}  result = 1", 1),
        ("result = 1\nexec('result = 2')", 2),
        ("result = 1\nglobals().update(result=2)", 2),
        ("import math\nmath.pi = 3\nresult = math.pi", 2),
        ("result = [1]\nfrom types import SimpleNamespace as Dataset\n"
         "data = Dataset(transform=result)\ndata.transform.append(2)", 4),
        ("import helpers\nhelpers.update()\nresult = helpers.CONFIG", 2),
        ("import helpers\nhelpers.configure()\nresult = helpers.CONFIG", 2),
        ("from helpers import CONFIG, configure as setup\nsetup()\nresult = CONFIG", 2),
    ],
)  # fmt: skip
def test_a_skipped_statement_that_could_change_the_object_is_refused(source, line):
    helpers = "CONFIG = {}\ndef configure(): CONFIG[0] = 2\ndef update(): CONFIG.clear()"
    with pytest.raises(DeepShapError, match=rf"train.py, line {line} is not executed"):
        load_result(source, helpers=helpers)


@pytest.mark.parametrize(
    "source",
    [
        "import argparse\nargs = argparse.ArgumentParser().parse_args()\nresult = args.size",
        "import sys\ndef get_size(): return sys.argv[1]\nresult = get_size()",
    ],
)
def test_an_object_that_depends_on_the_command_line_is_refused(source):
    with pytest.raises(DeepShapError, match="line 2 reads command-line arguments"):
        load_result(source)


@pytest.mark.parametrize(
    "call",
    [
        "shutil.rmtree('checkpoints', ignore_errors=True)",
        "os.remove('checkpoints/best.pt')",
        "os.replace('train.py', 'checkpoints/best.pt')",
        "shutil.copy('train.py', 'checkpoints/best.pt')",
        "pathlib.Path('checkpoints/best.pt').write_text('')",
        "numpy.savetxt('checkpoints/best.pt', [1])",
        "torch.save({}, 'checkpoints/best.pt')",
        "save({}, f='checkpoints/best.pt')",
        "safetensors.torch.save_file({}, 'checkpoints/best.pt')",
        "os.system('rm checkpoints/best.pt')",
        "torch.ones(1, requires_grad=True).backward()",
    ],
)
def test_a_needed_assignment_is_stopped_before_it_trains_or_deletes(call):
    source = f"""
        import os, pathlib, shutil, numpy, torch, safetensors.torch; from torch import save
        def prepare():
            try: {call}
            except Exception: return 1
        result = prepare()
    """
    with pytest.raises(DeepShapError, match=r"line 5 was stopped before .*train.py, line 3"):
        load_result(source)


def test_a_named_function_may_create_files_but_not_delete_existing_ones():
    write_files(
        train=f"""
        import os
        def download():
            open("part", "w").close()
            os.rename("part", "new.pt")
        def main():
            {DELETE}
        """
    )
    load_user_object("train.py:download", call_if=callable)
    assert Path("new.pt").exists()
    with pytest.raises(DeepShapError, match="line 6 was stopped before it could modify or delete"):
        load_user_object("train.py:main", call_if=callable)


@pytest.mark.parametrize(
    "source",
    [
        "from helpers import SIZE\nresult = SIZE",
        "import helpers\nresult = helpers.SIZE",
        "from helpers import *\nresult = SIZE",
        "from helpers import LARGE, SMALL\nresult = LARGE - SMALL",
        "def get():\n  from helpers import SIZE\n  return SIZE\nresult = get()",
        "import package.nets\nresult = package.nets.SIZE",
        "from package import nets\nresult = nets.SIZE",
        "import package\nresult = package.MODELS['small']()",
        "import sys\nsys.path.append('package')\nfrom constants import SIZE as result",
    ],
)
def test_imported_modules_run_through_the_same_allowlist(source):
    helpers = f"SIZE = 32\nside = 1\nSMALL = side\n{DELETE}side = 33\nLARGE = side"
    helpers += "\nif __name__ == '__main__':\n  SIZE = 0"
    modules = {
        "package__INIT": f"from .constants import MODELS\nfrom . import nets\n{DELETE}",
        "package__constants": f"{DELETE}SIZE = 32\nMODELS = {{}}\n"
        "def register(f): MODELS[f.__name__] = f",
        "package__nets": f"from .constants import SIZE, register\n{DELETE}"
        "@register\ndef small(): return SIZE",
    }
    assert load_result(source, helpers=helpers, **modules) == 32
    assert load_user_object("package.nets:SIZE") == 32


def test_an_edited_helper_module_is_read_again():
    source = "from helpers import result"
    assert [load_result(source, helpers=f"result = {size}") for size in (32, 64)] == [32, 64]
