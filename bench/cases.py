"""The encoders and the texts that the training benchmarks offer, and the flags that choose among them."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from transformers import (
    AutoConfig,
    AutoTokenizer,
    BertConfig,
    DebertaV2Config,
    ModernBertConfig,
    MPNetConfig,
    PretrainedConfig,
)

from bench.workload import MAX_LENGTH, Workload, documents, synthetic
from wcacl_fast import hardware
from wcacl_fast.config import Experiment
from wcacl_fast.tasks import load_tasks

BERT = "google-bert/bert-base-uncased"


class Case(NamedTuple):
    encoder: str | None  # None: random weights, and BERT's tokeniser
    shape: Callable[[], PretrainedConfig]  # the encoder's configuration, with no download
    on_documents: bool = False


_MODERNBERT = Case("answerdotai/ModernBERT-base", partial(ModernBertConfig, classifier_pooling="mean"))
_MPNET_BASE = partial(MPNetConfig, max_position_embeddings=514, layer_norm_eps=1e-5)
_MINILM = partial(BertConfig, hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
_DEBERTA_V3_BASE = partial(
    DebertaV2Config,
    num_hidden_layers=12,
    hidden_size=768,
    num_attention_heads=12,
    intermediate_size=3072,
    vocab_size=128100,
    relative_attention=True,
    position_buckets=256,
    max_relative_positions=-1,
    max_position_embeddings=512,
    norm_rel_ebd="layer_norm",
    share_att_key=True,
    pos_att_type="p2c|c2p",
    position_biased_input=False,
    type_vocab_size=0,
    layer_norm_eps=1e-7,
)
CASES = {
    "bert": Case(BERT, BertConfig),
    "modernbert": _MODERNBERT,
    "deberta": Case(None, _DEBERTA_V3_BASE),
    "mpnet": Case("sentence-transformers/all-mpnet-base-v2", _MPNET_BASE),
    "minilm": Case("sentence-transformers/all-MiniLM-L6-v2", _MINILM),
    "documents": _MODERNBERT._replace(on_documents=True),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("glue", nargs="?", help="the folder that holds CoLA and the rest (default: the hub)")
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=list(CASES),
        default=["bert"],
        help="an encoder on the GLUE mix, or ModernBERT on long documents (default: bert)",
    )
    parser.add_argument("--synthetic", action="store_true", help="random weights and text: no downloads")
    parser.add_argument("--encoder", help="a model on the hub, or a folder, in place of the case's own")
    parser.add_argument("--pairs", type=int, default=3, help="of documents in a round (default: 3)")
    parser.add_argument("--precision", choices=list(hardware.DTYPES), help="default: the hardware's best")
    parser.add_argument("--name", help="of the report; with several cases, how their names begin")


def workload_of(name: str, arguments: argparse.Namespace) -> Workload:
    case, precision = (
        CASES[name],
        arguments.precision or hardware.Machine.of(hardware.default_device()).best_precision,
    )
    encoder = None if arguments.synthetic else arguments.encoder or case.encoder
    if encoder or arguments.encoder not in (None, case.encoder):
        config = AutoConfig.from_pretrained(encoder or arguments.encoder)
    else:
        config = case.shape()
    if case.on_documents:
        return documents(config, encoder, precision, arguments.pairs)
    if arguments.synthetic:
        return synthetic(config, precision)
    tokenizer = AutoTokenizer.from_pretrained(encoder or BERT)
    configs = Experiment(glue={"path": arguments.glue}).tasks
    tasks = [load_tasks([task.replace(max_length=MAX_LENGTH)], tokenizer, {})[0] for task in configs]
    return Workload(tasks, config, encoder, precision)


def report_name(benchmark: str, case: str, arguments: argparse.Namespace) -> str:
    if arguments.name:
        return arguments.name if len(arguments.cases) == 1 else f"{arguments.name}-{case}"
    other_encoder = arguments.encoder and Path(arguments.encoder).name
    return "-".join(filter(None, [benchmark, case, other_encoder, arguments.synthetic and "synthetic"]))
