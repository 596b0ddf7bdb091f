"""What keeping copies apart sets aside, on each real data set: python -m bench.copies DATA"""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.harness import print_table, write_report
from bench.loading import TOKENIZER
from wcacl_fast.config import GlueConfig, TaskConfig
from wcacl_fast.data.identity import Identities, RowSet
from wcacl_fast.tasks.loading import Splitting, load_tasks

TRANSFER = {
    "imdb": "IMDB",
    "yelp": "Yelp",
    "sick-e": "SICK",
    "snli": "SNLI",
    "scitail": "SciTail",
    "wikiqa": "WikiQA",
}
TAGGING = {"kind": "tagging", "text": ["tokens"], "label": "tags"}
FIELD = {
    "topics": {"kind": "multilabel"},
    "emotions": {"kind": "multilabel"},
    "slots": TAGGING,
    "entities": TAGGING,
}


def data_sets(data: Path) -> Iterator[TaskConfig]:
    for train in sorted(data.glob("field/*/train.jsonl")):
        name, files = train.parent.name, {"train": str(train), "dev": str(train.with_name("test.jsonl"))}
        yield TaskConfig.model_validate({"name": name} | files | FIELD.get(name, {}))
    glue = GlueConfig(path=str(data / "glue"))
    yield from map(glue.task, glue.tasks)
    for preset, folder in TRANSFER.items():
        yield TaskConfig(name=folder, preset=preset, path=str(data / "transfer" / folder))
    for train in sorted(data.glob("qa/*_train/*")):
        dev = data / "qa" / train.parent.name.replace("_train", "_val") / train.name
        yield TaskConfig(name=train.name, kind="qa", train=str(train), dev=str(dev))


def counts(config: TaskConfig) -> dict[str, int]:
    """Copies are found in the texts, so the tokeniser and the length make no difference."""
    [task] = load_tasks(
        [config.replace(max_length=256)], TOKENIZER, {}, splitting=Splitting(keeps_files=False)
    )
    assert task.copies
    table = task.copies.marked(task.files["train"].examples)
    exact, families = Identities.of(table), Identities.by_families(table)
    firsts = np.unique(exact.inputs, return_index=True)[1]
    _, numbers, sizes = np.unique(families.inputs[firsts], return_inverse=True, return_counts=True)
    scored = RowSet.of(Identities.of(file.examples) for split, file in task.files.items() if split != "train")
    return {
        "rows": table.n_rows,
        "with a near copy": int(np.isin(exact.inputs, exact.inputs[firsts][sizes[numbers] > 1]).sum()),
        "largest family": int(sizes.max()),
        "left out": table.n_rows - task.train.n_rows,
        "of those, exact": int(scored.give_away(exact).sum()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds field/, glue/, transfer/ and qa/")
    logging.disable(logging.WARNING)
    results = {config.name: counts(config) for config in data_sets(parser.parse_args().data)}
    print_table(["", *next(iter(results.values()))], ([name, *row.values()] for name, row in results.items()))
    print(write_report("copies", results))


if __name__ == "__main__":
    main()
