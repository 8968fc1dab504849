"""`deepshap inspect`: list the rule for each type of layer in a model."""

from collections import defaultdict

import torch

from deepshap.cli.terminal import print_line, print_table
from deepshap.core.errors import DeepShapError
from deepshap.deep.prepare import RuleCoverage
from deepshap.explainers.deep import DeepExplainer
from deepshap.models.classifier import Classifier


def inspect_model(classifier: Classifier) -> int:
    """Print the rules, and return the exit status: 1 if an operator has none."""
    if classifier.preprocessing is None:
        raise DeepShapError(f"the input size of {classifier.name} is unknown. Give --size.")
    references = torch.randn(2, *classifier.input_shape, generator=torch.Generator().manual_seed(0))
    coverages = DeepExplainer(classifier.model, references, output=classifier.output).inspect()
    print_line(f"{classifier.name}, input {'x'.join(map(str, classifier.input_shape))}")
    print_line()
    groups: dict[tuple[str, str | None], list[RuleCoverage]] = defaultdict(list)
    for coverage in coverages:
        groups[coverage.layer_type, coverage.rule].append(coverage)
    rows = [
        {
            "layer type": layer_type,
            "rule": rule or "NONE",
            "operators": ", ".join(coverage.operator.removeprefix("aten.") for coverage in group),
            "example": group[0].example,
            "layers": str(max(coverage.layers for coverage in group)),
        }
        for (layer_type, rule), group in groups.items()
    ]
    print_table(rows, text_columns=4)
    print_line()
    missing = {
        coverage.operator: coverage.example for coverage in reversed(coverages) if not coverage.rule
    }
    if not missing:
        print_line("Every operator has a rule.")
        return 0
    for operator, layer in sorted(missing.items()):
        print_line(f"No rule for {operator}, called in layer {layer}.")
    print_line("deepshap explain will use a fallback method. In Python, add a rule with rules=.")
    return 1
