"""One task as the model that `transformers` has for its kind."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from wcacl_fast.data.locations import sources_of
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.model.adapters import ADAPTER_TYPES
from wcacl_fast.model.encoders import PackedEncoder
from wcacl_fast.model.heads import LINEAR
from wcacl_fast.model.stock import quietly
from wcacl_fast.model.storage import save_stock
from wcacl_fast.tasks.files import read_file
from wcacl_fast.workflows.export.card import write_card
from wcacl_fast.workflows.export.decoding import decoding_of, reading_of
from wcacl_fast.workflows.export.probe import Probe, in_the_heads_terms
from wcacl_fast.workflows.finished_run import FinishedRun

_MOST_CUT = 0.01  # of the rows, which could cost a point


def write_stock(run: FinishedRun, task: TaskSpec, folder: Path, in_memory: Mapping[str, Any] | None) -> None:
    model, probe = _assembled(run, task), Probe(run, [task])
    _require_short_rows(run, task, in_memory)
    with torch.no_grad():
        outputs = model(**probe.inputs)
    spans = "start_logits" in outputs
    logits = torch.stack([outputs.start_logits, outputs.end_logits], dim=-1) if spans else outputs.logits
    real = logits[probe.inputs["attention_mask"] > 0] if task.kind.per_token else logits
    if not probe.agrees(task, in_the_heads_terms(real.numpy(), task), probe.examples):
        raise _other_head(run, task)
    tokenizer = copy.deepcopy(run.base.tokenizer)
    tokenizer.model_max_length = task.config.max_length  # so that `truncation=True` cuts where training did
    save_stock(model, tokenizer, folder)
    write_card(run, task, folder)


def _require_short_rows(run: FinishedRun, task: TaskSpec, in_memory: Mapping[str, Any] | None) -> None:
    """A stock model cuts a text where the run reads on, so on long rows the run's score is not its own."""
    if not task.reader.window(run.sequencer):
        return
    try:
        source = sources_of(task.config, in_memory)["train"]
        lengths = read_file(task.config, run.sequencer, "train", source).examples.lengths
    except InputError:  # they were in memory, or are gone
        return
    if (share := (lengths > task.reader.max_length).mean()) > _MOST_CUT:
        raise task.kind.refusal(
            f"{share:.0%} of its rows have over {task.reader.max_length} tokens. The run reads them in "
            "windows, but a model of transformers would cut them, and answer otherwise. Use --format onnx, "
            'or train it with model.pooling = "first".'
        )


def _assembled(run: FinishedRun, task: TaskSpec) -> PreTrainedModel:
    """What the saved encoder lacks of the stock model is the last layer, or else the pooler and that."""
    stock_class, config = getattr(transformers, task.kind.stock_class), _config(run, task)
    design, is_linear = run.base.design, run.base.heads[task.head].head.type == LINEAR
    if run.base.heads[task.head].ngrams:
        raise task.kind.refusal(
            "it blends in a model of n-grams, which no model of transformers has. Use --format onnx, or "
            'train it with model.pooling = "first".'
        )
    if not (task.kind.per_token or design.on_sentences):
        read = "a sentence encoder's own layers" if design.layers else "the mean of the tokens directly"
        raise task.kind.refusal(
            f"it reads {read}, which no {config.model_type} classifier of transformers does. "
            "Use --format onnx."
        )
    if type(config) not in stock_class._model_mapping or not is_linear:
        raise _other_head(run, task)
    with quietly():
        model, report = stock_class.from_pretrained(
            run.folder.model, config=config, dtype=torch.float32, output_loading_info=True, use_kernels=False
        )
    missing = [parameter for name, parameter in model.named_parameters() if name in report["missing_keys"]]
    pooler = run.base.network().heads.pooler.weights().values()
    ours = [*pooler, *_last_layer(run, task)][-len(missing) :]
    if [part.shape for part in missing] != [part.shape for part in ours]:
        raise _other_head(run, task)
    for parameter, value in zip(missing, ours, strict=True):
        parameter.data.copy_(value.detach())
    if adapter := run.base.heads[task.head].adapter:
        encoder = run.base.encoder
        assert isinstance(encoder, PackedEncoder)
        if not ADAPTER_TYPES[adapter.design.type].merge(adapter, encoder, model.base_model):
            raise task.kind.refusal(
                f"no model of transformers has a place for its {adapter.design.type}. Use --format onnx."
            )
    return model


def _last_layer(run: FinishedRun, task: TaskSpec) -> tuple[Tensor, Tensor]:
    """With only the task's labels, and in its units."""
    readout, parts = task.kind.readout(), run.base.heads[task.head].head.parts
    weight, bias = (parts[part][list(readout.names)] for part in ("weight", "bias"))
    weight = weight[:, : run.base.encoder.config.hidden_size]  # tokens' features are 0 beyond
    return weight * readout.scale, (bias.double() * readout.scale + readout.shift).float()


def _config(run: FinishedRun, task: TaskSpec) -> PretrainedConfig:
    config = copy.deepcopy(run.base.encoder.config)
    config.id2label = dict(enumerate(task.kind.readout().names.values()))
    config.label2id = {label: number for number, label in config.id2label.items()}
    config.problem_type = task.kind.problem_type
    config.update(reading_of(task) | decoding_of(task))
    vars(config).pop("text_prefix", None)  # the encoder's, which this task may not have
    if task.config.prefix:
        config.text_prefix = task.config.prefix
    if hasattr(config, "pooler_hidden_act"):  # DeBERTa's is a setting
        config.pooler_hidden_act = run.base.design.activation
    if hasattr(config, "classifier_pooling"):  # and so is ModernBERT's pooling
        config.classifier_pooling = "mean" if run.base.design.pooling == "mean" else "cls"
    return config


def _other_head(run: FinishedRun, task: TaskSpec) -> InputError:
    return task.kind.refusal(
        f"transformers has no {run.base.encoder.config.model_type} model for {task.kind.name} whose "
        "head is built like the one that was trained, so it would answer differently. Use --format onnx."
    )
