"""The time of each command, on a tiny table and on a large one: python -m bench.commands

The encoder is so small that what shows is the command's own work: importing, reading, scoring and writing.
"""

import argparse
import csv
import json
import os
import shlex
import tempfile
from contextlib import chdir
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from bench.harness import print_table, write_report
from bench.memory import measure, write_encoder, write_table
from bench.server import started
from wcacl_fast.data.sequencer import chunked

TINY_ROWS, CLASSES = 200, 5
SHORT = "--set model.encoder=../encoder --set train.steps=10"
ONNX = "export run --format onnx --out"
COMMANDS = {
    "--help": "--help",
    "info": "info",
    "init": "init rows.csv",
    "check": f"check experiment.toml {SHORT}",
    "train": f"train experiment.toml {SHORT} --out run",
    "report": "report run",
    "predict": "predict run new.csv --out answers.csv",
    "evaluate": "evaluate run --data new.csv",
    "calibrate": "calibrate run --data new.csv",
    "audit": f"audit experiment.toml {SHORT} --out doubts.csv",
    "suggest": "suggest run new.csv --rows 20 --out next.csv",
    "distill": "distill run --student ../encoder --set train.steps=10 --out student",
    "export": f"{ONNX} fp32.onnx",
    "export in int8": f"{ONNX} int8.onnx --quantize int8 --max-loss inf",
    "predict, on that export": "predict int8.onnx new.csv --out exported.csv",
    "compare": f"compare experiment.toml {SHORT} --strategies sqrt,robust --seeds 1 --out compared",
    "transfer": "transfer run experiment.toml --set train.steps=10 --set transfer.repeats=2 --out again",
    "experts": f"experts two.toml {SHORT} --set meta.steps=10 --out experts",
    "doctor": "doctor",
}
TWO_TASKS = "".join(f'[[task]]\nname = "{name}"\ntrain = "{name}.csv"\n' for name in ("rows", "new"))
ROWS_A_REQUEST = 200


def serving(file: Path) -> float:
    """Gives the server's CPU seconds, from its start until it has answered every row of the file."""
    with file.open(newline="") as table:
        texts = [row["text"] for row in csv.DictReader(table)]
    command = ["-m", "wcacl_fast", "serve", "int8.onnx", "--port", 0, "--json"]
    directly = build_opener(ProxyHandler({}))
    with started(command, sorted(os.sched_getaffinity(0))) as (process, url):
        for rows in chunked(texts, ROWS_A_REQUEST):
            with directly.open(f"{url}/predict", json.dumps({"rows": rows}).encode()) as response:
                response.read()
        return sum(process.cpu_times()[:2])


def seconds_on(rows: int, folder: Path) -> dict[str, float]:
    folder.mkdir()
    header, *lines = write_table(folder / "all.csv", 2 * rows, CLASSES).read_text().splitlines(keepends=True)
    for name, half in {"rows.csv": lines[:rows], "new.csv": lines[rows:]}.items():
        (folder / name).write_text("".join([header, *half]))
    (folder / "two.toml").write_text(TWO_TASKS)
    with chdir(folder):
        seconds = {name: measure(*shlex.split(command))["cpu_seconds"] for name, command in COMMANDS.items()}
        return seconds | {"serve, on that export": serving(Path("new.csv"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=50_000, help="of the large table (default: 50000)")
    sizes = TINY_ROWS, parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        os.environ["WCACL_CACHE"] = str(Path(name, "cache"))
        write_encoder(Path(name))
        found = {rows: seconds_on(rows, Path(name, str(rows))) for rows in sizes}
    heads = ["CPU seconds", *(f"{rows:,} rows" for rows in sizes)]
    print_table(heads, ([command, *(found[rows][command] for rows in sizes)] for command in found[TINY_ROWS]))
    print(write_report("commands", {"cpu_seconds_by_rows": found}))


if __name__ == "__main__":
    main()
