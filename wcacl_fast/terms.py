"""What the experiment's keys mean to code that has to run without pydantic, which checks them."""

from typing import Any

ERRORS = frozenset({"mae", "rmse"})  # the metrics where lower is better, which are in the labels' own unit
SAN, SIAMESE, ALIGNED = "san", "siamese", "aligned"  # values of `head_type` that need two texts
COMPARING_HEADS = SIAMESE, ALIGNED  # they encode the texts apart


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class TaskTerms:
    """What follows from a task's keys, whether they come from an experiment or from an export."""

    @property
    def tidies(self: Any) -> bool:
        return self.tidy is not False

    @property
    def joins_texts(self: Any) -> bool:
        return len(self.text) > 2 or (len(self.text) == 2 and self.texts == "joined")
