"""The table [sampler]."""

from typing import Annotated, Literal

from pydantic import Field

from wcacl_fast.config.section import Count, Fraction, Name, NonNegative, Section


class SamplerConfig(Section):
    strategy: Literal[
        "worst-case",
        "robust",
        "uniform",
        "proportional",
        "sqrt",
        "annealed",
        "fixed",
        "exp3s",
        "counterfactual",
    ] = "worst-case"
    """How the next task is chosen. Each key below says which strategy it is for."""
    phi: Fraction = 0.5
    """For `worst-case`: the chance of taking the worst task, rather than drawing one in proportion to its
    loss."""
    phi_step: Fraction = 0.0
    """For `worst-case`: added to `phi` after each epoch. The paper anneals with `phi = 0` and `phi_step =
    0.15`."""
    gamma: Annotated[float, Field(gt=0, le=1)] = 0.001
    """For `worst-case`: the bandit's exploration and learning rate."""
    draws: Annotated[int, Field(ge=1, le=10_000_000)] | None = None
    """For `worst-case`: batches that the bandit proposes per round. Default: twice the number of tasks."""
    capacity: Annotated[int, Field(ge=1, le=50_000_000)] = 50
    """For `worst-case`: the most batches in a task's queue."""
    scoring: Literal["fresh", "reuse"] = "fresh"
    """For `worst-case`: `fresh` scores every proposed batch, and `reuse` takes its task's recent training
    loss instead."""
    reuse_rate: Annotated[float, Field(gt=0, le=1)] = 0.1
    """For `worst-case`: the rate of the moving average behind `reuse`."""
    max_boost: Annotated[float, Field(ge=1)] = 3.0
    """For `robust`: a small task's base share is at most this many times its share of the rows."""
    patience: Count = 300
    """For `robust`: how many batches a task may stay no better than guessing, before its share is cut."""
    alpha: Fraction = 0.5
    """For `sqrt`: a task's chance is in proportion to its rows to this power."""
    probabilities: dict[str, NonNegative] | None = None
    """For `fixed`: every task's chance, by name. They are divided by their sum."""
    eta: Fraction = 0.001
    """For `exp3s`: the bandit's learning rate."""
    epsilon: Fraction = 0.05
    """For `exp3s`: the part of the batches that is spread evenly over the tasks."""
    log: Name | None = None
    """For `counterfactual`: the folder of an earlier `uniform` run, best made with `train.log_every = 1`."""
    entropy: Annotated[float, Field(ge=0.002)] = 0.2
    """For `counterfactual`: the weight of the entropy bonus. More brings the policy closer to uniform."""
