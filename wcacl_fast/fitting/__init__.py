"""The way from an experiment to a model: `make_plan`, and then `fit`."""

from wcacl_fast.fitting.planning import make_plan
from wcacl_fast.fitting.stages import Fitted, fit, fit_into, trainer_for

__all__ = ["Fitted", "fit", "fit_into", "make_plan", "trainer_for"]
