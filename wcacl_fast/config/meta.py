"""The tables [meta] and [experts]. The defaults are the second paper's best settings."""

from typing import Annotated, Literal

from pydantic import Field

from wcacl_fast.config.section import Count, Name, Natural, Positive, Section


class MetaConfig(Section):
    algorithm: Literal["reptile", "fomaml", "maml"] = "reptile"
    """Reptile, or MAML of the first or the second order. Those two step along raw gradients, so they need a
    `beta` of the size of an SGD rate; `maml` needs such a `train.lr` too."""
    radius: Positive = 0.01
    """For `maml`: how far the weights are moved to measure a second derivative."""
    steps: Natural = 40
    """Meta-steps. They take the place of `train.steps`."""
    tasks_per_step: Count = 3
    """Drawn with replacement."""
    inner_steps: Count = 4
    """K, the optimiser steps on each drawn task, at first."""
    inner_growth: Positive = 1.025
    """Multiplies K after each meta-step. K is rounded down for use."""
    max_inner_steps: Count = 100
    """K grows no further."""
    reduce: Literal["sum", "mean"] = "sum"
    """How the tasks' updates are combined. The paper sums; Nichol et al. take the mean."""
    beta: Positive = 1.0
    """β, the outer rate, at first."""
    beta_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """Multiplies β after each meta-step. Default: 0.9 with a focus, else 0.99."""
    distribution: Literal["uniform", "proportional", "worst-case"] = "uniform"
    """How tasks are drawn. `worst-case` is the curriculum of `[sampler]`."""
    focus: Name | None = None
    """A task whose chance grows."""
    focus_rate: Annotated[float, Field(ge=1)] = 1.1
    """Multiplies the odds of the focus after each meta-step."""

    @property
    def decay(self) -> float:
        return self.beta_decay or (0.9 if self.focus else 0.99)


class ExpertsConfig(Section):
    keep: Literal["best", "last"] = "best"
    """Each expert is its run's best checkpoint on its own task, the untouched base included, or its last."""
    choose_on: Literal["held-out", "dev"] = "held-out"
    """The rows on which checkpoints, gate and temperature are chosen: a tenth of each training file, or the
    reported rows, as in the paper, which flatters the scores."""
    gate: Literal["task", "blend"] = "task"
    """What the gate learns: to tell which task a row came from, as in the paper, or to give the blend its
    lowest loss on the held-out rows. The table shows both, and this one answers."""
    hidden: Count = 64
    """The gate's hidden units. The paper has 3."""
    temperature: Positive | Literal["fit"] = 1.0
    """Divides the gate's scores. `fit` takes the one that gives the blend its lowest loss."""
