"""The loss that trains each kind of head.

A loss takes fp32 logits [S, W], or [T, W] for a head on every token, and targets [S, 2 or more], and gives
[S]. Columns beyond the head's width are -inf. Sequences of other kinds are in the batch too, with zero
targets; their results are discarded but have to be finite. Nothing here may wait for the device.

A sequence that has a teacher's probabilities is trained on those instead, by its divergence from them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast.batching.packing import Batch
from wcacl_fast.data.examples import Head
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS

Loss = Callable[[Tensor, Tensor], Tensor]  # a user's: outputs and labels -> a loss for each row
Losses = Callable[[Tensor, Tensor, Batch], Tensor]

_cross_entropy = partial(F.cross_entropy, reduction="none")


def _classes_by(loss: Loss, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
    return loss(logits, targets[:, 0].long()) * (1 + targets[:, 1])


def _numbers_by(loss: Loss, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
    return loss(logits[:, 0], targets[:, 0])


def _tags_by(loss: Loss, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
    """The mean over each window's words. Those of other heads may have tags that this one lacks."""
    tags, weights = batch.token_targets.unbind(dim=1)
    losses = loss(logits, tags.long().clamp(max=logits.shape[1] - 1)) * weights
    per_token = torch.stack([losses, (weights > 0).float()], dim=1)
    sums = logits.new_zeros(len(targets), 2).index_add(0, batch.owners.long(), per_token)
    return sums[:, 0] / sums[:, 1].clamp(min=1)


def _sets_by(loss: Loss, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
    present = (targets[:, 1::2] > 0).float()
    classes = targets[:, ::2][:, : present.shape[1]].long()
    return loss(logits, torch.zeros_like(logits).scatter_add(1, classes, present))


def _sets(logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
    """Binary cross-entropy, averaged over the labels: all as if absent, then those present put right."""
    weights = targets[:, 1::2]
    present = logits.gather(1, targets[:, ::2][:, : weights.shape[1]].long())
    corrections = weights * F.softplus(-present) - (weights > 0) * F.softplus(present)
    return (F.softplus(logits).sum(dim=1) + corrections.sum(dim=1)) / (logits != -torch.inf).sum(dim=1)


def _in_windows(logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Gives [T, 2] scores of starts and ends, and [S, 2] what to subtract for their log-probabilities."""
    scores, owners = logits[:, :2], batch.owners.long()
    zeros = scores.new_zeros(batch.shape.sequences, 2)
    peaks = zeros.scatter_reduce(
        0, owners[:, None].expand(-1, 2), scores.detach(), "amax", include_self=False
    )
    shifted = scores - peaks.index_select(0, owners)
    sums = zeros.index_add(0, owners, shifted.exp())  # at least 1, unless the sequence is an empty filler
    return shifted, sums.clamp(min=0.5).log()


def _spans(logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
    """The mean of the start's and the end's cross-entropy, each over the tokens of its window."""
    scores, totals = _in_windows(logits, batch)
    answers = (batch.offsets[:-1, None] + targets[:, :2].long()).clamp(max=len(scores) - 1)
    return (totals - scores.gather(0, answers)).mean(dim=1)


def _divergence(soft: Tensor, log_chances: Tensor) -> Tensor:
    return torch.xlogy(soft, soft) - soft * log_chances.masked_fill(log_chances == -torch.inf, 0)


def _by_sequence(of_tokens: Tensor, batch: Batch) -> Tensor:
    return of_tokens.new_zeros(batch.shape.sequences).index_add(0, batch.owners.long(), of_tokens)


def _soft_classes(logits: Tensor, soft: Tensor, batch: Batch) -> Tensor:
    return _divergence(soft, logits.log_softmax(1)).sum(1)


def _soft_sets(logits: Tensor, soft: Tensor, batch: Batch) -> Tensor:
    both = _divergence(soft, -F.softplus(-logits)) + _divergence(1 - soft, -F.softplus(logits))
    return both.sum(1) / (logits != -torch.inf).sum(1)


def _soft_tags(logits: Tensor, soft: Tensor, batch: Batch) -> Tensor:
    words = _by_sequence(soft.sum(1), batch)
    return _by_sequence(_soft_classes(logits, soft, batch), batch) / words.clamp(min=1)


def _soft_spans(logits: Tensor, soft: Tensor, batch: Batch) -> Tensor:
    scores, totals = _in_windows(logits, batch)
    return _by_sequence(_divergence(soft[:, :2], scores - totals[batch.owners.long()]).mean(1), batch)


class Objective(NamedTuple):
    losses: Losses
    losses_by: Callable[[Loss, Tensor, Tensor, Batch], Tensor] | None  # the same with a user's function
    divergences: Losses | None = None  # takes a teacher's probabilities, shaped like the logits


# By the kind of the head.
OBJECTIVES = {
    "classification": Objective(partial(_classes_by, _cross_entropy), _classes_by, _soft_classes),
    "multilabel": Objective(_sets, _sets_by, _soft_sets),
    "regression": Objective(partial(_numbers_by, lambda ours, gold: (ours - gold).square()), _numbers_by),
    "qa": Objective(_spans, None, _soft_spans),
    "tagging": Objective(partial(_tags_by, _cross_entropy), _tags_by, _soft_tags),
}


def widened(targets: Tensor, batch: Batch) -> Tensor:
    """The targets with zeros for a second column, if no example of the batch has one."""
    return F.pad(targets, (0, max(2 - batch.shape.targets, 0)))


def losses_of(kind: str, soft: Tensor, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
    """`soft` is the part of the batch's that goes with these targets."""
    objective, per_token = OBJECTIVES[kind], KINDS[kind].per_token
    losses, soft = objective.losses(logits, targets, batch), batch.token_soft if per_token else soft
    if not (objective.divergences and soft.shape[1]):
        return losses
    mass = _by_sequence(soft.sum(1), batch) if per_token else soft.sum(1)
    soft = F.pad(soft, (0, logits.shape[1] - soft.shape[1]))  # which may also crop another head's
    return torch.where(mass > 0, objective.divergences(logits, soft, batch), losses)


def mean_loss(head: Head, logits: Tensor, batch: Batch) -> Tensor:
    """The training loss of a batch that holds this head's sequences alone."""
    return losses_of(head.kind, batch.soft, logits, widened(batch.targets, batch), batch).mean()


def users_losses(loss: Loss, head: Head, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
    """The rows of other heads pass through the user's function too, so they are made harmless."""

    def checked(outputs: Tensor, labels: Tensor) -> Tensor:
        if (losses := loss(outputs, labels)).shape != outputs.shape[:1]:
            raise InputError(
                f"losses: that of {head.name!r} returns the shape {list(losses.shape)} for {len(outputs)} "
                'rows. Return one number for each row, as reduction="none" does.'
            )
        return losses

    if (losses_by := OBJECTIVES[head.kind].losses_by) is None:
        raise InputError(
            f"losses: the kind {head.kind!r} takes no other loss than its own. Leave the task out."
        )
    logits = logits[:, : head.width]
    return losses_by(checked, logits.masked_fill(logits == -torch.inf, 0), targets, batch)
