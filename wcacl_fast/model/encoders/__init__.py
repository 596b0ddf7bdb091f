"""The encoders: a file for each architecture that runs without padding, and the padded route for the rest."""

from wcacl_fast.model.encoders.base import Encoder
from wcacl_fast.model.encoders.bert import Bert
from wcacl_fast.model.encoders.deberta import Deberta
from wcacl_fast.model.encoders.distilbert import DistilBert
from wcacl_fast.model.encoders.electra import Electra
from wcacl_fast.model.encoders.modernbert import ModernBert
from wcacl_fast.model.encoders.mpnet import MpNet
from wcacl_fast.model.encoders.packed import PackedEncoder
from wcacl_fast.model.encoders.padded import PaddedEncoder
from wcacl_fast.model.encoders.roberta import Roberta

__all__ = ["PACKED", "Encoder", "PackedEncoder", "PaddedEncoder"]

# By the `model_type` of `transformers`.
PACKED: dict[str, type[PackedEncoder]] = {
    "bert": Bert,
    "deberta-v2": Deberta,
    "distilbert": DistilBert,
    "electra": Electra,
    "modernbert": ModernBert,
    "mpnet": MpNet,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
