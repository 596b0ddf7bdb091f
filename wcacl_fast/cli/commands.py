"""A function per command: from its arguments to a workflow, and from the result to standard output."""

import json
import logging
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wcacl_fast import clock
from wcacl_fast.cli import tables
from wcacl_fast.config.file import DEMO, load_experiment
from wcacl_fast.errors import Failure, InputError, Interrupted

if TYPE_CHECKING:
    from wcacl_fast.training.ranks import Ranks

log = logging.getLogger(__name__)


def init(arguments: Namespace) -> None:
    from wcacl_fast.workflows.init import Hints, init

    columns = arguments.text, arguments.label, arguments.kind
    hints = Hints(
        *columns, arguments.encoding, arguments.sheet, arguments.texts, arguments.decimal, arguments.split_by
    )
    _show(arguments, init(arguments.files, arguments.out, hints), tables.guesses)


def train(arguments: Namespace) -> None:
    started = clock.now()  # before seconds of imports
    from wcacl_fast.workflows.train import train

    _on_all_ranks(arguments, partial(train, started=started), tables.scores)


def transfer(arguments: Namespace) -> None:
    from wcacl_fast.workflows.transfer import transfer

    _on_all_ranks(arguments, partial(transfer, run=arguments.run), tables.transfer)


def experts(arguments: Namespace) -> None:
    from wcacl_fast.workflows.experts import experts

    _on_all_ranks(arguments, experts, tables.experts)


def distill(arguments: Namespace) -> None:
    from wcacl_fast.workflows.distill import student_experiment
    from wcacl_fast.workflows.train import train

    arguments.experiment = Path(f"{arguments.run.resolve().name}-student.toml")  # names a new folder
    asked = arguments.run, arguments.student, arguments.unlabelled, arguments.overrides
    _on_all_ranks(arguments, train, tables.scores, partial(student_experiment, *asked))


def compare(arguments: Namespace) -> None:
    from wcacl_fast.workflows.compare import Comparison, compare

    targets = arguments.transfer and load_experiment(arguments.transfer)
    asked = Comparison(
        ",".join(arguments.strategies),
        arguments.vary,
        arguments.seeds,
        arguments.seconds,
        targets,
        arguments.jobs,
    )
    _on_all_ranks(arguments, partial(compare, asked=asked), tables.comparison)


def report(arguments: Namespace) -> None:
    from wcacl_fast.workflows.report import write_report

    path = write_report(arguments.run, arguments.texts)
    _show(arguments, {"report": str(path)}, lambda written: print(written["report"]))


def check(arguments: Namespace) -> None:
    experiment = load_experiment(arguments.experiment, arguments.overrides)
    from wcacl_fast.workflows.check import check

    _show(arguments, check(experiment, arguments.for_gpu), tables.data)


def evaluate(arguments: Namespace) -> None:
    from wcacl_fast.workflows.evaluate import Asked, evaluate
    from wcacl_fast.workflows.finished_run import FinishedRun

    run = FinishedRun(arguments.run, arguments.overrides, arguments.blend)
    other = arguments.against and FinishedRun(arguments.against)
    asked = Asked(arguments.errors, arguments.changes, arguments.copy, other, arguments.by, arguments.require)
    scores = evaluate(run, arguments.tasks, arguments.data, asked=asked)
    _show(arguments, scores, tables.evaluation)
    if unmet := [each["requirement"] for each in scores.get("requirements", ()) if not each["met"]]:
        raise Failure(f"{arguments.run} does not meet {', '.join(dict.fromkeys(unmet))}.")


def calibrate(arguments: Namespace) -> None:
    from wcacl_fast.workflows.calibrate import calibrate, undo
    from wcacl_fast.workflows.finished_run import FinishedRun

    run, names = FinishedRun(arguments.run, arguments.overrides), arguments.tasks
    shown = undo(run, names) if arguments.undo else calibrate(run, names, arguments.precision, arguments.data)
    _show(arguments, shown, tables.calibrations)


