"""Writes index.html, a static page that needs nothing but the output directory."""

import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

import jinja2

from deepshap.auditing.report import overview
from deepshap.auditing.report.columns import format_interval, format_percentage
from deepshap.auditing.report.overview import MeasureRow, ReportVerdict
from deepshap.auditing.report.page_data import DATA_FILE, PageData
from deepshap.auditing.report.tables import create_confusion_matrix
from deepshap.auditing.results.result import AuditResult
from deepshap.core.formatting import format_number
from deepshap.core.methods import METHOD_TITLES

REPORT_DIRECTORY = "deepshap-files/report"


def write_report(
    result: AuditResult,
    directory: Path,
    *,
    titles: Sequence[str] | None = None,
    verdict: ReportVerdict | None = None,
    measures: Sequence[MeasureRow] | None = None,
) -> None:
    """Write index.html and its data files, and delete the data files of earlier reports.

    The data goes into a new subdirectory and index.html is replaced last, so a kill or a full
    disk leaves the earlier report as it was.

    Args:
        result: The run to report on.
        directory: The run's output directory, which holds its thumbnails.
        titles: The name to show for each model, instead of `result.models`.
        verdict: The sentence at the top, instead of one that summarises `result`.
        measures: The table at the top, instead of the accuracies of `result`.

    Raises:
        OSError: If a file cannot be written.
    """
    titles = list(titles or result.models)
    url = f"{REPORT_DIRECTORY}/{uuid.uuid4().hex[:12]}"
    page_data = PageData(result, titles, url)
    methods = dict.fromkeys(a.method for record in result.records for a in record.attributions)
    page = _load_template().render(
        result=result,
        findings=result.findings,
        is_inconclusive=result.findings is not None and overview.is_inconclusive(result.findings),
        titles=titles,
        settings=[*map(METHOD_TITLES.get, methods), *result.settings],
        is_comparison=len(titles) > 1,
        verdict=verdict or overview.create_verdict(result),
        requirements=[(v.passed, overview.format_requirement(v)) for v in result.requirements],
        measures=list(overview.create_measure_rows(result)) if measures is None else measures,
        matrices=[create_confusion_matrix(result.records, index) for index in range(len(titles))],
        page_data=page_data,
        data_url=f"{url}/{DATA_FILE}",
    )
    data_directory = directory / url
    data_directory.mkdir(parents=True)
    try:
        for name, content in page_data.generate_files():
            (data_directory / name).write_bytes(content)
        (data_directory / "index.html").write_bytes(page.encode(errors="backslashreplace"))
    except BaseException:
        shutil.rmtree(data_directory, ignore_errors=True)
        raise
    (data_directory / "index.html").replace(directory / "index.html")
    for stale_directory in set(data_directory.parent.iterdir()) - {data_directory}:
        shutil.rmtree(stale_directory, ignore_errors=True)


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    for function in (format_interval, format_number, format_percentage):
        environment.globals[function.__name__] = function
    return environment.get_template("report.html")
