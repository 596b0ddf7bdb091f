"""The shared encoder and the heads as one ONNX file, which also holds the labels and the tokeniser."""

import json
import logging
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoModel

from wcacl_fast.batching.pairs import padded_halves
from wcacl_fast.config.tasks import SAN
from wcacl_fast.errors import InputError
from wcacl_fast.inference.onnx import OnnxModel, output_of
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.model.adapters import ADAPTER_TYPES
from wcacl_fast.model.adapters.base import AdapterWeights
from wcacl_fast.model.encoders import PackedEncoder
from wcacl_fast.model.heads.pooling import PaddedStates
from wcacl_fast.model.stock import quietly
from wcacl_fast.workflows.export.decoding import decoding_of, reading_of
from wcacl_fast.workflows.export.probe import Probe
from wcacl_fast.workflows.finished_run import FinishedRun

# A reader that ignores the keys it does not know still answers rightly, but for these. They raise the format.
_FORMAT_BY_KEY = {"second_text_first": 2, "thresholds": 2, "no_answer_threshold": 2, "joined_by": 3}
_OPSET = 18
_LARGEST = 2**31 - 2**26  # bytes of weights: a protobuf ends at 2 GiB, and the graph needs room too


class _Exported(nn.Module):
    """The run's own heads, on the encoder of `transformers`: it takes padded inputs, and can be traced."""

    def __init__(self, run: FinishedRun, tasks: Sequence[TaskSpec]) -> None:
        super().__init__()
        with quietly():
            self.encoder = AutoModel.from_pretrained(
                run.folder.model, attn_implementation="eager", use_kernels=False
            )
        network = run.base.network()
        self.heads = network.heads
        self.readouts = [task.kind.readout() for task in tasks]
        self.numbers = [self.heads.index(task.head.name) for task in tasks]
        self.adapters = {
            number: run.base.heads[task.head].adapter
            for number, task in zip(self.numbers, tasks, strict=True)
        }
        distinct = list(self.adapters)
        places = network.sharing_passes(distinct)
        self.groups = [[distinct[place] for place in group] for group in places]
        self._ours = [run.base.encoder]  # in a list, so that its weights are not taken for the graph's

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> list[Tensor]:
        """The encoder runs once for each group of heads that can share its states."""
        logits: dict[int, Tensor] = {}
        for numbers in self.groups:
            ids, mask, types = input_ids, attention_mask, token_type_ids
            if numbers[0] in self.heads.apart:
                ids, mask = padded_halves(ids, mask)
                types = None if types is None else torch.zeros_like(ids)
            typed = {} if types is None else {"token_type_ids": types}
            with self._adapted(self.adapters[numbers[0]], mask):
                hidden = self.encoder(input_ids=ids, attention_mask=mask, **typed).last_hidden_state
            each = self.heads.logits(PaddedStates(hidden, mask, ids), numbers)
            logits |= zip(numbers, (rows[: input_ids.shape[0]] for rows in each), strict=True)
        return [
            logits[number][..., list(readout.names)] * readout.scale + readout.shift
            for number, readout in zip(self.numbers, self.readouts, strict=True)
        ]

    def _adapted(self, adapter: AdapterWeights | None, mask: Tensor) -> ExitStack:
        hooks, encoder = ExitStack(), self._ours[0]
        if adapter and isinstance(encoder, PackedEncoder):
            for hook in ADAPTER_TYPES[adapter.design.type].attach(adapter, encoder, self.encoder, mask):
                hooks.enter_context(hook)
        return hooks


def write_onnx(run: FinishedRun, tasks: Sequence[TaskSpec], path: Path) -> None:
    if not (find_spec("onnxscript") and find_spec("onnxruntime")):
        raise InputError(
            "--format onnx needs ONNX Script and ONNX Runtime. Run `pip install wcacl-fast[onnx]`."
        )
    import onnx_ir.passes.common

    module, probe = _Exported(run, tasks).eval(), Probe(run)
    if (size := sum(parameter.nbytes for parameter in module.parameters())) > _LARGEST:
        raise _refusal(run, f"its weights take {size / 2**30:.2f} GiB, and one file holds 2")
    # Traced on another shape than the probe's, which then shows that neither size was fixed.
    model = _traced(run, module, {name: rows[:2, :-1].clone() for name, rows in probe.inputs.items()}, tasks)
    onnx_ir.passes.common.ClearMetadataAndDocStringPass()(model)  # stack traces, with this machine's paths
    model.metadata_props.update(_metadata(tasks, run.base.tokenizer))
    onnx_ir.save(model, path, format="protobuf")

    graph = OnnxModel(path, run.base.tokenizer)
    if not all(probe.agrees(task, graph.logits(probe.examples, task)) for task in tasks):
        raise _refusal(run, "it answers differently in ONNX Runtime")


def _traced(run: FinishedRun, module: nn.Module, inputs: dict[str, Tensor], tasks: Sequence[TaskSpec]) -> Any:
    chatter = logging.getLogger("torch.onnx")  # it lists the operators of absent libraries
    level = chatter.level
    chatter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), quietly():
            program = torch.onnx.export(
                module,
                kwargs=inputs,
                output_names=[output_of(task.name) for task in tasks],
                dynamic_shapes={name: {0: "batch", 1: "length"} for name in inputs},
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise _refusal(run, str(error.__cause__ or error).strip().splitlines()[0].rstrip(".")) from error
    finally:
        chatter.setLevel(level)
    assert program
    return program.model


def _metadata(tasks: Sequence[TaskSpec], stock: Any) -> dict[str, str]:
    tokenizer = Tokenizer.from_str(stock.backend_tokenizer.to_str())
    tokenizer.no_truncation()
    tokenizer.enable_padding(pad_id=stock.pad_token_id or 0, pad_token=stock.pad_token or "")
    described = {task.config.name: _described(task) for task in tasks}
    format = max(_FORMAT_BY_KEY.get(key, 1) for task in described.values() for key in task if task[key])
    return {
        "format": str(format),
        "tasks": json.dumps(described),
        "tokenizer": tokenizer.to_str(),
        "encode_special_tokens": json.dumps(stock.split_special_tokens),  # which a tokeniser's JSON lacks
    }


def _described(task: TaskSpec) -> dict[str, Any]:
    readout = task.kind.readout()
    return {
        "output": output_of(task.name),
        "kind": task.kind.name,
        "labels": list(readout.names.values()),
        **reading_of(task),
        "max_length": task.config.max_length,
        **({"positive": readout.positive} if readout.positive else {}),
        **({"prefix": task.config.prefix} if task.config.prefix else {}),
        **({"second_text_first": True} if task.config.head_type == SAN else {}),
        **{key: value for key, value in decoding_of(task).items() if value != {} and key != "characters"},
    }


def _refusal(run: FinishedRun, cause: str) -> InputError:
    return InputError(
        f"{run.folder.path}: this {run.base.encoder.config.model_type} encoder cannot be exported to "
        f"ONNX: {cause}. Export its tasks one by one, without --format."
    )
