"""The experiment file: every key, its range, and the default that stands where no rule chooses."""

from wcacl_fast.config.experiment import Experiment
from wcacl_fast.config.meta import ExpertsConfig, MetaConfig
from wcacl_fast.config.predict import PredictConfig
from wcacl_fast.config.sampler import SamplerConfig
from wcacl_fast.config.tasks import GlueConfig, TaskConfig
from wcacl_fast.config.training import ModelConfig, TrainConfig
from wcacl_fast.config.transfer import TransferConfig

__all__ = [
    "Experiment",
    "ExpertsConfig",
    "GlueConfig",
    "MetaConfig",
    "ModelConfig",
    "PredictConfig",
    "SamplerConfig",
    "TaskConfig",
    "TrainConfig",
    "TransferConfig",
]
