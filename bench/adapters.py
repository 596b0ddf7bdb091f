"""What adapters cost in a step whose one pass mixes all eight tasks: python -m bench.adapters data/glue"""

import argparse
from collections.abc import Callable

from bench import cases
from bench.harness import interleave, print_table, spread, use_our_malloc_settings, write_report
from bench.workload import Workload
from wcacl_fast.batching.packing import Item
from wcacl_fast.config import ModelConfig, TrainConfig
from wcacl_fast.model.adapters import ADAPTER_TYPES
from wcacl_fast.model.parameters import freeze
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.feeder import Feeder
from wcacl_fast.training.ranks import single

ROWS_PER_TASK = 4
PLAIN = "no adapter"
MODELS = {
    PLAIN: ModelConfig(),
    "LoRA": ModelConfig(adapter="lora"),
    "LoRA, frozen": ModelConfig(adapter="lora", frozen=True),
    "PALs": ModelConfig(adapter="pals"),
}


def stepper(workload: Workload, model: ModelConfig) -> Callable[[], None]:
    train, tasks = TrainConfig(optimizer="adamw", precision=workload.precision), workload.tasks
    design = model.adapter and ADAPTER_TYPES[model.adapter].design_for(model, workload.config.hidden_size)
    network = workload.pretrained().network([task.head for task in tasks], adapter=design)
    backend = PlainBackend(freeze(network, train, *[network.encoder] * model.frozen), train, single())
    feeder = Feeder(backend, max_tokens=10**6)
    batches = [
        [Item(task.train, row, int(task.train.lengths[row]), head) for row in range(ROWS_PER_TASK)]
        for head, task in enumerate(tasks)
    ]

    def step() -> None:
        feeder.fetch([feeder.learn(batches, seed=0, step=0)])
        backend.step(1e-5)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases.add_arguments(parser)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    use_our_malloc_settings()
    for case in arguments.cases:
        workload = cases.workload_of(case, arguments)
        seconds = interleave(
            {name: stepper(workload, model) for name, model in MODELS.items()}, arguments.repeats
        )
        results = {
            name: {
                "seconds": spread(own),
                "speed": spread([a / b for a, b in zip(seconds[PLAIN], own, strict=True)]),
            }
            for name, own in seconds.items()
        }
        rows = [[name, own["seconds"]["median"], *own["speed"].values()] for name, own in results.items()]
        print_table([case, "seconds a step", "× no adapter", "least", "most"], rows)
        write_report(
            cases.report_name("adapters", case, arguments), {"precision": workload.precision} | results
        )


if __name__ == "__main__":
    main()
