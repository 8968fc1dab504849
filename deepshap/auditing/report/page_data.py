"""The files that index.html loads: data.js, the shards, and the findings' example images.

data.js holds what filters and lists need. A shard holds the heatmaps and details of `SHARD_SIZE`
images, and is loaded when one of them becomes visible.
"""

import json
import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from deepshap.auditing.report import tables
from deepshap.auditing.report.columns import IMAGE_COLUMNS, Column, format_estimate
from deepshap.auditing.report.heatmap_data import (
    compute_mean_heatmaps,
    encode_record_heatmaps,
    fit_palette,
)
from deepshap.auditing.report.overview import format_count, format_finding
from deepshap.auditing.results.measures import get_model_cells
from deepshap.auditing.results.records import ImageRecord
from deepshap.auditing.results.result import AuditResult
from deepshap.core.formatting import round_probability

if TYPE_CHECKING:
    from deepshap.auditing.shortcuts import Finding

SHARD_SIZE = 16
DATA_FILE = "data.js"
# What the gallery's cards and filters read, in addition to the columns that it can sort by.
_CARD_KEYS = ("prediction", "reading", "true_class", "correct", "net_negative", "area")
_MISSING_VALUE = "(missing)"  # as in the names of groups
_VALUES_DIRECTORY = "deepshap-values"  # not the default, which may hold this report
_FILE_TITLES = {".png": "Figure", ".npz": "Values", ".csv": "Regions"}


class PageData:
    """The data of one report.

    Args:
        result: The run to report on.
        titles: The name to show for each model.
        url: The directory of the files, relative to index.html.

    Attributes:
        records: The explained records in the gallery's order. Their indices identify images.
        column_keys: The keys of the cells that have a value for at least one image.
    """

    def __init__(self, result: AuditResult, titles: Sequence[str], url: str) -> None:
        self._result, self._titles, self._url = result, titles, url
        self.records = sorted(result.explained, key=_get_natural_sort_key)
        self.palette = fit_palette(result)
        self.column_keys: set[str] = set()
        self._gallery_columns = [self._collect_columns(index) for index in range(len(titles))]
        self.image_columns = [column for column in IMAGE_COLUMNS if column.key in self.column_keys]

    def generate_files(self) -> Iterator[tuple[str, bytes]]:
        """Yield each file's name and content. Only one shard is in memory at a time."""
        for shard_index, start in enumerate(range(0, len(self.records), SHARD_SIZE)):
            previews = list(map(self._create_preview, self.records[start : start + SHARD_SIZE]))
            script = f"document.currentScript.previews={_encode_json(previews)};"
            yield f"shard-{shard_index}.js", script.encode()

        index_by_name = {record.name: index for index, record in enumerate(self.records)}
        subsets, cards = self._collect_group_subsets(), defaultdict(list)
        for number, (section, finding) in enumerate(self._list_findings(), start=1):
            images = [index_by_name[name] for name in finding.images if name in index_by_name]
            title = format_finding(finding)
            title = title[:1].upper() + title[1:]
            title = f"{number}. {title}" if section == "confirmed" else title
            subset_key, strip_name = f"with finding {number}", f"finding-{number}.jpg"
            if images:
                subsets[subset_key] = {"title": title, "images": sorted(images)}
            if section == "confirmed" and len(images) < len(self.records):
                complement_key = f"without finding {number}"
                subsets[complement_key] = {"title": complement_key, "complement": subset_key}
            if finding.strip:
                yield strip_name, finding.strip
            card = _create_finding_card(finding, len(images))
            strip_url = f"{self._url}/{strip_name}" if finding.strip else None
            cards[section].append(card | {"title": title, "subset": subset_key, "strip": strip_url})
        # A browser parses a long JSON string several times faster than JavaScript literals.
        literal = _encode_json(_encode_json(self._create_data(subsets, cards)))
        yield DATA_FILE, f"window.reportData=JSON.parse({literal});".encode()

    def _create_data(
        self, subsets: Mapping[str, Any], finding_cards: Mapping[str, Any]
    ) -> dict[str, Any]:
        result = self._result
        return {
            "directory": self._url,
            "shardSize": SHARD_SIZE,
            "titles": self._titles,
            "palette": self.palette,
            "isInterpolated": result.view == "smooth",
            "names": [
                record.name.encode(errors="backslashreplace").decode() for record in self.records
            ],
            "targets": [record.targets for record in self.records],
            "columns": self._gallery_columns,
            "subsets": subsets,
            "findings": finding_cards,
            "meanHeatmaps": list(compute_mean_heatmaps(result)),
            "tables": {
                "classes": tables.create_class_table(result),
                "groups": tables.create_group_table(result, subsets),
                "coverage": tables.create_coverage_table(result.findings),
                "errors": tables.create_error_table(result),
            },
        }

    def _collect_columns(self, model_index: int) -> dict[str, list[Any]]:
        """Return one model's gallery values by key, and add to `column_keys`."""
        keys = [*_CARD_KEYS, *(column.key for column in IMAGE_COLUMNS if column.sort_title)]
        columns = defaultdict(list)
        for record in self.records:
            cells = get_model_cells(record, model_index)
            self.column_keys.update(key for key, value in cells.items() if value is not None)
            for key in keys:
                columns[key].append(_round_float(cells[key], digits=4))
            # The gallery sorts by the exact number, and filters by the one that a card shows.
            if (probability := cells["probability"]) is None:
                exact = displayed = cells["value"]
            else:
                exact, displayed = probability, 100 * round_probability(probability)
            columns["confidence"].append(_round_float(exact, digits=8))
            columns["displayed_confidence"].append(_round_float(displayed, digits=4))
        return {key: values for key, values in columns.items() if values.count(None) < len(values)}

    def _create_preview(self, record: ImageRecord) -> dict[str, Any]:
        per_model = [get_model_cells(record, index) for index in range(len(self._titles))]
        return {
            "thumbnails": record.thumbnails,
            "heatmaps": encode_record_heatmaps(record),
            "limit": self._result.vmax or record.limit,
            "unit": record.unit,
            "facts": [
                *(_format_fact(column, per_model) for column in self.image_columns),
                *((column, value or _MISSING_VALUE) for column, value in record.groups.items()),
                *([("Mask error", record.mask_error)] if record.mask_error else []),
            ],
            "files": [_create_file_link(record, path) for path in record.files],
            "command": "" if record.files else self._format_save_command(record),
        }

    def _format_save_command(self, record: ImageRecord) -> str:
        """Return the command that writes the image's .npz and .png files."""
        arguments, data_name = self._result.explain_arguments, self._result.data_name
        if arguments is None:
            return "deepshap.audit(..., save_values=True)"
        path = str(PurePosixPath(data_name, record.name))
        path = f"./{path}" if path.startswith("-") else path  # else it would be read as a flag
        command = ["explain"] if len(self._titles) == 1 else ["compare", "--save-values"]
        return shlex.join(["deepshap", *command, path, *arguments, "--out", _VALUES_DIRECTORY])

    def _collect_group_subsets(self) -> dict[str, Any]:
        images_by_group = defaultdict(list)
        for index, record in enumerate(self.records):
            for column, value in record.groups.items():
                images_by_group[f"{column}: {value or _MISSING_VALUE}"].append(index)
        return {name: {"title": name, "images": images} for name, images in images_by_group.items()}

    def _list_findings(self) -> list[tuple[str, "Finding"]]:
        """Return each tested candidate with the id of the element that lists it."""
        if (findings := self._result.findings) is None:
            return []
        near_miss_ids = set(map(id, findings.near_misses))
        return [("confirmed", finding) for finding in findings] + [
            ("near-misses" if id(finding) in near_miss_ids else "dismissed", finding)
            for finding in findings.dismissed
        ]


