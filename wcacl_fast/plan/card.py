"""The rules that follow the machine: the precision, the rows of a step, the steps and the size of a pass."""

import math
from typing import NamedTuple

from wcacl_fast.config import TrainConfig
from wcacl_fast.hardware import DTYPES, GIB, TOKENS_A_PASS, Machine
from wcacl_fast.model.encoders import Encoder, PackedEncoder
from wcacl_fast.model.network import Network
from wcacl_fast.plan.choice import Choice

_USUAL_ROWS, _MOST_ROWS = 32, 512  # a step. The recipe's rate is for the former
_ROWS_OF_THE_HIGHEST_RATE = 256
_USUAL_BATCH, _USUAL_BATCHES, _MOST_BATCHES = 8, 4, 16
_LEAST_STEPS, _AMPLE_STEPS = 60, 1000
# A card should compute for much longer than the host needs to issue a step and the ranks to sum it.
_SECONDS_OF_A_FULL_STEP, _SECONDS_OF_AN_EMPTY_STEP = 0.05, 0.01

_FEWEST_TOKENS, _MOST_TOKENS = 256, 32_768
_FOR_LIBRARIES = GIB  # NCCL's buffers, cuBLAS's workspace and compiled kernels
_FOR_A_PASS = 0.4  # of what is left. CUDA graphs keep one pass's memory while a warm-up takes as much again
_BYTES_OF_A_SCORE = 9  # the softmax in fp32, dropout's mask, and their product


class Workload(NamedTuple):
    rows: float  # of all tasks, with those that they share counted once
    length: float  # a row's mean tokens
    tasks: int
    flops_per_token: float  # forwards and backwards
    unlabelled: int = 0  # rows besides, which a teacher has answered

    @property
    def rows_to_train(self) -> float:
        """Ten passes over a thousand rows, falling to two over a million. A student takes at least three."""
        of_labelled = min(max(10 * (1000 / self.rows) ** 0.25, 2), 10) * self.rows
        return max(of_labelled, 3 * (self.rows + self.unlabelled)) if self.unlabelled else of_labelled


def precision(machine: Machine) -> Choice[str]:
    reasons = {
        "bf16": "the hardware multiplies in it",
        "fp16": "these cards have tensor cores, but no bf16",
        "fp32": "the hardware would only emulate 16 bits",
    }
    return Choice(machine.best_precision, reasons[machine.best_precision])


