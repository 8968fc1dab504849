"""The default references on fine-tuned models: heatmap signs, uniform colour, and faithfulness.

    python -m benchmarks.references DIRECTORY...

The directories hold ImageNet images whose names start with their WordNet id. Heads are trained on
a frozen MobileNetV3 at 96 pixels, on 60% of the images, and evaluated on the rest.
"""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

import deepshap

PREPROCESS = transforms.Compose(
    [
        transforms.Resize((96, 96)),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)
MIN_CONFIDENCE = 0.75


def create_tasks(wordnet_ids):
    """Return each task's targets, output count and `Pipeline` settings, by name."""
    is_animal = (wordnet_ids < 2_660_000).long()
    is_dog = ((wordnet_ids >= 2_085_000) & (wordnet_ids < 2_120_000)).long()
    deciles = wordnet_ids.argsort().argsort() * 10 // len(wordnet_ids)
    multi_hot = torch.stack([is_animal, is_dog, 1 - is_animal, 1 - is_dog], 1)
    return {
        "Animal or artefact": (is_animal, 2, {}),
        "Dog or anything else": (is_dog, 2, {}),
        "Three classes": (is_animal + is_dog, 3, {}),
        "Ten classes": (deciles, 10, {}),
        "One logit": (is_dog, 1, {"labels": ["other", "dog"]}),
        "Four independent labels": (multi_hot, 4, {"returns": "multilabel"}),
    }


def train_model(backbone, features, targets, output_count):
    """Train a linear head on `features`, and return it on top of `backbone`."""
    head = nn.Linear(features.shape[1], output_count)
    optimiser = torch.optim.AdamW(head.parameters(), 3e-3)
    for _ in range(300):
        logits = head(features)
        if output_count == 1 or targets.ndim == 2:
            loss = nn.functional.binary_cross_entropy_with_logits(
                logits, targets.view_as(logits).float()
            )
        else:
            loss = nn.functional.cross_entropy(logits, targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return nn.Sequential(backbone, head).eval()


def measure_positive_fraction(model, inputs, targets, **settings):
    """Return the fraction of confident, correct predictions whose heatmap has a positive sum.

    That sum is the score minus the base value, which all images share, so one explanation suffices.
    """
    pipeline = deepshap.Pipeline(model, preprocess=PREPROCESS, **settings)
    explanation = pipeline(inputs[:1], targets="all")
    outputs, output_spec = pipeline.predict(inputs)
    scores = output_spec.convert_scores(outputs, explanation.score)
    is_true = targets if targets.ndim == 2 else nn.functional.one_hot(targets, scores.shape[1])
    is_confident = output_spec.convert_scores(outputs, "probability") > MIN_CONFIDENCE
    is_positive = (scores > explanation.base_values)[is_true.bool() & is_confident]
    return f"{is_positive.float().mean():.0%} of {len(is_positive)}"


def plant_shortcuts(inputs, targets):
    """Return the images with a shortcut that reveals `targets`, and its mask, by name."""
    tint = (2 * targets - 1).view(-1, 1, 1, 1) * torch.tensor([0.6, 0, -0.6]).view(3, 1, 1)
    border = nn.functional.pad(torch.zeros(48, 48), [24] * 4, value=1)
    shrunk = nn.functional.pad(nn.functional.avg_pool2d(inputs, 2), [24] * 4)
    return {"colour cast": (inputs + tint, 1), "plain background": (shrunk + border * tint, border)}


def measure_credit(model, inputs, mask, references):
    """Return the sum of the values inside `mask`, as a fraction of the centred logit."""
    explanation = deepshap.explain(model, inputs, preprocess=PREPROCESS, references=references)
    return f"{(explanation.values * mask).sum() / explanation.outputs.sum():.0%}"


def measure_faithfulness(model, inputs, references):
    """Return each image's faithfulness under a grey fill."""
    explanation = deepshap.explain(model, inputs, preprocess=PREPROCESS, references=references)
    return deepshap.metrics.faithfulness(model, explanation, fill="grey", steps=8).area[:, 0]


def main(directories):
    """Print both tables."""
    torch.manual_seed(1)
    paths = sorted(path for directory in directories for path in Path(directory).glob("n*"))
    inputs = torch.stack([PREPROCESS(Image.open(path).convert("RGB")) for path in paths])
    tasks = create_tasks(torch.tensor([int(path.name[1:9]) for path in paths]))
    is_train = torch.rand(len(paths)) < 0.6
    backbone = timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True, num_classes=0)
    features, test_inputs = (
        backbone.eval().requires_grad_(False)(inputs[is_train]),
        inputs[~is_train],
    )

    print('| Head | `"leaves"` | `"neutral"` | `"neutral"`, without gradients |\n|---|---|---|---|')
    for name, (targets, output_count, settings) in tasks.items():
        model = train_model(backbone, features, targets[is_train], output_count)

        def predict_array(batch, model=model):
            return model(torch.from_numpy(batch)).numpy(force=True)

        runs = (model, {"references": "leaves"}), (model, {}), (predict_array, {"segments": (2, 2)})
        cells = [
            measure_positive_fraction(
                function, test_inputs, targets[~is_train], **settings, **extra
            )
            for function, extra in runs
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    print('\n| Measure | `"mixed"` | `"neutral"` |\n|---|---|---|')
    targets, kinds = (torch.rand(len(paths)) < 0.5).long(), ("mixed", "neutral")
    for name, (planted, mask) in plant_shortcuts(inputs, targets).items():
        model = train_model(backbone, backbone(planted[is_train]), targets[is_train], 2)
        cells = [measure_credit(model, planted[~is_train][::4], mask, kind) for kind in kinds]
        print(f"| Credit for a {name} | {' | '.join(cells)} |", flush=True)
    for name, (targets, output_count, _) in list(tasks.items())[:3]:
        model = train_model(backbone, features, targets[is_train], output_count)
        mixed, neutral = (measure_faithfulness(model, test_inputs[::2], kind) for kind in kinds)
        error = 2 * (neutral - mixed).std() / len(mixed) ** 0.5
        cells = f"{mixed.mean():.2f} | {neutral.mean():.2f} (± {error:.2f} on the difference)"
        print(f"| Faithfulness under grey, {name.lower()} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
