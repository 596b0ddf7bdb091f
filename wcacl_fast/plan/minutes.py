"""What fits into `train.minutes`: how much of a language model, how much of it trains, and the rows to score.

The lower half of a base-sized encoder learns more than all of a small one, once it gets a few hundred steps.
"""

from wcacl_fast.kinds.settings import labels_pairs, resolved
from wcacl_fast.plan import effort
from wcacl_fast.plan.choice import Choice
from wcacl_fast.plan.rules import DataFacts, Facts
from wcacl_fast.terms import COMPARING_HEADS

FULL_DEPTH, _LEAST_DEPTH = 12, 6
LAYER_FLOPS = 24 * 768**2  # of a token's forward pass through a base-sized layer

_ROWS_TO_LEARN, _PASSES, _LEAST_ROWS_TO_LEARN = 600 * 32, 4, 100 * 32
_ENOUGH_DEPTH = 4  # the least depth then gets two thirds of those rows
_AMPLE = 3  # times those rows
_FROZEN = 1 / 3  # of the layers
_FOR_SCORING, _LEAST_SCORED = 0.1, 500  # of the time, and rows a task
_ANSWERS_SLOWER = 3  # on a CPU, in fp32, than the fastest precision trains


def suits_a_language_model(facts: Facts) -> bool:
    """A sentence encoder is ahead on few rows of each task, and under heads that compare its vectors."""
    compares = any(task.head_type in COMPARING_HEADS for task in facts.settings.tasks)
    if compares or not (
        effort.flops_in_the_minutes(facts) and facts.surveys and facts.settings.model.pretrained
    ):
        return False
    has_rows = _size(facts)[0] >= effort.ROWS_TO_TEACH_A_TASK * len(facts.surveys)
    return has_rows and _affordable_depth(facts) >= _ENOUGH_DEPTH


def depth(facts: Facts) -> Choice[int] | None:
    if (layers := max(int(_affordable_depth(facts)), _LEAST_DEPTH)) >= FULL_DEPTH:
        return None
    return Choice(layers, "at this CPU's speed, more would leave too few steps in train.minutes")


def frozen_layers(facts: DataFacts) -> Choice[int] | None:
    load, flops = effort.workload(facts), effort.flops_in_the_minutes(facts)
    frozen = int(_FROZEN * facts.base.encoder.config.num_hidden_layers)
    is_short = 0 < flops < _AMPLE * _ROWS_TO_LEARN * load.length * load.flops_per_token
    if not (frozen and is_short and facts.settings.model.pretrained):
        return None
    return Choice(frozen, "they have least to learn, and more steps then fit into train.minutes")


def rows_to_score(facts: DataFacts) -> Choice[int] | None:
    sizes = [
        (sum(split.n_rows for split in splits), sum(len(split.tokens) for split in splits))
        for task in facts.tasks
        if (splits := [split for split in task.dev.values() if split.n_rows])
    ]
    if not (sizes and (flops := effort.flops_in_the_minutes(facts))):
        return None
    of_a_token = facts.base.flops_per_token * (1 if facts.machine.on_gpu else _ANSWERS_SLOWER)
    of_a_row_each = of_a_token * sum(tokens / rows for rows, tokens in sizes)
    most = max(int(_FOR_SCORING * flops / of_a_row_each), _LEAST_SCORED)
    if most >= max(rows for rows, _ in sizes):
        return None
    return Choice(most, "scoring all dev rows would take too much of train.minutes")


def _affordable_depth(facts: Facts) -> float:
    rows, length = _size(facts)
    trained = min(max(_PASSES * rows, _LEAST_ROWS_TO_LEARN), _ROWS_TO_LEARN)
    return effort.flops_in_the_minutes(facts) / (trained * length * LAYER_FLOPS * (3 - 2 * _FROZEN))


def _size(facts: Facts) -> tuple[float, float]:
    """Gives the rows of all tasks, and their mean tokens."""
    rows = tokens = 0.0
    for task in map(resolved, facts.settings.tasks):
        found = facts.surveys[task.name]
        in_the_file = max(found.texts / (2 if labels_pairs(task) else 1), 1)
        rows += (used := min(in_the_file, task.max_rows or in_the_file))
        tokens += used * max(found.tokens / in_the_file, 1)
    return rows, tokens / rows
