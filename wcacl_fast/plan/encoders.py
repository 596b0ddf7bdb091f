"""Which encoder the recipe takes: by the language, the machine and the time, and for few rows by probes.

A probe solves a head on a frozen encoder, and measures the share of the loss that it removes out of fold.
"""

from typing import NamedTuple

from wcacl_fast.kinds.settings import labels_one_text, resolved
from wcacl_fast.plan import effort, minutes
from wcacl_fast.plan.choice import Choice
from wcacl_fast.plan.rules import Facts

SMALL_ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
_SMALL_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_LARGER_ENGLISH = "sentence-transformers/all-mpnet-base-v2"

_FOREIGN = 0.08  # of a task's texts. English ones that are mistaken for others are about 3% of tweets
_NOTHING_LEFT = 0.95  # of the loss
_WORTH_THE_SIZE = 0.05  # of the loss that the small encoder leaves
_BASE_SIZED = minutes.FULL_DEPTH * minutes.LAYER_FLOPS  # FLOPs of a token's forward pass


class Candidates(NamedTuple):
    small: str  # a sentence encoder, and the yardstick
    general: str | None  # a base-sized language model, which knows tone and case but has to be trained
    larger: str | None  # a base-sized sentence encoder


# By whether there is a GPU, and whether the texts are English.
_CANDIDATES = {
    (False, True): Candidates(SMALL_ENGLISH, "FacebookAI/roberta-base", _LARGER_ENGLISH),
    (False, False): Candidates(_SMALL_MULTILINGUAL, None, None),
    (True, True): Candidates(SMALL_ENGLISH, "answerdotai/ModernBERT-base", _LARGER_ENGLISH),
    (True, False): Candidates(_SMALL_MULTILINGUAL, "FacebookAI/xlm-roberta-base", None),
}


def candidates(facts: Facts) -> Candidates:
    return _CANDIDATES[facts.machine.on_gpu, _foreign_task(facts) is None]


def worth_probing(facts: Facts) -> list[str]:
    """Lists the candidates that this machine affords for these tasks, in order, if there is a choice."""
    settings, surveys = facts.settings, facts.surveys.values()
    tasks = list(map(resolved, settings.tasks))
    if not (
        (effort.is_left_to_the_recipe(facts) or effort.flops_in_the_minutes(facts))
        and settings.model.pretrained
        and "pooling" not in settings.model.model_fields_set
        and all(not task.preset and (labels_one_text(task) or task.kind == "tagging") for task in tasks)
        and 0 < sum(each.texts for each in surveys) <= effort.FEW_ROWS
    ):
        return []
    small, general, larger = candidates(facts)
    forward, patience = _BASE_SIZED * sum(each.tokens for each in surveys), effort.patience(facts)
    rivals = [general] * (effort.LEAST_PASSES * 2 * forward <= patience)  # with half of its layers frozen
    rivals += [larger] * (forward <= patience and all(map(labels_one_text, tasks)))
    return [small, *filter(None, rivals)] if any(rivals) else []


def for_the_minutes(facts: Facts) -> str | None:
    """Names the language model if the time affords it on a CPU, and no probes are to decide."""
    is_open = not (facts.machine.on_gpu or worth_probing(facts))
    return candidates(facts).general if is_open and minutes.suits_a_language_model(facts) else None


def is_settled(facts: Facts) -> bool:
    """Says whether the probes so far make further ones, and their downloads, needless."""
    small = facts.probes[candidates(facts).small]
    return small is None or small >= _NOTHING_LEFT or _general_leads(facts)


def best(facts: Facts) -> Choice:
    small, general, larger = candidates(facts)
    language = "the texts are English"
    if task := _foreign_task(facts):
        language = f"{facts.surveys[task].foreign:.0%} of the texts of task {task!r} are not English"
    probes = {name: share for name, share in facts.probes.items() if share is not None}
    if len(probes) < 2 and facts.machine.on_gpu:
        return Choice(general, f"{language}, and a GPU affords a base-sized one")
    if not facts.probes and for_the_minutes(facts):
        return Choice(general, f"{language}, and train.minutes afford a language model at this CPU's speed")
    if small not in probes:
        return Choice(small, f"{language}, and a small one suits a CPU")
    figures = ", ".join(f"{share:.0%} with {name.rpartition('/')[2]}" for name, share in probes.items())
    found = f"{language}, and a solved head removes this much of the loss: {figures}"
    if _general_leads(facts):
        return Choice(general, f"{found}. Where a language model leads frozen, it gains most from training")
    if larger in probes and probes[larger] - probes[small] >= _WORTH_THE_SIZE * (1 - probes[small]):
        return Choice(larger, found)
    return Choice(small, f"{found}. No larger one is worth its time")


def _general_leads(facts: Facts) -> bool:
    small, general, _ = (facts.probes.get(name or "") for name in candidates(facts))
    noise = sum(each.texts for each in facts.surveys.values()) ** -0.5 if facts.surveys else 0
    return small is not None and general is not None and general >= max(small, 0) + noise


def _foreign_task(facts: Facts) -> str | None:
    return next((name for name, survey in facts.surveys.items() if survey.foreign >= _FOREIGN), None)
