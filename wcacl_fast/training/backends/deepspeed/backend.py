"""Which of the two ways of training under ZeRO a run takes."""

from wcacl_fast.config import TrainConfig
from wcacl_fast.model.network import Network
from wcacl_fast.training.backends.base import Backend
from wcacl_fast.training.backends.deepspeed.layered import LayeredZero
from wcacl_fast.training.backends.deepspeed.settings import DeepSpeedSettings
from wcacl_fast.training.backends.deepspeed.whole import WholeZero
from wcacl_fast.training.ranks import Ranks


def zero_backend(network: Network, train: TrainConfig, ranks: Ranks, settings: DeepSpeedSettings) -> Backend:
    return (LayeredZero if settings.is_layered else WholeZero)(network, train, ranks, settings)
