"""The automatic recipe beside the tuned Trainer, one contender at a time. `bench.gpu` runs these commands.

The encoders have random weights. The texts are random words, as many as in GLUE's rows but at most 128.
"""

import argparse
import json
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity
from transformers import AutoConfig, BertTokenizer

from bench.cases import CASES
from bench.harness import spread, use_our_malloc_settings
from bench.peers import StepDone, long_run, tuned_trainer
from bench.workload import BATCHES_PER_GROUP, GLUE_LIKE, Script, Workload, lengths_like_glue
from wcacl_fast.config import Experiment
from wcacl_fast.fitting import make_plan, trainer_for
from wcacl_fast.ops import dispatch
from wcacl_fast.ops.attention.cudnn import without_cudnn
from wcacl_fast.training.ranks import join, single

OURS, TRAINER, COMPILED_TRAINER = "ours", "trainer", "compiled-trainer"

_DS_CONFIG = Path(__file__).parents[1] / "ds.json"
_ROWS, _TINY_ROWS = (
    25_000,
    40,
)  # a task. With fewer, the recipe would keep its steps small for the data's sake
_LONGEST = 128
_TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 24}
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_WORDS = np.array([f"w{number}" for number in range(30_000)], dtype=object)
_CHOICES = {"batch_size", "accumulation", "precision"}
_WARM_UP_TURNS, _TIMED_TURNS = 2, 3  # and one more under the profiler


def set_up(folder: Path, cases: list[str], tiny: bool) -> None:
    """Writes the texts and the encoders, and has the recipe choose once for all contenders."""
    random = np.random.default_rng(0)
    for task in GLUE_LIKE:
        words = lengths_like_glue(task, _TINY_ROWS if tiny else _ROWS, random).clip(max=_LONGEST) - 2
        texts = np.split(_WORDS[random.integers(len(_WORDS), size=words.sum())], words.cumsum()[:-1])
        rows = (f"{' '.join(text)},{random.integers(2)}\n" for text in texts)
        (folder / f"{task}.csv").write_text("text,label\n" + "".join(rows))
    tokenizer = BertTokenizer(vocab={word: id_ for id_, word in enumerate([*_SPECIAL_TOKENS, *_WORDS])})
    for case in cases:
        CASES[case].shape(**_TINY if tiny else {}).save_pretrained(folder / case)
        tokenizer.save_pretrained(folder / case)
        train = make_plan(_experiment(folder, case, {}), single()).settings.train
        (folder / f"{case}.json").write_text(train.model_dump_json(include=_CHOICES))


def _experiment(folder: Path, case: str, choices: dict) -> Experiment:
    return Experiment(
        model={"encoder": str(folder / case), "pretrained": False, "max_length": _LONGEST},
        train={"recipe": "auto"} | choices,
        task=[{"name": task, "train": str(folder / f"{task}.csv")} for task in GLUE_LIKE],
    )


def ours(experiment: Experiment, steps: int, step_done: StepDone) -> dict[str, object]:
    """As `deepspeed wcacl_fast/train.py` trains on one rank, or without DeepSpeed as `wcacl train` does."""
    ds_config = _DS_CONFIG if find_spec("deepspeed") else None
    with join(deepspeed=bool(ds_config)) as ranks:
        loop = trainer_for(make_plan(experiment, ranks, ds_config), ranks).loop
        for _ in range(steps):
            before = loop.total("tokens")
            loop.advance()
            step_done(loop.total("tokens") - before)
        loop.settle()  # which raises if it has diverged
    return {
        "under_zero": bool(ds_config),
        "graphs": len(getattr(loop.backend, "graphs", None) or ()),
        "startup_seconds": loop.backend.startup_seconds,
        "fast_paths_that_failed": dict(dispatch.failures()),
    }


def trainer(
    experiment: Experiment, steps: int, step_done: StepDone, backend: str | None = None
) -> dict[str, object]:
    """It repeats one group of batches, so that the warm-up has met every shape."""
    train, config = experiment.train, AutoConfig.from_pretrained(experiment.model.encoder)
    script = Script(train.batch_size, train.accumulation, train.accumulation, train.accumulation)
    workload = Workload(list(make_plan(experiment, single()).tasks), config, None, train.precision, script)
    group = long_run(workload)[:BATCHES_PER_GROUP]
    # The compiler tunes to the first batch, so that is one of middling length.
    batches = [group[(step + len(group) // 2) % len(group)] for step in range(steps)]
    with without_cudnn():
        tuned_trainer(workload, steps, step_done, batches, backend)
    return {}


def measure(contender: Callable[[int, StepDone], dict], turn: int) -> dict[str, object]:
    """`turn` is a number of steps. The host waits for the device only between turns."""
    on_gpu = torch.cuda.is_available()
    profiler = torch.profiler.profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])
    tokens, seconds, started = [], [], time.perf_counter()

    def step_done(amount: int) -> None:
        nonlocal started
        tokens.append(amount)
        if len(tokens) % turn == 0:
            if on_gpu:
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
            print(f"turn {len(seconds)}: {sum(tokens[-turn:]):,} tokens in {seconds[-1]:.2f} s")
            if len(seconds) == _WARM_UP_TURNS + _TIMED_TURNS:
                profiler.start()
            elif len(seconds) > _WARM_UP_TURNS + _TIMED_TURNS:
                profiler.stop()
            started = time.perf_counter()

    facts = contender((_WARM_UP_TURNS + _TIMED_TURNS + 1) * turn, step_done)
    device = DeviceType.CUDA if on_gpu else DeviceType.CPU
    events = profiler.profiler.kineto_results.events()  # `profiler.events()` would take many seconds
    spans = [
        (e.start_ns(), e.end_ns()) for e in events if e.device_type() == device and not e.is_user_annotation()
    ]
    rates = np.reshape(tokens, (-1, turn)).sum(1) / seconds
    return facts | {
        "tokens_per_second": spread(rates[_WARM_UP_TURNS:-1].tolist()),
        "tokens_per_step": float(np.mean(tokens)),
        "busy_share": covered(spans) / 1e9 / seconds[-1] if spans else None,  # a driver may forbid profiling
        "peak_bytes": torch.cuda.max_memory_reserved() if on_gpu else None,
    }


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """The length of their union: kernels on different streams overlap."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["set-up", OURS, TRAINER, COMPILED_TRAINER])
    parser.add_argument("folder", type=Path, help="for the texts, the encoders and the figures")
    parser.add_argument("cases", nargs="+", choices=list(CASES))
    parser.add_argument(
        "--compile-only", action="store_true", help="take two steps, to fill the compiler's cache"
    )
    parser.add_argument("--tiny", action="store_true", help="a toy encoder and a few steps")
    arguments = parser.parse_args()
    # Trainer would spread its batches over every GPU that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    use_our_malloc_settings()
    folder, name = arguments.folder, arguments.command
    if name == "set-up":
        return set_up(folder, arguments.cases, arguments.tiny)
    compiled = partial(trainer, backend="eager" if arguments.tiny else "inductor")
    for case in arguments.cases:
        choices = json.loads((folder / f"{case}.json").read_text())
        run = {OURS: ours, TRAINER: trainer, COMPILED_TRAINER: compiled}[name]
        contender = partial(run, _experiment(folder, case, choices))
        if arguments.compile_only:
            contender(2, lambda _: None)
        else:
            figures = measure(contender, turn=1 if arguments.tiny else BATCHES_PER_GROUP)
            (folder / f"{case}-{name}.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
