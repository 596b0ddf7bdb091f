"""The commands and their flags."""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Parser = argparse.ArgumentParser


class _Once(argparse.Action):
    """The last value counts, as scripts that wrap a command expect. But another is not dropped in silence."""

    def __call__(self, _: Parser, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        given = vars(namespace).setdefault("given", {})
        if given.setdefault(self.dest, value) != value:
            print(f"warning: {flag} is given more than once, and only the last counts.", file=sys.stderr)
        setattr(namespace, self.dest, value)


def make_parser() -> Parser:
    parser = Parser(prog="wcacl", description="Fine-tune one text encoder on many tasks.", allow_abbrev=False)
    _local_rank(parser)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, **options: Any) -> Parser:
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False, **options)
        added.register("action", None, _Once)
        added.add_argument("--json", action="store_true", help="print JSON instead of a table")
        return added

    _init(command("init", "Write an experiment for these files, guessing their columns and kinds."))

    train = command("train", "Train and evaluate. With no experiment, the bundled demo.")
    _experiment(train, nargs="?")
    _training(train)

    check = command("check", "Read all data, and train nothing.")
    _experiment(check)
    check.add_argument(
        "--for-gpu",
        action="store_true",
        help="fetch and tokenise what a run on a GPU would, as on a login node",
    )

    evaluate = command("evaluate", "Score a saved model.")
    _run(evaluate)
    _blend(evaluate)
    _tasks(evaluate, "only this task; repeat it for more")
    evaluate.add_argument(
        "--errors", type=Path, metavar="FILE", help="write the wrong rows here, the most confident first"
    )
    evaluate.add_argument(
        "--data", type=Path, metavar="FILE", help="a labelled file, instead of the dev rows"
    )

    _calibrate(
        command("calibrate", "Fit temperatures and thresholds on the dev rows, and store them in the run.")
    )

    _predict(command("predict", "Answer every row of a file."))

    _export(command("export", "Write a task as a transformers model, or all tasks as one ONNX file."))

    transfer = command(
        "transfer", "Score a run on new data sets: zero-shot, and after training on a few rows."
    )
    transfer.add_argument("run", type=Path, metavar="RUN", help="the folder of a finished run")
    _experiment(transfer)
    _training(transfer)

    experts = command("experts", "Train an expert per task with Reptile, and a gate that blends them.")
    _experiment(experts)
    _training(experts)

    _compare(command("compare", "Run strategies or settings with several seeds, and tabulate them."))

    report = command("report", "Write report.html again.")
    report.add_argument("run", type=Path, metavar="RUN", help="a finished run, comparison or transfer")

    command("info", "Show versions, vector instructions, CUDA, precision and threads.")

    _doctor(command("doctor", "Test this machine, or under a launcher this cluster, with random weights."))
    return parser


def _init(parser: Parser) -> None:
    add = parser.add_argument
    add("files", type=Path, nargs="+", metavar="FILE", help="with `dev` or `test` in its name if it is one")
    add("--out", type=Path, default=Path("experiment.toml"), metavar="EXPERIMENT", help="(experiment.toml)")
    for flag, metavar, purpose in [
        ("--text", "COLUMN", "the text; twice for a pair"),
        ("--label", "COLUMN", "a task's label; repeat it for more tasks"),
        ("--kind", "[COLUMN=]KIND", "such as stars=regression; with no column, of every task"),
    ]:
        add(flag, action="append", default=[], metavar=metavar, help=purpose)
    add("--encoding", default="utf-8", metavar="NAME", help="of text files (utf-8)")
    add("--sheet", metavar="NAME", help="of a workbook that has several")


def _doctor(parser: Parser) -> None:
    _deepspeed(parser, "test ZeRO with this configuration")
    purpose = "for the other ranks to arrive (60)"
    parser.add_argument("--wait", type=_above_zero(int), default=60, metavar="SECONDS", help=purpose)


