"""The commands and their flags."""

import argparse
import math
import sys
from collections.abc import Callable
from operator import methodcaller
from pathlib import Path
from typing import Any

Parser = argparse.ArgumentParser
Flag = Callable[[Any], object]  # adds itself to a parser


class _Once(argparse.Action):
    """The last value counts, as scripts that wrap a command expect. But another is not dropped in silence."""

    def __call__(self, _: Parser, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        given = vars(namespace).setdefault("given", {})
        if given.setdefault(self.dest, value) != value:
            print(f"warning: {flag} is given more than once, and only the last counts.", file=sys.stderr)
        setattr(namespace, self.dest, value)


def _flag(names: str, purpose: str, **options: Any) -> Flag:
    """`names` are as in a usage line, such as "--out FILE"."""
    flags, _, metavar = names.partition(" ")
    options |= {"metavar": metavar} if metavar else {}
    return methodcaller("add_argument", *flags.split("|"), help=purpose, **options)


def _path(names: str, purpose: str, **options: Any) -> Flag:
    return _flag(names, purpose, type=Path, **options)


def _repeated(names: str, purpose: str, **options: Any) -> Flag:
    return _flag(names, purpose, action="append", default=[], **options)


def _switch(name: str, purpose: str) -> Flag:
    return _flag(name, purpose, action="store_true")


def _above_zero(names: str, purpose: str, default: int | None = None) -> Flag:
    """With a default it takes a whole number."""
    parse = int if default else float

    def number(text: str) -> float:
        if not 0 < parse(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is out of range: give a number above 0")
        return parse(text)

    return _flag(names, purpose, type=number, default=default)


def _precision_or_undo(parser: Parser) -> None:
    either = parser.add_mutually_exclusive_group()
    purpose = "such as 0.95: `predict` then marks as sure only answers that are right this often"
    _flag("--precision P", purpose, type=float)(either)
    _switch("--undo", "remove the calibration")(either)


def _tasks(purpose: str) -> Flag:
    return _repeated("--task NAME", purpose, dest="tasks")


def _copy(where: str) -> Flag:
    return _repeated("--copy COLUMN", f"{where}; repeat it for more")


_LOCAL_RANK = _flag("--local_rank|--local-rank", argparse.SUPPRESS)  # the deepspeed launcher passes it
_DS_CONFIG = "--ds_config|--deepspeed_config FILE"
_OVERRIDE = "override a key of the experiment, such as train.lr=1e-4 or task.NAME.weight=2"
_SET = _repeated("--set KEY=VALUE", _OVERRIDE, dest="overrides")
_EXPERIMENT = _path("experiment EXPERIMENT", "a TOML file")
_RUN = _path("run RUN", "the folder of a finished run")
_MODEL = _path("run MODEL", "the folder of a finished run, or an ONNX export")
_BLEND = _flag("--blend", "for experts: all of them (soft), or one per row", choices=("soft", "hard"))
_TRAINING = [
    _path("--out RUN", "default: a new folder under runs/"),
    _switch("--resume", "continue the run in --out, if there is one"),
    _path(_DS_CONFIG, "train under DeepSpeed, with this configuration"),
    _LOCAL_RANK,
]

_COMMANDS: dict[str, list[Flag]] = {
    "init: Write an experiment for these files, guessing their columns and kinds.": [
        _path(
            "files FILE", "or a folder of classes; with `dev` or `test` in its name if it is one", nargs="+"
        ),
        _path("--out EXPERIMENT", "(experiment.toml)", default=Path("experiment.toml")),
        _repeated("--text COLUMN", "the text; repeat it for more columns"),
        _flag("--texts", "whether those are one document, or two to compare", choices=("joined", "pair")),
        _repeated("--label COLUMN", "a task's label; repeat it for more tasks"),
        _repeated("--kind [COLUMN=]KIND", "such as stars=regression; with no column, of every task"),
        _flag("--split-by COLUMN", "whose rows are held out together; '' for none"),
        _flag("--decimal MARK", "`.` or `,`, where 1.200 could mean either", choices=(".", ",")),
        _flag("--encoding NAME", "of text files (utf-8)", default="utf-8"),
        _flag("--sheet NAME", "of a workbook that has several"),
    ],
    "train: Train and evaluate. With no experiment, the bundled demo.": [
        _path("experiment EXPERIMENT", "a TOML file", nargs="?"),
        *(_SET, *_TRAINING),
    ],
    "check: Read all data, and train nothing.": [
        *(_EXPERIMENT, _SET),
        _switch("--for-gpu", "fetch and tokenise what a run on a GPU would, as on a login node"),
    ],
    "evaluate: Score a saved model.": [
        *(_RUN, _SET, _BLEND, _tasks("only this task; repeat it for more")),
        _path("--errors FILE", "write the wrong rows here, the most confident first"),
        _path("--data FILE", "a labelled file, instead of the dev rows"),
        _path("--against RUN0", "compare it with this run, on rows that neither has trained on"),
        _path("--changes FILE", "write the rows here that the two runs answer differently"),
        _copy("into those files"),
        _flag("--by COLUMN", "score each of its values too"),
        _repeated(
            "--require BOUND", 'such as "score>=85" or "fraud.recall>=80"; exit with 1 unless all hold'
        ),
    ],
    "calibrate: Fit temperatures and thresholds on the dev rows, and store them in the run.": [
        *(_RUN, _SET, _tasks("only this task; repeat it for more")),
        _path("--data FILE", "labelled rows that it has not trained on"),
        _precision_or_undo,
    ],
    "predict: Answer every row of a file.": [
        *(_MODEL, _SET, _BLEND),
        _path("file FILE", "with the task's text columns; needs no labels"),
        _tasks("needed if the run has several; repeat it to answer several at once"),
        _path("--out FILE", "instead of standard output"),
        _copy("into the answers"),
        _flag("--top K", "give the probabilities of only the likeliest K classes", type=int),
        _flag(
            "--format",
            "default: as --out is named, else jsonl; for GLUE's whole archive, FILE is the GLUE folder",
            choices=("jsonl", "csv", "tsv", "xlsx", "squad", "glue"),
        ),
    ],
    "audit: List the training rows whose labels are likely wrong.": [
        *(_EXPERIMENT, _SET, _tasks("only this task; repeat it for more")),
        _path("--out FILE", "for the rows, the most doubtful first", required=True),
        _copy("into that file"),
        _switch("--all-rows", "also list the rows whose labels the model agrees with"),
        _switch("--fine-tune", "train each fold as `train` would, and not only its head"),
        _path(_DS_CONFIG, "train under DeepSpeed, with this configuration"),
        _LOCAL_RANK,
    ],
    "suggest: Pick the rows that are most worth labelling next.": [
        *(_RUN, _SET, _BLEND),
        _path("file FILE", "with the task's text columns; needs no labels"),
        _flag("--task NAME", "needed if the run has several"),
        _flag("--rows N", "how many to pick", type=int, required=True),
        _path("--out FILE", "for those rows, the most useful first", required=True),
        _copy("into that file"),
    ],
    "export: Write a task as a transformers model, or all tasks as one ONNX file.": [
        *(_RUN, _SET, _tasks("needed if the run has several; for onnx, repeat it or leave it out for all")),
        _path("--out PATH", "a new folder, or for onnx a new file", required=True),
        _flag("--format", "(transformers)", choices=("transformers", "onnx"), default="transformers"),
        _flag("--quantize", "for onnx: a smaller, faster graph, scored on the dev rows", choices=("int8",)),
        _flag("--max-loss POINTS", "that quantising may cost a task; inf for any (1)", type=float),
    ],
    "serve: Answer requests over HTTP.": [
        *(_MODEL, _SET, _BLEND),
        _flag(
            "--host ADDRESS", "to listen on; 0.0.0.0 lets other machines in (127.0.0.1)", default="127.0.0.1"
        ),
        _flag("--port N", "0 for any that is free (8000)", type=int, default=8000),
        _above_zero("--max-body BYTES", "of a request (2000000)", default=2_000_000),
        _above_zero("--max-rows N", "of a request (256)", default=256),
        _above_zero("--max-queue N", "requests that wait for their answers (512)", default=512),
    ],
    "transfer: Score a run on new data sets: zero-shot, and after training on a few rows.": [
        *(_RUN, _EXPERIMENT, _SET, *_TRAINING)
    ],
    "experts: Train an expert per task with Reptile, and a gate that blends them.": [
        *(_EXPERIMENT, _SET, *_TRAINING)
    ],
    "distill: Teach a smaller or shallower model the answers of a run.": [
        *(_RUN, _SET, *_TRAINING),
        _flag("--student ENCODER", "default: a small one; with model.layers, the run's own lowest layers"),
        _path(
            "--unlabelled FILE",
            "more rows to learn from, which need no labels",
            nargs="+",
            action="extend",
            default=[],
        ),
    ],
    "compare: Run strategies or settings with several seeds, and tabulate them.": [
        *(_EXPERIMENT, _SET),
        _repeated("--strategies A,B", "such as proportional,robust,worst-case:phi=1,single-task"),
        _repeated("--vary KEY=A,B", "such as sampler.phi=0,0.5,1; repeat it for all combinations"),
        _above_zero("--seeds N", "from the experiment's seed on (3)", default=3),
        _above_zero("--seconds S", "equal training time, not equal steps"),
        _path("--transfer EXPERIMENT", "transfer every run to these data sets"),
        _above_zero("--jobs N", "runs at once, sharing cores or GPUs (1)", default=1),
        *_TRAINING,
    ],
    "report: Write report.html again.": [
        _path("run RUN", "a finished run, comparison or transfer"),
        _switch("--texts", "show the texts of the mistakes"),
    ],
    "info: Show versions, vector instructions, CUDA, precision and threads.": [],
    "doctor: Test this machine, or under a launcher this cluster, with random weights.": [
        _path(_DS_CONFIG, "test ZeRO with this configuration"),
        _LOCAL_RANK,
        _flag("--only CHECK", "run these checks alone", nargs="+", default=()),
        _above_zero("--wait SECONDS", "for the other ranks to arrive (60)", default=60),
    ],
}


def make_parser() -> Parser:
    parser = Parser(prog="wcacl", description="Fine-tune one text encoder on many tasks.", allow_abbrev=False)
    _LOCAL_RANK(parser)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for heading, flags in _COMMANDS.items():
        name, _, purpose = heading.partition(": ")
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.register("action", None, _Once)
        for flag in (_switch("--json", "print JSON instead of a table"), *flags):
            flag(command)
    return parser
