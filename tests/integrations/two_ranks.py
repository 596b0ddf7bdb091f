"""What test_two_ranks.py launches. Each rank writes down what it has trained on."""

import json
import sys
from pathlib import Path

import torch.distributed as dist
from group import process_group
from hosts import HOSTS, STRATEGIES, tasks

from wcacl_fast.errors import InputError
from wcacl_fast.integrations import CurriculumLoader


def main(folder):
    found = {}
    try:
        next(iter(CurriculumLoader(tasks(), strategy="uniform", batch_size=4, seed=dist.get_rank())))
    except InputError as error:
        found["different seeds"] = str(error)

    for name, host in HOSTS.items():
        settings = {"devices": 2, "strategy": "ddp"} if name == "lightning" else {}
        for strategy, options in STRATEGIES.items():
            runs = []
            for resume in (False, True):
                (place := folder / name / strategy).mkdir(parents=True, exist_ok=True)
                run = host(
                    tasks(strategy == "reuse"), place, options, accumulation=2, resume=resume, **settings
                )
                runs.append({"rows": run.rows, "state": run.loader.state_dict()})
                dist.barrier()
            found[f"{name} {strategy}"] = runs

    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(found))


with process_group():
    main(Path(sys.argv[1]))