def _create_finding_card(finding: "Finding", explained_count: int) -> dict[str, Any]:
    rows = finding.table()
    headers = list(rows[0]) if rows else []
    link_text = f"Show the {format_count(explained_count, 'image')}"
    if explained_count < len(finding.images):
        link_text += f" with a heatmap, of {len(finding.images):,}"
    return {
        "sentence": finding.sentence,
        "strengths": [
            {
                "value": _round_float(model.strength.mean, digits=3),
                "text": f"strength {format_estimate(*model.strength)}",
            }
            if model
            else {"value": None, "text": "does not have this class"}
            for model in finding.models
        ],
        "caption": finding.strip_caption,
        "table": {
            "headers": headers,
            "rows": [{"cells": [row.get(header, "") for header in headers]} for row in rows],
        },
        "linkText": link_text if explained_count else "",
    }


def _format_fact(column: Column, per_model: Sequence[Mapping[str, Any]]) -> list[str]:
    rows = per_model if column.is_per_model else per_model[:1]
    return [column.title, *(column.format_cell(cells[column.key]) for cells in rows)]


def _create_file_link(record: ImageRecord, path: str) -> tuple[str, str]:
    title = _FILE_TITLES[PurePosixPath(path).suffix]
    return f"{title} ({path.removeprefix(record.name)})", quote(os.fsencode(path))


def _get_natural_sort_key(record: ImageRecord) -> str:
    return re.sub(r"\d+", lambda match: match[0].zfill(20), record.name.casefold())


def _round_float(value: Any, digits: int) -> Any:
    if not isinstance(value, float):
        return value
    return float(f"{value:.{digits}g}") if math.isfinite(value) else None  # JSON has no NaN


def _encode_json(value: Any) -> str:
    # The output is ASCII, so the encoding that a browser assumes for a script does not matter.
    return json.dumps(value, separators=(",", ":"))
