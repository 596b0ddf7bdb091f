"""Makes a network train, or answer, in fewer bits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from wcacl_fast.batching.packing import pack_all
from wcacl_fast.data.examples import Examples
from wcacl_fast.data.sequencer import Collector, Sequencer
from wcacl_fast.errors import InputError
from wcacl_fast.model.encoders import Encoder, PackedEncoder
from wcacl_fast.model.network import Network
from wcacl_fast.ops.int8 import FixedInt8, int8_linear
from wcacl_fast.ops.int16 import int16_linear

INTEGER_PRODUCTS = {"int8": int8_linear, "int16": int16_linear}

# Which channels are large is a trait of the encoder, and shows on any text. A fixed one keeps the answers
# independent of what else is asked.
PROBE = [
    ("My order #4471 came two weeks late, and the box was crushed. Can I have a refund of $39.90?",),
    ("What a lovely film!",),
    ("The committee met in Nairobi on 3 March 2019.", "Nobody knows where, or whether, it met."),
    ("Der Zug fährt um acht Uhr ab; 火车八点出发。",),
    ("If the pressure rises, the valve opens, so that the tank (see figure 2) cannot burst",),
]
PROBE_LENGTH = 48


def require_packed(encoder: Encoder, key: str, value: str) -> PackedEncoder:
    if not isinstance(encoder, PackedEncoder):
        raise InputError(
            f'{key} is "{value}", which needs an encoder that runs without padding, and this '
            f"{encoder.config.model_type} model does not. Remove the key."
        )
    return encoder


def train_in(precision: str, encoder: Encoder) -> None:
    """Floats need nothing here: a back end casts the weights."""
    if precision in INTEGER_PRODUCTS:
        require_packed(encoder, "train.precision", precision).multiply_with(INTEGER_PRODUCTS[precision])


def lowered(network: Network, precision: str, tokenizer: Any, device: torch.device) -> Network:
    """The same network, on the device and no longer trained. Its heads and embedding tables stay in fp32."""
    encoder = network.to(device).requires_grad_(False).encoder
    if precision in ("bf16", "fp16"):
        tables = {id(table) for table in encoder.tables()}
        for parameter in (*encoder.parameters(), *network.adapters.parameters()):
            if id(parameter) not in tables:
                parameter.data = parameter.data.to(torch.bfloat16 if precision == "bf16" else torch.float16)
    elif precision == "int8":
        encoder, products = require_packed(encoder, "predict.precision", precision), FixedInt8()
        probe = pack_all(examples_of(PROBE, tokenizer, min(PROBE_LENGTH, encoder.max_length))).to(device)
        encoder.multiply_with(products.observe)
        with torch.no_grad():
            for first_only in (False, True):  # the last layer then uses its weights in other pieces
                encoder(probe, None, first_only)
        encoder.multiply_with(products.apply)
    return network


def examples_of(rows: Sequence[tuple[str, ...]], tokenizer: Any, max_length: int) -> Examples:
    """Makes unlabelled examples of a few texts and pairs."""
    collector, sequencer = Collector(), Sequencer.of(tokenizer)
    for texts in rows:
        collector.add(next(sequencer.encode([texts], max_length)))
    return collector.examples(np.zeros((len(rows), 1)))
