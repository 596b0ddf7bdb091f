"""Which outputs of a model's trained classifier answer a new head's labels."""

from wcacl_fast.data.examples import Head

_YES = ("1", "true", "yes", "pos", "positive", "relevant", "label_1")


def matched_outputs(head: Head, trained: Head) -> dict[int, int | None]:
    """Maps the head's outputs to the trained ones. None stands for a logit of 0, and the rest are new."""
    wanted, given = ([label.casefold() for label in each.labels] for each in (head, trained))
    if head.width == trained.width == 1:
        return {0: 0}
    if head.kind == "regression":
        return {}
    if given == [f"label_{number}" for number in range(trained.width)]:  # `transformers` calls them so
        numbers = [label.removeprefix("label_") for label in given]
        given = numbers if set(numbers) == set(wanted) else given
    shared = set(wanted) & set(given)
    if shared in (set(wanted), set(given)) and (len(shared) > 1 or head.kind == "multilabel"):
        return {wanted.index(label): given.index(label) for label in shared}
    yes = _yes_of(head)
    if yes is not None and trained.width == 1:  # a reranker's score: softmax then gives its sigmoid
        return {yes: 0, 1 - yes: None}
    if yes is not None and (trained_yes := _yes_of(trained)) is not None:
        return {yes: trained_yes, 1 - yes: 1 - trained_yes}
    return {}


def _yes_of(head: Head) -> int | None:
    """Of two classes, the one that says yes."""
    if head.kind != "classification" or head.width != 2:
        return None
    if head.positive is not None:
        return head.positive
    named = [number for number, label in enumerate(head.labels) if label.casefold() in _YES]
    return named[0] if len(named) == 1 and "2" not in head.labels else None
