"""Which examples make up a batch: a pure function of the seed, the task and the batch's number."""

from functools import lru_cache

import numpy as np


class BatchOrder:
    """Walks one task's examples for ever, in a new order on every pass. A pass's last batch may be short."""

    def __init__(self, seed: int, task: int, n_examples: int, batch_size: int) -> None:
        self.batch_size = batch_size
        self.per_pass = -(-n_examples // batch_size)

        @lru_cache(maxsize=2)  # a queue can hold the end of one pass and the start of the next
        def shuffled(lap: int) -> np.ndarray:
            return np.random.default_rng([seed, task, lap]).permutation(n_examples)

        self._shuffled = shuffled

    def __getitem__(self, number: int) -> np.ndarray:
        lap, place = divmod(number, self.per_pass)
        return self._shuffled(lap)[place * self.batch_size : (place + 1) * self.batch_size]
