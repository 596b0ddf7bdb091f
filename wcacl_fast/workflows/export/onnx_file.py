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
from wcacl_fast.batching.windows import padded_windows
from wcacl_fast.data.examples import Window
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.errors import InputError
from wcacl_fast.inference.onnx import outputs_of
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.base import Readout
from wcacl_fast.model.adapters import ADAPTER_TYPES
from wcacl_fast.model.adapters.base import AdapterWeights
from wcacl_fast.model.centres import Centres
from wcacl_fast.model.encoders import PackedEncoder
from wcacl_fast.model.heads.pooling import PaddedStates
from wcacl_fast.model.stock import quietly
from wcacl_fast.serving.metadata import READING_KEYS
from wcacl_fast.terms import SAN
from wcacl_fast.workflows.export.decoding import decoding_of, reading_of
from wcacl_fast.workflows.export.probe import AsTrained, Probe
from wcacl_fast.workflows.finished_run import FinishedRun

# A reader that ignores the keys it does not know still answers rightly, but for these. They raise the format.
_FORMAT_BY_KEY = {
    "second_text_first": 2,
    "thresholds": 2,
    "no_answer_threshold": 2,
    "joined_by": 3,
    "scheme": 3,
    "most_distance": 3,
}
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
        self.adapters = [run.base.heads[task.head].adapter for task in tasks]
        self.ngrams = [run.base.heads[task.head].ngrams for task in tasks]
        stored = (task.calibration.centres for task in tasks)
        self.centres = [Centres.from_text(text) if text else None for text in stored]
        windows = [task.reader.window(run.sequencer) for task in tasks]
        self.groups = [
            part
            for places in network.sharing_passes(self.numbers)
            for part in _by_window(places, tasks, windows).items()
        ]
        self._ours = [run.base.encoder]  # in a list, so that its weights are not taken for the graph's

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> list[Tensor]:
        """The encoder runs once for each group of tasks that can share its states."""
        outputs: dict[int, list[Tensor]] = {}
        for window, places in self.groups:
            states = self._states(places[0], window, input_ids, attention_mask, token_type_ids)
            computed = self.heads.logits(states, [self.numbers[place] for place in places], True)
            *each, features = (rows[: input_ids.shape[0]] for rows in computed)
            for place, logits in zip(places, each, strict=True):
                if ngrams := self.ngrams[place]:
                    logits = ngrams.blended(logits, input_ids, attention_mask)
                outputs[place] = [_read_out(logits, self.readouts[place])]
                if centres := self.centres[place]:
                    outputs[place].append(centres.distances(features))
        return [output for place in sorted(outputs) for output in outputs[place]]

    def _states(
        self, task: int, window: Window | None, ids: Tensor, mask: Tensor, types: Tensor | None
    ) -> PaddedStates:
        needed = None
        if window:
            places, mask, needed = padded_windows(mask, window)
            ids, mask, types = (
                _at(places, ids),
                mask.flatten(0, 1),
                None if types is None else _at(places, types),
            )
        elif any(other for other, _ in self.groups):  # a text for another task's windows passes here too
            fitting = torch.arange(torch.sym_min(ids.shape[1], self._ours[0].max_length))
            ids, mask, types = ids[:, fitting], mask[:, fitting], None if types is None else types[:, fitting]
        if self.numbers[task] in self.heads.apart:
            ids, mask = padded_halves(ids, mask)
            types = None if types is None else torch.zeros_like(ids)
        typed = {} if types is None else {"token_type_ids": types}
        with self._adapted(self.adapters[task], mask):
            hidden = self.encoder(input_ids=ids, attention_mask=mask, **typed).last_hidden_state
        return PaddedStates(hidden, mask, ids, needed)

    def _adapted(self, adapter: AdapterWeights | None, mask: Tensor) -> ExitStack:
        hooks, encoder = ExitStack(), self._ours[0]
        if adapter and isinstance(encoder, PackedEncoder):
            for hook in ADAPTER_TYPES[adapter.design.type].attach(adapter, encoder, self.encoder, mask):
                hooks.enter_context(hook)
        return hooks


def _read_out(logits: Tensor, readout: Readout) -> Tensor:
    if len(readout.names) < logits.shape[-1]:
        logits = logits[..., list(readout.names)]
    return logits * readout.scale + readout.shift


