"""What a student keeps, and what unlabelled rows add: python -m bench.teaching student data/field/banking RUN

`student` distils a run of a field problem, and `experts` a run of experts. `unlabelled` trains a field
problem with and without its unlabelled rows. Each result is added to bench/results/teaching.jsonl.
"""

import argparse
import logging
import tempfile
from pathlib import Path
from statistics import fmean

from bench.harness import add_to_log, use_our_malloc_settings, without_folders
from bench.problems import Problem, score
from wcacl_fast import api
from wcacl_fast.workflows.init import Hints, init


def test_score(run: api.Run, folder: Path) -> float:
    problem, expected = Problem.read(folder)
    if problem.kind == "tagging":
        answers = [answer["tags"] for answer in run.predict([{"tokens": list(row)} for row in problem.test])]
    else:
        answers = [answer["prediction"] for answer in run.predict([row[0] for row in problem.test])]
    return score(problem.kind, expected, answers)


def described(run: api.Run) -> dict:
    encoder = api.load_experiment(run.path / "experiment.toml").model.encoder
    return {"encoder": without_folders(encoder), "steps": run.results["train"]["steps"]}


def speed_up(student: api.Run) -> float:
    speeds = [task["rows_per_second"] for task in student.results["teacher"]["tasks"].values()]
    return fmean(each["student"] / each["teacher"] for each in speeds)


def student(arguments: argparse.Namespace, out: Path) -> dict:
    teacher, folder = api.load_run(arguments.run), arguments.folder
    files = list(folder.glob("unlabelled.jsonl"))
    taught = teacher.distill(out, student=arguments.student, unlabelled=files, overrides=arguments.set)
    (compared,) = taught.results["teacher"]["tasks"].values()
    return {
        "problem": folder.name,
        "has_unlabelled": bool(files),
        "teacher": described(teacher) | {"score": arguments.teacher_score or test_score(teacher, folder)},
        "student": described(taught) | {"score": test_score(taught, folder)},
        "agreement": compared.get("agreement"),
        "speed_up": speed_up(taught),
    }


def experts(arguments: argparse.Namespace, out: Path) -> dict:
    teacher = api.load_run(arguments.run)
    taught = teacher.distill(out, student=arguments.student or arguments.run, overrides=arguments.set)
    base, blend = (teacher.results["systems"][name]["average"] for name in ("base", "soft"))
    scores = {"base": base, "blend": blend, "student": taught.results["average"]}
    return scores | {"gain_kept": (scores["student"] - base) / (blend - base), "speed_up": speed_up(taught)}


def unlabelled(arguments: argparse.Namespace, out: Path) -> dict:
    folder, entry = arguments.folder, {"problem": arguments.folder.name}
    out.mkdir(parents=True, exist_ok=True)
    init([folder / "train.jsonl"], out / "init.toml", Hints())
    for name, more in {"without": [], "with": [f"task.0.unlabelled={folder / 'unlabelled.jsonl'}"]}.items():
        run = api.train(api.load_experiment(out / "init.toml", [*arguments.set, *more]), out / name)
        entry[name] = described(run) | {"score": test_score(run, folder), "printed": run.results["average"]}
    return entry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    for measure, paths in {student: ["folder", "run"], experts: ["run"], unlabelled: ["folder"]}.items():
        command = commands.add_parser(measure.__name__)
        command.set_defaults(measure=measure)
        for path in paths:
            command.add_argument(path, type=Path)
        command.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
        command.add_argument("--keep", type=Path, metavar="DIR", help="for the new runs")
        if "run" in paths:
            command.add_argument(
                "--student", help="default: MiniLM, or the encoder that the experts began as"
            )
        if measure is student:
            command.add_argument("--teacher-score", type=float, help="on the test rows, from bench.field")
    arguments = parser.parse_args()
    use_our_malloc_settings()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("wcacl_fast").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as temporary:
        entry = arguments.measure(arguments, arguments.keep or Path(temporary))
    add_to_log("teaching", {"measure": arguments.measure.__name__} | entry)
    print(entry)


if __name__ == "__main__":
    main()
