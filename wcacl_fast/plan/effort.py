"""How hard the recipe trains on few rows, where heads are solved first and a few minutes have to do."""

from typing import NamedTuple

from wcacl_fast.plan import card
from wcacl_fast.plan.choice import Choice
from wcacl_fast.plan.reading import heads_to_solve
from wcacl_fast.plan.rules import DataFacts, Facts, is_open
from wcacl_fast.tasks.sharing import distinct_shares
from wcacl_fast.terms import COMPARING_HEADS

FEW_ROWS = 5000  # of all tasks together
ROWS_TO_TEACH_A_TASK = 2500  # with fewer, what an encoder knows already counts for more
LEAST_PASSES = 2
FOLDS = 5
OF_AN_EXACT_STEP = 0.75  # the time of one with a sampled backward pass

_MINUTES = 8  # by the machine's low guess of its speed
_FEW_OF_A_LABEL = 100
_BASE_WIDTH = 768
_LIKE_ROBERTA = "bert", "mpnet", "roberta"
# Passes over the rows, and the least steps.
_FOR_TAGS, _FOR_SENTENCE_ENCODERS, _FOR_OTHERS = (10, 200), (4, 40), (5, 100)
_LEAST_STEPS_IN_FULL = 150


class Effort(NamedTuple):
    steps: Choice[int]
    frozen_layers: int
    affords_folds: bool


def patience(facts: Facts) -> float:
    """Gives the FLOPs that training on few rows may take. Tags get more, since they need the steps."""
    if flops := flops_in_the_minutes(facts):
        return flops / 2  # probing takes time too
    has_tags = any(task.kind == "tagging" for task in facts.settings.tasks)
    return facts.machine.flops_in_an_hour * _MINUTES / 60 * (2 if has_tags else 1)


def is_left_to_the_recipe(facts: Facts) -> bool:
    """Whether the user wants a model, and has not said how long to train it."""
    keys = "train.steps", "train.epochs", "train.minutes", "train.keep_best"
    return _is_plain(facts) and all(is_open(facts.settings, key) or key in facts.reasons for key in keys)


def flops_in_the_minutes(facts: Facts) -> float:
    """Gives 0 unless the user wants the best model that a set time affords."""
    train = facts.settings.train
    minutes = train.minutes if train.minutes and train.is_timed and _is_plain(facts) else 0
    return 60 * minutes * facts.machine.sustained_speed


def suits_sampling(facts: DataFacts) -> bool:
    """It gains only by more steps, and was measured on a CPU, a fresh base-sized RoBERTa and whole texts."""
    load, config, machine = workload(facts), facts.base.encoder.config, facts.machine
    flops = machine.flops_in_an_hour if is_left_to_the_recipe(facts) else flops_in_the_minutes(facts)
    wanted = OF_AN_EXACT_STEP * load.rows_to_train * load.length * load.flops_per_token
    is_alike = config.model_type in _LIKE_ROBERTA and config.hidden_size >= _BASE_WIDTH
    is_unmeasured = machine.on_gpu or facts.base.is_a_run or any(task.kind.per_token for task in facts.tasks)
    is_short = load.rows > FEW_ROWS and 0 < flops < wanted
    return is_short and is_alike and facts.base.encoder.packed and not is_unmeasured


def _is_plain(facts: Facts) -> bool:
    settings = facts.settings
    is_special = settings.meta or settings.experts or settings.model.frozen or settings.train.teacher
    return facts.to_ship and not is_special


def affords_tags_in_full(facts: DataFacts) -> bool:
    """Says whether a few tagged rows can have the steps that all layers need, under random heads.

    A tag may depend on the whole sentence, which a frozen word's state hardly shows. A head that is solved on
    those learns the rows by heart, and leaves the layers little to learn from.
    """
    are_tags = all(task.kind.per_token for task in facts.tasks)
    if facts.base.is_a_run or not (are_tags and _is_plain(facts) and _has_few_rows_for_new_heads(facts)):
        return False
    train = facts.settings.train
    if is_left_to_the_recipe(facts) or flops_in_the_minutes(facts):
        steps = (flops_in_the_minutes(facts) or patience(facts)) / _flops_of_a_step(facts, 0)
    else:
        steps = (
            train.epochs * workload(facts).rows / rows_a_step(facts) if train.steps is None else train.steps
        )
    return steps >= _LEAST_STEPS_IN_FULL


def _has_few_rows_for_new_heads(facts: DataFacts) -> bool:
    tasks = heads_to_solve(facts.tasks, facts.base)
    new = {task.head for task in tasks if task.config.head_type not in COMPARING_HEADS}
    is_suited = all(task.head in new and task.kind.name != "qa" for task in facts.tasks)
    return is_suited and workload(facts).rows <= FEW_ROWS


def _flops_of_a_step(facts: DataFacts, frozen_share: float) -> float:
    return facts.base.flops_per_token * (3 - 2 * frozen_share) * workload(facts).length * rows_a_step(facts)


def for_few_rows(facts: DataFacts) -> Effort | None:
    """None unless every task starts from a solved head on single texts or words, or trains tags in full."""
    tasks, base, load, in_full = facts.tasks, facts.base, workload(facts), affords_tags_in_full(facts)
    if not (is_left_to_the_recipe(facts) and _has_few_rows_for_new_heads(facts)):
        return None
    if not (facts.settings.train.fit_heads or in_full):
        return None

    depth, tags = base.encoder.config.num_hidden_layers, any(task.kind.per_token for task in tasks)
    is_large = base.encoder.config.hidden_size >= _BASE_WIDTH and not facts.machine.on_gpu
    frozen = min(depth // 2 if is_large else depth // 4, depth - 1)
    frozen = 0 if in_full or base.encoder.layer_list() is None else frozen
    knows_sentences = (base.embeds_sentences or base.is_a_run) and not tags
    passes, least = _FOR_TAGS if tags else _FOR_SENTENCE_ENCODERS if knows_sentences else _FOR_OTHERS
    steps_a_pass = load.rows / rows_a_step(facts)
    of_a_step = _flops_of_a_step(facts, frozen / depth)
    wanted, affordable = max(passes * steps_a_pass, least), patience(facts) / of_a_step
    affords_folds = FOLDS * wanted <= affordable / 2

    # Solved heads have most of what a sentence encoder can give. Any two of these make steps a poor bargain.
    has_few_of_a_label = load.rows < _FEW_OF_A_LABEL * sum(task.head.width for task in tasks)
    if knows_sentences and not affords_folds and has_few_of_a_label + is_large + (wanted > affordable) >= 2:
        return Effort(Choice(0, "the heads are solved, and steps would cost much and add little"), 0, True)
    steps = round(min(wanted, max(affordable, LEAST_PASSES * steps_a_pass)))
    reason = f"{steps / steps_a_pass:.2g} passes over {load.rows:,.0f} examples"
    reason += ", from solved heads" * facts.settings.train.fit_heads
    if steps < round(wanted):
        reason += ", and more would take long here: set train.minutes for that"
    return Effort(Choice(steps, reason), frozen, affords_folds)


def workload(facts: DataFacts) -> card.Workload:
    shares = distinct_shares(facts.tasks, facts.settings.train.share_rows)
    parts = list(zip(facts.tasks, shares, strict=True))
    rows = sum(len(task.train) * share for task, share in parts)
    length = sum(len(task.train.tokens) * share for task, share in parts) / rows
    return card.Workload(rows, length, len(facts.tasks), 3 * facts.base.flops_per_token)


def rows_a_step(facts: DataFacts) -> int:
    return facts.settings.train.batch_size * facts.settings.train.accumulation
