"""The tables [model] and [train]."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from wcacl_fast.config.section import (
    BelowOne,
    Count,
    Fraction,
    Length,
    Name,
    Natural,
    NonNegative,
    Positive,
    Section,
)

_MOST_TOKENS_IN_INT8 = 100_000  # with room for fillers, below what ops/int8 can sum


class ModelConfig(Section):
    encoder: Name = "google-bert/bert-base-uncased"
    """A hub name, a folder, or an earlier run. Heads that it has are kept."""
    revision: Name | None = None
    """For a hub model: a commit, a tag or a branch. Default: the latest. A run records the commit."""
    layers: Count | None = None
    """Keep only so many of the encoder's lowest layers. Default: all."""
    max_length: Length | None = None
    """Tokens read at once. Default: 512, or 384 for `qa`, or the encoder's positions if they are fewer."""
    dropout: BelowOne | None = None
    """Sets every dropout. Default: the encoder's own rates, and each task's for its head."""
    pooling: Literal["first", "mean", "auto"] = "first"
    """What a text's heads read: its first token, the mean of its tokens, or with `auto` whichever a
    sentence-transformers encoder was trained with. An encoder that has trained heads keeps its own."""
    pretrained: bool = True
    """`false` takes only the encoder's architecture and tokeniser, with random weights drawn from `seed`."""
    adapter: Literal["lora", "pals"] | None = None
    """Gives each task weights of its own in every layer. A task that has an adapter already keeps that."""
    frozen: bool = False
    """Train only the heads and adapters of this experiment's tasks. All other tasks then answer as before."""
    frozen_layers: Natural = 0
    """So many of the encoder's lowest layers do not train. Unless it is 0, nor do the embeddings."""
    lora_rank: Count = 8
    """For `lora`: the rank of the change to each matrix."""
    lora_scale: Positive = 1.0
    """For `lora`: multiplies that change. It is α over the rank, in the terms of LoRA's paper."""
    pal_width: Count | None = None
    """For `pals`: the width of a task's own attention. Default: 204 for a width of 768, else in
    proportion."""
    pal_heads: Count = 12
    """For `pals`: the heads of that attention."""

    @model_validator(mode="after")
    def _revision_has_its_encoder(self) -> Self:
        if self.revision and "encoder" not in self.model_fields_set:
            raise ValueError("`revision` belongs to one model on the hub: name that as `encoder`")
        return self


