"""`recipe = "auto"`: settings that follow from the encoder, the data and the hardware."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from wcacl_fast.config import Experiment, TaskConfig
from wcacl_fast.config.tasks import ALIGNED, COMPARING_HEADS, SIAMESE
from wcacl_fast.engine.head_fitting import suited_tasks
from wcacl_fast.engine.start import Start
from wcacl_fast.errors import InputError
from wcacl_fast.hardware import Machine
from wcacl_fast.plan import card
from wcacl_fast.run.folder import RECORD_FORMAT
from wcacl_fast.tasks import InMemory, Task, head_name, resolved
from wcacl_fast.tasks.language import is_english
from wcacl_fast.tasks.settings import labels_pairs, preset_of
from wcacl_fast.tasks.sharing import distinct_shares, shared_rows

log = logging.getLogger(__name__)

# By whether there is a GPU, and whether all texts are English.
_ENCODERS = {
    (False, True): "sentence-transformers/all-MiniLM-L6-v2",
    (False, False): "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    (True, True): "answerdotai/ModernBERT-base",
    (True, False): "FacebookAI/xlm-roberta-base",
}
_E5 = re.compile(r"intfloat/(multilingual-)?e5-(small|base|large)(-v2)?")
_LENGTH_ON_A_CPU = 256
_RATE, _RATE_AT_WIDTH, _HIGHEST_RATE = 2e-4, 384, 5e-4
_HEAD_FACTOR, _GENTLER = 10.0, 4
_EMBEDDINGS_RATE = 0.85**6  # over the top layer's, whatever the depth
_SINCE_FORMAT_3 = ("model.frozen", "model.adapter", "train.precision", "train.calibrate", "task.head_type")
_ROWS_TO_READ_PAIRS_JOINTLY = 2500


class Recipe:
    """Sets the keys that an experiment leaves out, as soon as enough is loaded to decide them.

    Under the paper's recipe it sets none.
    """

    def __init__(
        self,
        experiment: Experiment,
        machine: Machine,
        begun_as: Experiment | None,
        run_format: int = RECORD_FORMAT,
    ) -> None:
        """A run that is resumed keeps the choices that it was `begun_as`, on any hardware.

        The parts of a comparison choose for themselves, but only as the recipe could in `run_format`.
        """
        self._format, self._unknown = run_format, _SINCE_FORMAT_3 if run_format < 3 else ()
        self._decides = experiment.train.recipe == "auto"
        if self._decides and experiment.meta:
            raise InputError('train.recipe = "auto" has no settings for [meta] or experts. Remove the key.')
        self.experiment, self._on_gpu, self._begun_as = experiment, machine.on_gpu, begun_as
        self._machine = machine

    def choose_encoder(self, in_memory: InMemory | None) -> None:
        if self._is_open("model.encoder"):
            tasks = self.experiment.tasks
            other = next((t.name for t in tasks if not is_english(t, (in_memory or {}).get(t.name))), None)
            language = "the texts are English" if other is None else f"task {other!r} does not look English"
            size = "a GPU affords a base-sized one" if self._on_gpu else "a small one suits a CPU"
            self._choose("model.encoder", _ENCODERS[self._on_gpu, other is None], f"{language}, and {size}")
        self._choose("model.pooling", "auto", "as the encoder was trained")
        if self._decides and _E5.fullmatch(self.experiment.model.encoder):
            self._choose_for_tasks("prefix", "query: ", "the encoder was trained with it", lambda _: True)

    def choose_targets(self) -> None:
        if self._decides:
            self._choose_for_tasks("standardise", True, "large losses would drown others", _is_raw_regression)
            self._choose_for_tasks(
                "class_weights", "balanced", "the commonest class alone would score 0", _is_scored_by_matthews
            )

    def choose_length(self, positions: int) -> None:
        """Only long texts pay for a high limit, since nothing is padded."""
        has_passages = any(resolved(task).kind == "qa" for task in self.experiment.tasks)
        if not has_passages and (self._begun_as or not self._on_gpu):
            length = min(_LENGTH_ON_A_CPU, positions)
            self._choose("model.max_length", length, "longer texts are slow on a CPU")

    def choose_what_trains(self, start: Start) -> None:
        inherited = start.inherited(self.experiment) if self._decides else []
        heads = start.heads_of(inherited)
        # A task that borrows an earlier one's head, as some presets do, asks for that to be trained.
        frozen = start.with_own_qa_heads(
            self.experiment.replace(model=self.experiment.model.replace(frozen=True))
        )
        used = (task.head or head_name(task, start.known_heads) for task in frozen.tasks)
        if inherited and heads.isdisjoint(used):
            names = ", ".join(record.config.name for record in inherited)
            self._choose("model.frozen", True, f"so that the earlier tasks answer as before: {names}")
        if self._decides and self.experiment.model.frozen and start.packed:
            self._choose("model.adapter", "lora", "on a frozen encoder, a head alone learns less")

    def with_head_types(self, start: Start, tasks: Sequence[Task]) -> list[Task]:
        """An aligned head takes a linear one's examples, so it can be chosen once they are counted."""
        if not self._decides or "task.head_type" in self._unknown:
            return list(tasks)
        heads = Counter(task.head.name for task in tasks)
        own = {task.name for task in self.experiment.task}  # [glue] has no key for a single task's head
        few = {
            task.name
            for task in tasks
            if task.name in own
            and labels_pairs(task.config)
            and task.train.n_rows < _ROWS_TO_READ_PAIRS_JOINTLY
            and heads[task.head.name] == 1
            and not start.has_trained([task])
        }
        glue = self.experiment.glue
        suited = few if few and start.embeds_sentences else set()
        reason = "the encoder was trained to compare texts, and there are few rows to teach it more"
        head_type = ALIGNED if self._format >= 4 else SIAMESE
        self._choose_for_tasks("head_type", head_type, reason, lambda config: config.name in suited)
        chosen = {own.name: own.head_type for own in self.experiment.task if own.head_type in COMPARING_HEADS}
        self.experiment = self.experiment.replace(glue=glue)  # as its tasks were read
        return [
            replace(task, config=task.config.replace(head_type=chosen[task.name]))
            if task.name in chosen
            else task
            for task in tasks
        ]

    def choose_training(self, start: Start, tasks: Sequence[Task], own_optimizer: bool) -> None:
        """`own_optimizer` says that ds.json names one."""
        if not self._decides:
            return
        can_share = self._is_open("train.share_rows") and not start.has_adapters(self.experiment)
        if can_share and (self._begun_as or shared_rows(tasks)):
            self._choose("train.share_rows", True, "several tasks label the same rows")
        workload = self._workload(start, tasks, self.experiment.train.share_rows)
        rows_a_step = self._choose_batch(workload)
        factor, for_the_rows = card.rate_factor(self._machine, rows_a_step)
        width, depth = start.config.hidden_size, start.config.num_hidden_layers
        rate = min(_RATE * (_RATE_AT_WIDTH / width) ** 1.5 * factor, _HIGHEST_RATE)
        reason, head_factor = f"for AdamW and a width of {width}{for_the_rows}", _HEAD_FACTOR
        compared = sum(len(task.train) for task in tasks if task.config.head_type in COMPARING_HEADS)
        if 2 * compared >= sum(len(task.train) for task in tasks) and self._is_open("train.lr"):
            rate, head_factor = rate / _GENTLER, head_factor * _GENTLER
            reason += ", and low enough to keep what the encoder knows of comparing texts"
        if not own_optimizer:
            self._choose("train.optimizer", "adamw", "it learns faster than Adamax in a short run")
        self._choose("train.lr", float(f"{rate:.1g}"), reason)
        if start.has_layers:
            decay = round(_EMBEDDINGS_RATE ** (1 / depth), 2)
            self._choose("train.layer_decay", decay, f"the lowest of {depth} layers need to change least")
        self._choose("train.head_lr_factor", head_factor, "new heads have most to learn")
        if self._begun_as or suited_tasks(tasks, start):
            self._choose(
                "train.fit_heads", True, "heads that compare texts learn more so than in a few steps"
            )
        self._choose("sampler.strategy", "robust", "it needs no scoring pass, and starves no task")
        if (integers := self._integers(start)) or self._begun_as:
            self._choose("train.precision", integers, "on this CPU it is faster than fp32")
        elif self._on_gpu:
            self._choose("train.precision", *card.precision(self._machine))
        if all(map(self._is_open, ("train.epochs", "train.minutes"))):
            self._choose("train.steps", *card.steps(self._machine, workload, rows_a_step))
        self._choose("train.calibrate", True, "so that probabilities can be trusted")
        if self._is_open("train.keep_best"):
            self._choose("train.eval_every", 0, "the last step is kept, so the dev rows choose nothing")

    def _integers(self, start: Start) -> str | None:
        """The precision of the encoder's products, if floats would be slower."""
        if not start.packed:
            return None
        is_known_in_int8 = start.config.model_type == "bert"  # ModernBERT lost points in it
        if is_known_in_int8 and "int8" in self._machine.faster_integers:
            return "int8"
        return "int16" if self._format >= 4 and "int16" in self._machine.faster_integers else None

    def _workload(self, start: Start, tasks: Sequence[Task], share_rows: bool) -> card.Workload:
        parts = list(zip(tasks, distinct_shares(tasks, share_rows), strict=True))
        rows = sum(len(task.train) * share for task, share in parts)
        length = sum(len(task.train.tokens) * share for task, share in parts) / rows
        return card.Workload(rows, length, len(tasks), 3 * start.flops_per_token)

    def _choose_batch(self, workload: card.Workload) -> int:
        """Returns the rows of a step. One key that is set stands for the whole batch."""
        keys = "train.batch_size", "train.accumulation"
        if (self._on_gpu or self._begun_as) and all(map(self._is_open, keys)):
            values, reason = card.batch(self._machine, workload)
            for key, value in zip(keys, values, strict=True):
                self._choose(key, value, reason)
        return self.experiment.train.batch_size * self.experiment.train.accumulation

    def _choose_for_tasks(
        self, key: str, value: Any, reason: str, suits: Callable[[TaskConfig], bool]
    ) -> None:
        """[glue] has each such key too, for those of its tasks that it suits."""
        experiment = self.experiment
        unset = {task.name: task for task in experiment.tasks if getattr(task, key) is None}
        if self._begun_as:
            values = {task.name: getattr(task, key) for task in self._begun_as.tasks if task.name in unset}
            chosen = {name: own for name, own in values.items() if own is not None}
        elif chosen := {name: value for name, task in unset.items() if suits(task)}:
            log.info("recipe: %s = %r for %s: %s", key, value, ", ".join(chosen), reason)
        tasks = [
            task.replace(**{key: chosen.pop(task.name)}) if task.name in chosen else task
            for task in experiment.task
        ]
        self.experiment = experiment.replace(task=tasks)
        if experiment.glue and chosen:
            self.experiment = self.experiment.replace(
                glue=experiment.glue.replace(**{key: chosen.popitem()[1]})
            )

    def _is_open(self, name: str) -> bool:
        table, key = name.split(".")
        section = getattr(self.experiment, table)
        is_unset = key not in section.model_fields_set or getattr(section, key) is None
        return self._decides and is_unset and name not in self._unknown

    def _choose(self, name: str, value: Any, reason: str) -> None:
        if not self._is_open(name):
            return
        table, key = name.split(".")
        if self._begun_as:
            value = getattr(getattr(self._begun_as, table), key)
        else:
            log.info("recipe: %s = %r: %s", name, value, reason)
        self.experiment = self.experiment.replace(
            **{table: getattr(self.experiment, table).replace(**{key: value})}
        )


def _is_raw_regression(task: TaskConfig) -> bool:
    return bool(task.preset) and not task.head and resolved(task).kind == "regression"


def _is_scored_by_matthews(task: TaskConfig) -> bool:
    """Weights on a borrowed head would move its owner's answers too."""
    preset = preset_of(task)
    return not task.head and list(task.metric or (preset.metrics if preset else ())) == ["matthews"]
