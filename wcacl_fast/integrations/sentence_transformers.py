"""The sampler under the trainer of `sentence-transformers`."""

from collections.abc import Iterator, Mapping
from itertools import cycle, islice
from typing import Any

import torch
from sentence_transformers import SentenceTransformerTrainer
from torch.utils.data import DataLoader, IterableDataset

from wcacl_fast.errors import InputError
from wcacl_fast.integrations import ranks
from wcacl_fast.integrations.transformers import CurriculumTrainer

__all__ = ["CurriculumSentenceTransformerTrainer"]


class CurriculumSentenceTransformerTrainer(CurriculumTrainer, SentenceTransformerTrainer):
    """A `SentenceTransformerTrainer` whose data sets are mixed by a strategy, each with its own loss.

    `curriculum` is as for `CurriculumTrainer`, and takes the place of `multi_dataset_batch_sampler`.
    """

    accum_loss_components: dict[str, dict[str, torch.Tensor]]

    def _training_data(self) -> tuple[Any, Any]:
        if not isinstance(self.train_dataset, Mapping):
            raise InputError("Give train_dataset as a dictionary from each task's name to its data set.")
        return {name: self._batches_of(data) for name, data in self.train_dataset.items()}, self.data_collator

    def _batches_of(self, data: Any) -> Any:
        """By the trainer's `batch_sampler`, on which some losses depend."""
        if isinstance(data, IterableDataset | DataLoader):
            return data
        args, labels = self.args, self.data_collator.valid_label_columns
        sampler = self.get_batch_sampler(
            data, self._train_batch_size, args.dataloader_drop_last, labels, torch.Generator(), args.seed
        )
        return DataLoader(data, batch_sampler=_RankBatches(sampler, args.seed), collate_fn=self.data_collator)

    def _batch_loss(self, batch: Any, items: Any) -> torch.Tensor:
        """A batch that is only scored stays out of the losses' parts that the trainer logs."""
        logged, self.accum_loss_components = self.accum_loss_components, {"train": {}, "eval": {}}
        try:
            return super()._batch_loss(batch, items)
        finally:
            self.accum_loss_components = logged


class _RankBatches:
    """This rank's part of a sampler's batches. Every pass is as long, so that a resumed run finds its
    place."""

    def __init__(self, sampler: Any, seed: int) -> None:
        self._sampler, self._seed, self._epoch = sampler, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return -(-len(self._sampler) // ranks.count())

    def __iter__(self) -> Iterator[list[int]]:
        """All ranks shuffle alike."""
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(self._epoch)
        for part in (self._sampler, getattr(self._sampler, "sampler", None)):
            if generator := getattr(part, "generator", None):
                generator.manual_seed(self._seed + self._epoch)
        return islice(cycle(self._sampler), ranks.rank(), len(self) * ranks.count(), ranks.count())
