"""`report.html`: a finished folder's results as one page that needs no network and no script."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from wcacl_fast.config import Experiment
from wcacl_fast.config.file import flatten
from wcacl_fast.errors import InputError
from wcacl_fast.files import write_text
from wcacl_fast.run.folder import Results, Run
from wcacl_fast.scoring.diagnosis import Diagnosis, without_texts
from wcacl_fast.tasks import resolved
from wcacl_fast.workflows.evaluate import answered
from wcacl_fast.workflows.finished_run import FinishedRun
from wcacl_fast.workflows.report.blocks import Page, Section
from wcacl_fast.workflows.report.history import History
from wcacl_fast.workflows.report.run import run_page
from wcacl_fast.workflows.report.studies import comparison_page, experts_page, transfer_page
from wcacl_fast.workflows.tables import Cell, Table

__all__ = ["write_report"]

_TEMPLATES = Environment(
    loader=PackageLoader(__name__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(folder: Path, texts: bool = False) -> Path:
    """The same files always give the same bytes. With `texts`, the mistakes show theirs."""
    run = Run(folder)
    page, experiment, path = _page(run, texts), run.experiment(), run.report_file
    sections = [part for part in page.sections if part.plots or any(table.rows for table in part.tables)]
    html = _TEMPLATES.get_template("page.html").render(
        page=page, sections=[*sections, _settings(experiment)], encoder=experiment.model.encoder
    )
    try:
        write_text(path, html)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written ({error.strerror}). Make room, or copy the run to a folder of your "
            "own."
        ) from error
    return path


def _page(run: Run, texts: bool) -> Page:
    results = run.results()
    if texts and not run.diagnosis_file.exists():
        raise InputError(f"The report of {run.path} lists no mistakes. Leave out --texts.")
    try:
        if "systems" in results:
            return experts_page(results)
        if "strategies" in results:
            return comparison_page(results, _histories(run, results))
        if "settings" in results:
            return transfer_page(results)
        return run_page(
            results, History(run.metrics, list(results["tasks"])), _diagnoses(run, texts), run.calibrations()
        )
    except KeyError as error:
        raise InputError(f"{run.results_file} lacks the key {error}. Restore it from a copy.") from error


def _diagnoses(run: Run, texts: bool) -> dict[str, dict[str, Any]]:
    """Texts are read again from the dev rows, unless an earlier release has stored them."""
    diagnoses, lacking = run.diagnoses(), []
    kinds = {task.config.name: resolved(task.config).kind for task in run.task_records()}
    for name, diagnosis in diagnoses.items():
        bare = [without_texts(mistake, kinds[name]) for mistake in diagnosis["mistakes"]]
        if not texts:
            diagnosis["mistakes"] = bare
        elif bare and bare == diagnosis["mistakes"]:
            lacking.append(name)
    for outputs in answered(FinishedRun(run.path), lacking) if lacking else ():
        diagnoses[outputs.task.name]["mistakes"] = Diagnosis(outputs).worst_mistakes()
    return diagnoses


def _histories(run: Run, results: Results) -> dict[str, list[History]]:
    """Of a comparison's rows that are one run for each seed."""
    return {
        name: [History(Run(run.path / part).metrics, list(row["tasks"])) for part in row["runs"]]
        for name, row in results["strategies"].items()
        if len(row.get("runs", ())) == row.get("seeds")
    }


def _settings(experiment: Experiment) -> Section:
    groups: dict[str, list[tuple[str, list[Cell]]]] = {}
    for key, value in flatten(experiment).items():
        if value is not None:
            group = key.partition(".")[0] if "." in key else "experiment"
            groups.setdefault(group, []).append((key, [Cell(_as_typed(value), words=True)]))
    return Section(
        "Settings", tables=[Table([], rows, title=name, folded=True) for name, rows in groups.items()]
    )


def _as_typed(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_as_typed, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