def audit(arguments: Namespace) -> None:
    from wcacl_fast.workflows.audit import Asked, audit

    asked = Asked(arguments.tasks, arguments.copy, arguments.all_rows, arguments.fine_tune)
    with _joined(arguments) as ranks:
        with ranks.together():
            experiment = load_experiment(arguments.experiment, arguments.overrides)
        with redirect_stdout(sys.stderr):
            found = audit(experiment, arguments.out, ranks, asked, arguments.ds_config)
        if ranks.leads:
            summary = {"tasks": found.tasks, "rows": len(found.rows), "out": str(arguments.out)}
            _show(arguments, summary, tables.audit)


def suggest(arguments: Namespace) -> None:
    from wcacl_fast.workflows.finished_run import FinishedRun
    from wcacl_fast.workflows.suggest import suggest

    run = FinishedRun(arguments.run, arguments.overrides, arguments.blend)
    rows = suggest(run, arguments.task, arguments.file, arguments.rows, arguments.out, arguments.copy)
    _show(arguments, {"rows": len(rows), "out": str(arguments.out)}, tables.written)


def export(arguments: Namespace) -> None:
    from wcacl_fast.workflows.export import export
    from wcacl_fast.workflows.finished_run import FinishedRun

    with redirect_stdout(sys.stderr):  # the libraries print their progress
        run = FinishedRun(arguments.run, arguments.overrides)
        written = export(
            run, arguments.tasks, arguments.out, arguments.format, arguments.quantize, arguments.max_loss
        )
    _show(arguments, written, tables.export)


def info(arguments: Namespace) -> None:
    from wcacl_fast.workflows.info import info

    _show(arguments, info(), tables.facts)


def doctor(arguments: Namespace) -> None:
    from wcacl_fast.workflows.doctor import doctor

    wait = timedelta(seconds=arguments.wait)
    doctor(arguments.ds_config, wait, lambda report: _show(arguments, report, tables.checks), arguments.only)


@contextmanager
def _joined(arguments: Namespace) -> Iterator["Ranks"]:
    from wcacl_fast.training.ranks import join

    with join(deepspeed=arguments.ds_config is not None) as ranks:
        if not ranks.leads:
            logging.getLogger("wcacl_fast").setLevel(logging.ERROR)
        yield ranks


def _on_all_ranks(
    arguments: Namespace,
    workflow: Callable[..., Any],
    table: Callable[[Any], None],
    written: Callable[[], Any] | None = None,
) -> None:
    """A command that has no experiment file gets its experiment `written`."""
    with _joined(arguments) as ranks:
        with ranks.together():
            file = _experiment_file(arguments)
            experiment = written() if written else load_experiment(file, arguments.overrides)
        out = arguments.out or Path(ranks.everyones(str(_new_folder(arguments.experiment)))[0])
        try:
            with redirect_stdout(sys.stderr):  # DeepSpeed logs there, and `transformers` may import it
                results = workflow(experiment, out, ranks, arguments.ds_config, arguments.resume)
        except (Interrupted, KeyboardInterrupt):
            log.warning("Stopped. To continue, repeat the command with --out %s --resume.", out)
            raise
        if ranks.leads:
            _show(arguments, results, table)
            log.info("Saved in %s", out)


def _experiment_file(arguments: Namespace) -> Path:
    if arguments.resume and arguments.out is None:
        raise InputError("--resume does not say which run to continue. Add --out RUN.")
    if arguments.resume and (stored := arguments.out / "experiment.toml").exists():
        return arguments.experiment or stored
    return arguments.experiment or DEMO


def _new_folder(experiment: Path | None) -> Path:
    name = f"{experiment.stem if experiment else 'demo'}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (Path("runs", f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(folder for folder in candidates if not folder.exists())


def _show(arguments: Namespace, results: Any, table: Callable[[Any], None]) -> None:
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        table(results)