def _at(places: Tensor, rows: Tensor) -> Tensor:
    """[K, B, W] places in [B, L] -> [K × B, W]."""
    return rows.expand(places.shape[0], -1, -1).gather(2, places).flatten(0, 1)


def _by_window(
    places: Sequence[int], tasks: Sequence[TaskSpec], windows: Sequence[Window | None]
) -> dict[Window | None, list[int]]:
    """A task without windows shares the states of one with, if all that it reads fits in the first."""
    groups: dict[Window | None, list[int]] = {}
    for place in places:
        others = filter(None, (windows[other] for other in places))
        roomy = (window for window in others if window.size >= tasks[place].reader.max_length)
        groups.setdefault(windows[place] or next(roomy, None), []).append(place)
    return groups


def write_onnx(run: FinishedRun, tasks: Sequence[TaskSpec], path: Path) -> None:
    if not (find_spec("onnxscript") and find_spec("onnxruntime")):
        raise InputError(
            "--format onnx needs ONNX Script and ONNX Runtime. Run `pip install wcacl-fast[onnx]`."
        )
    import onnx_ir.passes.common

    module, probe = _Exported(run, tasks).eval(), Probe(run, tasks)
    if (size := sum(parameter.nbytes for parameter in module.parameters())) > _LARGEST:
        raise _refusal(run, f"its weights take {size / 2**30:.2f} GiB, and one file holds 2")
    model = _traced(run, module, probe.to_trace(), tasks)
    onnx_ir.passes.common.ClearMetadataAndDocStringPass()(model)  # stack traces, with this machine's paths
    _keep_norms_unfused(model.graph)
    model.metadata_props.update(_metadata(tasks, run.base.tokenizer, run.sequencer))
    onnx_ir.save(model, path, format="protobuf")

    graph = AsTrained(path)
    trials = ((task, rows) for task in tasks for rows in (probe.examples, probe.long_rows(task)) if rows)
    if not all(probe.agrees(task, graph.logits(rows, task), rows) for task, rows in trials):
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
                output_names=[name for task in tasks for name in outputs_of(task)],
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


def _keep_norms_unfused(graph: Any) -> None:
    """ONNX Runtime would join an Add and the LayerNorm after it in one step that is slower than the two."""
    for node in graph:
        last = node.inputs[0].producer() if node.op_type == "LayerNormalization" else None
        if last is not None and last.op_type == "Add":
            last.op_type = "Sum"


def _metadata(tasks: Sequence[TaskSpec], stock: Any, sequencer: Sequencer) -> dict[str, str]:
    tokenizer = Tokenizer.from_str(stock.backend_tokenizer.to_str())
    tokenizer.no_truncation()
    tokenizer.enable_padding(pad_id=stock.pad_token_id or 0, pad_token=stock.pad_token or "")
    described = {task.config.name: _described(task, sequencer) for task in tasks}
    format = max(_FORMAT_BY_KEY.get(key, 1) for task in described.values() for key in task if task[key])
    return {
        "format": str(format),
        "tasks": json.dumps(described),
        "tokenizer": tokenizer.to_str(),
        "encode_special_tokens": json.dumps(stock.split_special_tokens),  # which a tokeniser's JSON lacks
        "truncation_side": stock.truncation_side,
    }


def _described(task: TaskSpec, sequencer: Sequencer) -> dict[str, Any]:
    readout = task.kind.readout()
    return {
        "output": outputs_of(task)[0],
        "kind": task.kind.name,
        "labels": list(readout.names.values()),
        **reading_of(task),
        "max_length": task.reader.longest(sequencer),
        **({"positive": readout.positive} if readout.positive else {}),
        **({"prefix": task.config.prefix} if task.config.prefix else {}),
        **({"second_text_first": True} if task.config.head_type == SAN else {}),
        **{key: value for key, value in decoding_of(task).items() if value != {} and key != "characters"},
        **({"most_distance": task.calibration.most_distance} if task.calibration.centres else {}),
        "settings": task.config.model_dump(include=set(READING_KEYS), exclude_none=True),
    }


def _refusal(run: FinishedRun, cause: str) -> InputError:
    return InputError(
        f"{run.folder.path}: this {run.base.encoder.config.model_type} encoder cannot be exported to "
        f"ONNX: {cause}. Export its tasks one by one, without --format."
    )
