"""Audit results that are built directly, without a model."""

from dataclasses import replace

import numpy as np
from PIL import Image

from deepshap.auditing.results.records import (
    HEATMAP_SIZE,
    AttributionSummary,
    CompactHeatmap,
    ImageRecord,
    Prediction,
)
from deepshap.auditing.results.result import AuditResult
from deepshap.core.formatting import format_percent

THUMBNAIL = "deepshap-files/thumbnails/gradient.jpg"
UNIT = "logit per 1% of the image"


def write_thumbnail(directory):
    """Write an image that runs from black at the top to cyan at the bottom."""
    gradient = Image.linear_gradient("L").resize((224, 224))
    (directory / THUMBNAIL).parent.mkdir(parents=True, exist_ok=True)
    red = gradient.point(lambda value: value // 2)
    Image.merge("RGB", [red, gradient, gradient]).save(directory / THUMBNAIL)


def create_heatmap(values):
    values = np.broadcast_to(values, (HEATMAP_SIZE, HEATMAP_SIZE))
    peak = float(np.abs(values).max())
    return CompactHeatmap(np.rint(127 * values / (peak or 1)).astype(np.int8).tobytes(), peak)


def create_prediction(label="cat", true_class="cat", probability=0.9):
    correct = None if true_class is None else label == true_class
    reading = f"softmax {format_percent(probability)}"
    return Prediction([0], label, probability, None, reading, None, true_class, correct)


def create_attribution(*heatmaps, **fields):
    """Return a summary with one heatmap per argument: an array or a constant value."""
    heatmaps = [create_heatmap(values) for values in heatmaps or [1.0]]
    attribution = AttributionSummary("deep", None, 1e-6, 3.0, 1.0, 2.0, False, 0.4, heatmaps)
    return replace(attribution, **fields)


def create_record(name, *predictions, **fields):
    """Return a record with one model per prediction, which explains each predicted class."""
    predictions = list(predictions or [create_prediction()])
    targets = [[label] for label in dict.fromkeys(p.prediction for p in predictions)]
    record = ImageRecord(
        name,
        predictions,
        attributions=[create_attribution(*[1.0] * len(targets))] * len(predictions),
        thumbnails=[THUMBNAIL] * len(predictions),
        targets=targets,
        limit=1.0,
        unit=UNIT,
    )
    if len(predictions) == 2:
        record = replace(record, agreement=0.5, differences=[create_heatmap(0.0)] * len(targets))
    return replace(record, **fields)


def create_records(image_count, class_count, seed=0):
    """Return records of one model with random confidences, of which about 80% are correct."""
    generator = np.random.default_rng(seed)
    template, records = create_record(""), []
    for index in range(image_count):
        true_class = f"class_{index % class_count:04}"
        random_class = f"class_{generator.integers(class_count):04}"
        label = true_class if generator.random() < 0.8 else random_class
        prediction = create_prediction(label, true_class, generator.uniform(0.3, 1))
        attribution = replace(template.attributions[0], border=generator.random())
        fields = {"predictions": [prediction], "attributions": [attribution], "targets": [[label]]}
        records.append(replace(template, name=f"{true_class}/image_{index}.jpg", **fields))
    return records


def create_result(records, **fields):
    model_count = max(len(record.predictions) for record in records) or 1
    models, preprocessing = ["first", "second"][:model_count], ["resized to 224"] * model_count
    return AuditResult(None, models, preprocessing, [], records, **fields)
