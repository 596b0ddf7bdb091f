"""The doctor, a sample of the GPU's tests and its benchmarks, in under ten minutes: python -m bench.gpu

It needs no network, models or data. Every stage is a process with a deadline, and a failure stops no other.
"""

import argparse
import json
import math
import os
import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from bench.harness import RESULTS, print_table, write_report
from bench.sampled_tests import CUT_SHORT, outcomes_in
from bench.stages import FAILED, OUT_OF_TIME, PASSED, Stage, run_side_by_side
from bench.throughput import COMPILED_TRAINER, OURS, TRAINER

_CORES_FOR_TESTS, _MOST_TEST_PROCESSES = 4, 4  # the former for each process, which mostly compiles
# In two processes, since each mostly compiles. Its check of speed would mean nothing beside the others.
_DOCTORS = {"doctor-kernels": ["kernels"], "doctor": ["versions", "wheel", "ranks", "graphs", "zero"]}
# Shares of the time, as seconds out of about 570. What a phase leaves goes to the next.
_TO_SET_UP, _TO_CHECK, _FOR_KERNELS = 40, 220, 20
_TO_MEASURE = {OURS: 50, TRAINER: 35, COMPILED_TRAINER: 60}


class Phase(NamedTuple):
    share: float
    stages: list[Stage]  # they run side by side


def phases_of(cases: list[str], work: Path, tiny: bool, everything: bool) -> list[Phase]:
    """A benchmark has the machine to itself. Its kernels are compiled beside the checks, and then cached."""

    def throughput(name: str, command: str, *arguments: str) -> Stage:
        return Stage(name, ["bench.throughput", command, work, *arguments, *["--tiny"] * tiny])

    doctors = [
        Stage(name, ["wcacl_fast", "doctor", "--json", "--only", *checks], output=work / f"{name}.json")
        for name, checks in _DOCTORS.items()
    ]
    compiling = [
        throughput(f"compile-{case}-{name}", name, case, "--compile-only")
        for case in cases
        for name in ([COMPILED_TRAINER] if tiny else [OURS, COMPILED_TRAINER])
    ]
    phases = [
        Phase(_TO_SET_UP, [throughput("set-up", "set-up", *cases)]),
        Phase(_TO_CHECK, [*doctors, *_tests(work, tiny), *compiling]),
        *(
            Phase(share, [throughput(f"{case}-{name}", name, case)])
            for case in cases
            for name, share in _TO_MEASURE.items()
        ),
    ]
    others = {"qa_kernels": ["--no-compile"]}
    if everything:
        others = {"qa_kernels": [], "kernels": [], "training": ["--synthetic"], "breakdown": ["--synthetic"]}
    last = [Phase(_FOR_KERNELS, [Stage(name, [f"bench.{name}", *flags])]) for name, flags in others.items()]
    return phases if tiny else phases + last


