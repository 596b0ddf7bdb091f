"""The table [predict]."""

from typing import Literal

from wcacl_fast.config.section import Section


class PredictConfig(Section):
    precision: Literal["auto", "fp32", "bf16", "int8"] = "auto"
    """Of the encoder in `predict` and `evaluate`, whatever it was trained in. `auto` is fp32, but on a GPU
    fp16 if that gives the same answers to some fixed texts. A run's own results are computed in `auto` if
    this is `auto`, and otherwise in fp32."""