def _calibrate(parser: Parser) -> None:
    _run(parser)
    _tasks(parser, "only this task; repeat it for more")
    parser.add_argument("--data", type=Path, metavar="FILE", help="labelled rows that it has not trained on")
    either = parser.add_mutually_exclusive_group()
    purpose = "such as 0.95: `predict` then marks as sure only answers that are right this often"
    either.add_argument("--precision", type=float, metavar="P", help=purpose)
    either.add_argument("--undo", action="store_true", help="remove the calibration")


def _predict(parser: Parser) -> None:
    _run(parser)
    _blend(parser)
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="with the task's text columns; needs no labels")
    _tasks(parser, "needed if the run has several; repeat it to answer several at once")
    add("--out", type=Path, metavar="FILE", help="instead of standard output")
    add("--copy", action="append", default=[], metavar="COLUMN", help="into the answers; repeat it for more")
    purpose = "default: as --out is named, else jsonl; for GLUE's whole archive, FILE is the GLUE folder"
    add("--format", choices=("jsonl", "csv", "tsv", "xlsx", "squad", "glue"), help=purpose)


def _export(parser: Parser) -> None:
    _run(parser)
    add = parser.add_argument
    _tasks(parser, "needed if the run has several; for onnx, repeat it or leave it out for all")
    add("--out", type=Path, required=True, metavar="PATH", help="a new folder, or for onnx a new file")
    add("--format", choices=("transformers", "onnx"), default="transformers", help="(transformers)")
    add("--quantize", choices=("int8",), help="for onnx: a smaller, faster graph, scored on the dev rows")
    add("--max-loss", type=float, metavar="POINTS", help="that quantising may cost a task; inf for any (1)")


def _tasks(parser: Parser, purpose: str) -> None:
    parser.add_argument("--task", action="append", default=[], dest="tasks", metavar="NAME", help=purpose)


def _compare(parser: Parser) -> None:
    _experiment(parser)
    add = parser.add_argument
    add(
        "--strategies",
        action="append",
        default=[],
        metavar="A,B",
        help="such as proportional,robust,worst-case:phi=1,single-task",
    )
    add(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="such as sampler.phi=0,0.5,1; repeat it for all combinations",
    )
    add("--seeds", type=_above_zero(int), default=3, metavar="N", help="from the experiment's seed on (3)")
    add("--seconds", type=_above_zero(float), metavar="S", help="equal training time, not equal steps")
    add("--transfer", type=Path, metavar="EXPERIMENT", help="transfer every run to these data sets")
    add(
        "--jobs",
        type=_above_zero(int),
        default=1,
        metavar="N",
        help="runs at once, sharing cores or GPUs (1)",
    )
    _training(parser)


def _above_zero(parse: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < parse(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is out of range: give a number above 0")
        return parse(text)

    return number


def _experiment(parser: Parser, **options: Any) -> None:
    parser.add_argument("experiment", type=Path, metavar="EXPERIMENT", help="a TOML file", **options)
    _overrides(parser)


def _run(parser: Parser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder of a finished run")
    _overrides(parser)


def _blend(parser: Parser) -> None:
    purpose = "for experts: all of them (soft), or one per row"
    parser.add_argument("--blend", choices=("soft", "hard"), help=purpose)


def _overrides(parser: Parser) -> None:
    purpose = "override a key of the experiment, such as train.lr=1e-4 or task.NAME.weight=2"
    parser.add_argument(
        "--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE", help=purpose
    )


def _training(parser: Parser) -> None:
    parser.add_argument("--out", type=Path, metavar="RUN", help="default: a new folder under runs/")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, if there is one")
    _deepspeed(parser, "train under DeepSpeed, with this configuration")


def _deepspeed(parser: Parser, purpose: str) -> None:
    parser.add_argument("--ds_config", "--deepspeed_config", type=Path, metavar="FILE", help=purpose)
    _local_rank(parser)


def _local_rank(parser: Parser) -> None:
    """The deepspeed launcher passes it. The environment says the same."""
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