def _tests(work: Path, tiny: bool) -> list[Stage]:
    def stage(name: str, *arguments: str) -> Stage:
        command = ["pytest", "-p", "bench.sampled_tests", f"--record={work / name}.jsonl", *arguments]
        return Stage(name, command, {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"})

    if tiny:
        return [stage("tests", "tests/ops/test_reptile.py", "-k", "meta_step")]
    count = min(max(len(os.sched_getaffinity(0)) // _CORES_FOR_TESTS, 1), _MOST_TEST_PROCESSES)
    shares = [
        stage(f"tests-{k}", "-mgpu", f"--share={k}/{count}", "tests/gpu", "tests/ops") for k in range(count)
    ]
    return shares + [stage("tests-zero", "-mgpu", "tests/distributed")] * bool(find_spec("deepspeed"))


def run(phases: list[Phase], seconds: float, logs: Path) -> dict[str, dict]:
    deadline, total, outcomes = time.monotonic(), sum(phase.share for phase in phases), {}
    for share, stages in phases:
        deadline += seconds * share / total
        print("Running", ", ".join(stage.name for stage in stages), file=sys.stderr)
        outcomes |= run_side_by_side(stages, deadline, logs)
    return outcomes


def results_of(outcomes: dict[str, dict], cases: list[str], work: Path) -> dict[str, Any]:
    stages, tests = dict(outcomes), {}
    for name, outcome in outcomes.items():
        tests |= (recorded := outcomes_in(work / f"{name}.jsonl"))
        if FAILED in recorded.values():
            stages[name] = outcome | {"status": FAILED}
        elif PASSED in recorded.values() and outcome["status"] == OUT_OF_TIME:  # as a sample is meant to end
            stages[name] = outcome | {"status": PASSED}
    throughput = {case: _throughput(case, work) for case in cases}
    for case, found in throughput.items():
        if found["contenders"].get(OURS, {}).get("fast_paths_that_failed"):
            stages[f"{case}-{OURS}"] = outcomes[f"{case}-{OURS}"] | {"status": FAILED}
    return {
        "stages": stages,
        "doctor": [check for name in _DOCTORS for check in _read(work / f"{name}.json").get("checks", [])],
        "tests": Counter(tests.values()),
        "tests_to_look_at": {
            test: outcome for test, outcome in tests.items() if outcome in (FAILED, CUT_SHORT)
        },
        "throughput": throughput,
    }


def _throughput(case: str, work: Path) -> dict[str, Any]:
    """The ratio is to the faster Trainer, and so is unknown unless both have run."""
    contenders = {name: found for name in _TO_MEASURE if (found := _read(work / f"{case}-{name}.json"))}
    rates, ratio = {name: found["tokens_per_second"]["median"] for name, found in contenders.items()}, None
    if len(rates) == len(_TO_MEASURE):
        ratio = rates[OURS] / max(rates[TRAINER], rates[COMPILED_TRAINER])
    return {"recipe": _read(work / f"{case}.json"), "contenders": contenders, "against_trainer": ratio}


def _read(path: Path) -> dict[str, Any]:
    """Empty if its stage ended too early."""
    try:
        return json.loads(path.read_text())
    except (FileNotFoundError, json.JSONDecodeError):
        return {}


def show(results: dict[str, Any]) -> None:
    print_table(
        ["stage", "status", "seconds"], ([name, *each.values()] for name, each in results["stages"].items())
    )
    for check in results["doctor"]:
        print(f"Doctor, {check['name']}: {PASSED if check['ok'] else check['detail']}")
    print(
        "Tests:", ", ".join(f"{count} {outcome}" for outcome, count in results["tests"].items()) or "none ran"
    )
    for test, outcome in results["tests_to_look_at"].items():
        print(f"  {outcome}: {test}")
    rows = [
        [
            f"{case}, {name}",
            f"{figures['tokens_per_second']['median']:,.0f}",
            "" if figures["busy_share"] is None else f"{figures['busy_share']:.0%}",
            (name == OURS and found["against_trainer"]) or "",
        ]
        for case, found in results["throughput"].items()
        for name, figures in found["contenders"].items()
    ]
    print_table(["training", "tokens/s", "busy", "× the faster Trainer"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=RESULTS / "gpu", help="for the results and the logs")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=float, default=9.5, help="for all stages together (default: 9.5)")
    length.add_argument(
        "--all", action="store_true", help="every test and every benchmark, with no time limit"
    )
    parser.add_argument("--tiny", action="store_true", help="try this command on toys, with or without a GPU")
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() or arguments.tiny):
        sys.exit("PyTorch sees no GPU. `wcacl doctor` says why, and --tiny tries this command without one.")

    out, cases = arguments.out.resolve(), ["modernbert"] if arguments.tiny else ["modernbert", "bert"]
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as folder:
        os.environ.update(HF_HUB_OFFLINE="1", WCACL_CACHE=f"{folder}/tokens", WCACL_RESULTS=str(out))
        phases = phases_of(cases, Path(folder), arguments.tiny, arguments.all)
        outcomes = run(phases, math.inf if arguments.all else 60 * arguments.minutes, out)
        results = results_of(outcomes, cases, Path(folder))
    show(results)
    print(write_report("gpu", results, out))
    if failed := [name for name, outcome in results["stages"].items() if outcome["status"] != PASSED]:
        sys.exit(
            f"Not passed: {', '.join(failed)}. Their logs are in {out}. One that was out of time may do on a "
            "second run, which finds what has been compiled, or with more --minutes."
        )


if __name__ == "__main__":
    main()
