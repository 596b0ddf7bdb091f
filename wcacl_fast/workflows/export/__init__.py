"""`wcacl export`: models that need nothing of this package, compared with their run before they are kept."""

import logging
import shlex
from pathlib import Path
from typing import Any

from wcacl_fast.errors import InputError, suggest
from wcacl_fast.tasks import InMemory
from wcacl_fast.workflows.destinations import new_file_at, new_folder_at
from wcacl_fast.workflows.export.onnx_file import write_onnx
from wcacl_fast.workflows.export.quantised import MOST_LOSS, write_quantised
from wcacl_fast.workflows.export.stock import write_stock
from wcacl_fast.workflows.finished_run import FinishedRun, Names, expert_folder

log = logging.getLogger(__name__)

_FORMATS = ("transformers", "onnx")


def export(
    run: FinishedRun,
    names: Names,
    out: Path,
    format: str,
    quantize: str | None = None,
    max_loss: float | None = None,
    in_memory: InMemory | None = None,
) -> dict[str, Any]:
    """`in_memory` has the rows of a run that does not store them, for the checks that read rows."""
    written: dict[str, Any] = {"export": str(out)}
    if quantize not in (None, "int8") or (quantize and format != "onnx"):
        raise InputError("--quantize takes int8, and is for --format onnx. Give both, or leave it out.")
    if max_loss is not None and not (quantize and max_loss >= 0):
        raise InputError(
            "--max-loss is a number of points, 0 or more, for --quantize. Give both, or leave it out."
        )
    if format not in _FORMATS:
        raise InputError(f"There is no format {format!r}. {suggest(format, _FORMATS)}")
    if run.experiment.predict.precision != "fp32":  # it is for answers, and an export has the run's weights
        run = FinishedRun(run.folder.path, [*run.overrides, "predict.precision=fp32"])
    if run.experts:
        name = run.tasks(names or run.experts)[0].config.name
        command = ["wcacl", "export", str(run.folder.path / expert_folder(name)), "--task", name]
        raise InputError(
            f"{run.folder.path} blends {len(run.experts)} models, and an export holds one. Each expert is a "
            f"run that can be exported: {shlex.join([*command, '--format', format, '--out', str(out)])}"
        )
    if format == "onnx":
        tasks = run.tasks(names or run.usual_names)
        with new_file_at(out) as draft:
            if quantize:
                limit = MOST_LOSS if max_loss is None else max_loss
                written["quantised"] = write_quantised(run, tasks, draft, limit, in_memory or {})
            else:
                write_onnx(run, tasks, draft)
    else:
        if len(tasks := run.tasks(names)) > 1:
            raise InputError("A transformers model holds one task. Give --task once, or add --format onnx.")
        with new_folder_at(out) as draft:
            write_stock(run, tasks[0], draft, (in_memory or {}).get(tasks[0].name))
        if tasks[0].reader.window(run.sequencer):
            log.warning(
                "task %r: a transformers model cuts a text at %d tokens, where the run reads on in windows. "
                "For the run's answers to longer texts, use --format onnx.",
                *(tasks[0].name, tasks[0].config.max_length),
            )
        if tasks[0].calibration.centres:
            log.warning(
                "task %r: a transformers model cannot tell unfamiliar rows, so it is sure of more than the "
                "run. For the run's `sure`, use --format onnx.",
                tasks[0].name,
            )
    for config in (task.config for task in tasks if task.config.prefix and format != "onnx"):
        log.warning(
            "task %r: a transformers model does not add the prefix. Its caller has to put %r before each %s.",
            *(config.name, config.prefix, "question" if config.kind == "qa" else "text"),
        )
    return written