class TrainConfig(Section):
    recipe: Literal["paper", "auto"] = "auto"
    """`auto` decides the keys that are left out, from the encoder, the data and the hardware. `paper` takes
    the defaults of this page, which are the first paper's."""
    epochs: Count = 5
    """An epoch trains as many batches as all tasks have together."""
    steps: Natural | None = None
    """This many steps instead, split evenly into the epochs. 0 only evaluates."""
    minutes: Positive | None = None
    """The time of the whole command instead, less downloads. It takes as many steps as fit. `steps` overrides
    it."""
    plans: list[Annotated[list[Natural], Field(min_length=2, max_length=2)]] | None = None
    """A run with `minutes` writes these, so that it can be repeated. Each is a pair: the step at which it
    made a plan, and the total of steps that it planned. They are ignored unless the last total is `steps`."""
    batch_size: Count = 8
    """Examples per batch. A batch comes from one task."""
    accumulation: Count = 4
    """Batches per step, over all ranks together."""
    replay: bool = False
    """From an earlier run: whenever the encoder or an old head trains, the rows that it was trained on train
    too, so that it keeps what it knew."""
    restart: bool = False
    """With `replay`, start again from the encoder that the earlier run started from, so that its rows can be
    scored again. It has to be a run that the recipe cross-validated."""
    teacher: Name | None = None
    """A finished run with the same tasks. The model learns its answers to the training rows and to any
    `unlabelled` ones. `wcacl distill` sets it."""
    share_rows: bool = False
    """Tasks that label the same rows of one table train together, in one pass through the encoder."""
    optimizer: Literal["adamax", "adamw", "sgd"] = "adamax"
    """All three decouple their weight decay. SGD has no momentum."""
    lr: Positive = 5e-5
    """The peak learning rate."""
    layer_decay: Fraction = 1.0
    """The top layer learns at `lr`, and each layer below it, then the embeddings, at this times the rate of
    the one above. 0 freezes all but the top layer."""
    head_lr_factor: Positive = 1.0
    """The heads, their pooler and any adapters learn at this times `lr`."""
    fit_heads: bool = False
    """Solve each new head on the encoder as it is, before the first step and even if `steps` is 0. Heads that
    read a pair as one sequence are left to the steps."""
    ngrams: bool = False
    """Blend each solved head on single texts with a linear model of tokens and pairs of tokens, where that
    helps out of fold. Needs `fit_heads`."""
    self_teach: bool = False
    """Solve each head for classes of single texts again with the task's `unlabelled` rows, where that helps
    out of fold. Needs `fit_heads`."""
    folds: Natural = 0
    """Score the tasks that have no `dev` by cross-validation in so many folds, and then train on every row.
    0 holds out a tenth instead."""
    warmup: Fraction = 0.1
    """The part of the steps over which the rate rises. It then falls linearly to zero."""
    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """Decay rates of the optimiser's two moments."""
    eps: Positive = 1e-6
    """Keeps the optimiser's denominator above zero."""
    weight_decay: NonNegative = 0.01
    """Not applied to biases and LayerNorm."""
    max_grad_norm: NonNegative = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "int16", "int8"] = "auto"
    """`auto` is bf16 where the hardware has it, fp16 on a T4 or V100, else fp32. `int8` and, on a CPU,
    `int16` are the same, but for the encoder's matrix products. Master weights are always fp32."""
    max_tokens: Count | None = None
    """Tokens per pass and rank; more make several passes. Default: 2,048 on a CPU, and what fits on a GPU."""
    backward: Literal["exact", "sampled"] = "exact"
    """`sampled` takes the gradient from some of the rows and tokens, so that more steps fit into a time."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    cuda_graphs: bool | None = None
    """Replay passes from CUDA graphs. Default: wherever they can run. `true` refuses a run that cannot."""
    checkpoint_every: Natural = 1000
    """The most steps between checkpoints, which also come by time. 0: only when the run is interrupted.
    Default under `[meta]`: 10."""
    eval_every: Natural | None = None
    """Steps between evaluations. 0: only at the end. Default: after each epoch."""
    eval_rows: Count | None = None
    """Evaluate at most this many rows of each task, for quick runs."""
    log_every: Count = 10
    """Steps per line of `metrics.jsonl`. Default under `[meta]`: 1."""
    tensorboard: bool = False
    """Also write those lines to `tensorboard/` in the run's folder. Needs the `tensorboard` extra."""
    keep_best: Name | None = None
    """Save the evaluated step with the best `average`, `worst` task or named task, instead of the last."""
    patience: Count | None = None
    """Stop after this many evaluations in a row that do not improve on `keep_best`."""
    calibrate: bool = False
    """At the end, do as `wcacl calibrate` does. The run's scores are then those under its thresholds."""

    @property
    def is_timed(self) -> bool:
        return self.minutes is not None and self.steps is None

    @model_validator(mode="after")
    def _patience_has_a_measure(self) -> Self:
        if self.patience and not self.keep_best:
            raise ValueError('`patience` needs a score to watch: add keep_best = "average"')
        return self

    @model_validator(mode="after")
    def _folds_can_be_trained(self) -> Self:
        if self.folds == 1:
            raise ValueError("one fold leaves no rows to train on: set `folds` to 2 or more, or to 0")
        if self.folds and (self.keep_best or self.eval_every):
            key = "keep_best" if self.keep_best else "eval_every"
            raise ValueError(f"with `folds` every row trains, so none is left for `{key}`: set folds = 0")
        if self.folds and self.is_timed:
            raise ValueError(
                "`minutes` is the time of one training, and `folds` takes several: set folds = 0"
            )
        return self

    @model_validator(mode="after")
    def _plans_follow_each_other(self) -> Self:
        plans = self.plans or [[0, 1]]
        in_order = all(start < later < steps for (start, steps), (later, _) in pairwise(plans))
        if plans[0][0] or not in_order or plans[-1][0] >= plans[-1][1]:
            raise ValueError("`plans` are not those of any run: remove the key")
        return self

    @model_validator(mode="after")
    def _int8_sums_fit(self) -> Self:
        if self.precision == "int8" and (self.max_tokens or 0) > _MOST_TOKENS_IN_INT8:
            raise ValueError(
                f"in int8, a pass's sums fit {_MOST_TOKENS_IN_INT8:,} tokens: lower `max_tokens`"
            )
        return self
