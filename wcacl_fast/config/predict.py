"""The table [predict]."""

from typing import Literal

from wcacl_fast.config.section import Section


class PredictConfig(Section):
    precision: Literal["fp32", "bf16", "int8"] = "fp32"
    """Of the encoder in `predict` and `evaluate`, whatever it was trained in. A run's own results are always
    computed in fp32."""
