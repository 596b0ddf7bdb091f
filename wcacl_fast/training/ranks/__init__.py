"""The processes of one run: who started them, how they meet, and what they tell each other."""

from wcacl_fast.hardware.ranks import Ranks, single
from wcacl_fast.training.ranks.meeting import join

__all__ = ["Ranks", "join", "single"]