def batch(machine: Machine, workload: Workload) -> Choice[tuple[int, int]]:
    """The rows of a batch and the batches of a step.

    The sampler runs once a batch, so batches are few and large. Each is of one task, so more tasks get more.
    """
    if not machine.on_gpu:
        return Choice((_USUAL_BATCH, _USUAL_BATCHES), "a CPU is busy with any batch")
    flops = machine.flops_in_an_hour / 3600 * _SECONDS_OF_A_FULL_STEP
    cards = "the card" if machine.devices == 1 else f"{machine.devices} cards"
    limit, reason = min(
        (flops / (workload.flops_per_token * workload.length), f"keep {cards} busy"),
        (workload.rows_to_train / _AMPLE_STEPS, "leave these examples enough steps"),
        (_MOST_ROWS, "are as many as a step gains from"),
    )
    rows = _power_of_two(max(limit, _USUAL_ROWS))
    batches = min(max(_power_of_two(workload.tasks), _USUAL_BATCHES), _MOST_BATCHES, rows // _USUAL_BATCH)
    return Choice((rows // batches, batches), f"{rows} rows a step {reason}")


def rate_factor(machine: Machine, rows_a_step: int) -> Choice[float]:
    """Adam's rate grows as the root of the rows, and then stays, lest the encoder diverge."""
    if not machine.on_gpu or rows_a_step <= _USUAL_ROWS:
        return Choice(1.0, "")
    factor = math.sqrt(min(rows_a_step, _ROWS_OF_THE_HIGHEST_RATE) / _USUAL_ROWS)
    return Choice(factor, f", at {rows_a_step} rows a step")


def steps(machine: Machine, workload: Workload, rows_a_step: int) -> Choice[int]:
    """As many as the data wants, or about an hour's."""
    wanted = max(round(workload.rows_to_train / rows_a_step), _LEAST_STEPS)
    in_an_hour = machine.flops_in_an_hour / (workload.flops_per_token * workload.length * rows_a_step)
    if machine.on_gpu:
        in_an_hour = min(in_an_hour, 3600 / _SECONDS_OF_AN_EMPTY_STEP)
    count = min(wanted, max(round(in_an_hour), _LEAST_STEPS))
    rows = workload.rows + workload.unlabelled
    reason = f"{count * rows_a_step / rows:.2g} passes over {rows:,.0f} examples"
    if count < wanted:
        reason += ", and more would take long here: set train.minutes for that"
    return Choice(count, reason)


def max_tokens(
    machine: Machine, network: Network, train: TrainConfig, longest: int, zero_stage: int = 0
) -> Choice[int]:
    """The tokens of a pass, for rows of up to `longest`. Ask before a back end takes the weights apart.

    It does not bind a run's result, and so follows the card at hand also on resuming.
    """
    if train.max_tokens:
        return Choice(train.max_tokens, "as it is set")
    if not machine.on_gpu:
        return Choice(TOKENS_A_PASS["cpu"], "larger passes are no faster on a CPU")
    float_size = DTYPES.get(train.precision, DTYPES["fp32"]).itemsize
    state = state_bytes(network, float_size, machine.devices if zero_stage else 1)
    room = _FOR_A_PASS * (machine.memory - _FOR_LIBRARIES - state)
    encoder, tokens = network.encoder, _MOST_TOKENS
    pads = _pads(encoder, has_flash="bf16" in machine.precisions and float_size == 2)
    while tokens > _FEWEST_TOKENS:
        keys = min(longest, tokens) if pads else 0  # a longer row is a pass of its own at any size
        if tokens * kept_bytes(encoder, float_size, keys, train.activation_checkpointing) <= room:
            break
        tokens //= 2
    return Choice(
        tokens, f"of {machine.memory / GIB:.0f} GiB free, weights and optimiser take {state / GIB:.1f}"
    )


def kept_bytes(encoder: Encoder, float_size: int, keys: int, recomputes: bool = False) -> int:
    """What a pass keeps of each token for its gradient. Padded attention keeps a score for each of `keys`."""
    config = encoder.config
    width, depth = config.hidden_size, config.num_hidden_layers
    if isinstance(encoder, PackedEncoder):
        inner, relative = encoder.matrices()["up"].outputs, encoder.has_relative_positions
    else:  # its activation may be written as several ops
        inner, relative = 3 * getattr(config, "intermediate_size", 4 * width), False
    layer = float_size * (10 * width + 2 * inner)
    if keys:  # the tiles are copies, which PyTorch's plainest kernel makes in fp32
        scores = getattr(config, "num_attention_heads", 1) * keys * (2 if relative else 1)
        layer += 4 * 4 * width + _BYTES_OF_A_SCORE * scores
    layers = layer + depth * 2 * float_size * width if recomputes else depth * layer
    return layers + 4 * 4 * width  # the embeddings and the heads' input, in fp32


def state_bytes(network: Network, float_size: int, shards: int) -> int:
    """The weights, their gradient, and a shard of the masters, the moments and the gradient in fp32.

    ZeRO's step and a graph's check each copy the whole gradient, but never at the same time.
    """
    weights = sum(parameter.numel() for parameter in network.parameters())
    trained = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
    return float_size * (weights + 2 * trained) + 4 * 4 * trained // shards


def _pads(encoder: Encoder, has_flash: bool) -> bool:
    if not isinstance(encoder, PackedEncoder) or encoder.has_relative_positions:
        return True
    head_size = encoder.config.hidden_size // encoder.config.num_attention_heads
    return not has_flash or head_size > 128


def _power_of_two(most: float) -> int:
    return 1 << (int(most).bit_length() - 1)
