"""Fine-tune one text encoder on many tasks. This import loads the sampler alone, which needs only numpy."""

from wcacl_fast.sampling import Curriculum, make_strategy

__all__ = ["Curriculum", "__version__", "make_strategy"]
__version__ = "0.7.0"
