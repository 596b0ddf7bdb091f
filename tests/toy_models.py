"""Small random encoders of each family, and random examples to run through them."""

from dataclasses import replace

import numpy as np
import torch
import transformers
from toy_data import LETTERS

from wcacl_fast.batching.packing import Item, Wanted, pack
from wcacl_fast.config import ModelConfig, TrainConfig
from wcacl_fast.data.examples import Examples, Head, offsets_of
from wcacl_fast.kinds import KINDS
from wcacl_fast.model.adapters import ADAPTER_TYPES
from wcacl_fast.model.loading import load_base
from wcacl_fast.model.parameters import freeze
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.feeder import Feeder
from wcacl_fast.training.ranks import Ranks

PACKED = ("bert", "distilbert", "roberta", "electra", "mpnet", "deberta-v2", "modernbert")
PADDED = ("camembert", "albert")
# What the real models of a family set, with windows and buckets so small that toy texts go beyond them.
FAMILY_SETTINGS = {
    "electra": {"embedding_size": 11},
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": "p2c|c2p",
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
    },
    "modernbert": {"local_attention": 8, "classifier_pooling": "mean"}
    | {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")},
}
POSITIONS = 70
HEADS = (
    Head("topic", "classification", ("a", "b", "c")),
    Head("stars", "regression", ("stars",)),
    Head("spam", "classification", ("no", "yes")),
    Head("qa", "qa", ("start", "end")),
)
CPU = torch.device("cpu")


def random_model(family, kind="AutoModel", width=39, heads=3, **settings):
    """No size is a multiple of a vector's, and no bias or LayerNorm keeps its neutral first value."""
    if family == "modernbert":  # rotary positions turn pairs of a head's columns
        width += width % (2 * heads)
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": 2}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 2 * width + 5
    sizes |= {"vocab_size": len(LETTERS), "max_position_embeddings": POSITIONS}
    config = transformers.AutoConfig.for_model(family, **sizes | FAMILY_SETTINGS.get(family, {}) | settings)
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.6 / width**0.5
    return model


def save(model, folder):
    model.save_pretrained(folder)
    LETTERS.save_pretrained(folder)
    return str(folder)


def network(folder, dropout=0.0, heads=HEADS, pooling=None):
    return load_base(folder, dropout, pooling=pooling).network(heads, {head.name: dropout for head in heads})


def backend(folder, device=CPU, dropout=0.0, kind=PlainBackend, arguments=(), **train):
    train = TrainConfig(**{"precision": "fp32"} | train)
    return kind(freeze(network(folder, dropout), train), train, Ranks(device), *arguments)


def random_items(lengths, head=0, seed=0, vocabulary=None):
    """Sequences with valid targets for `HEADS[head]`, and none of the tokens that a family pads with."""
    random = np.random.default_rng([seed, head])
    offsets, count = offsets_of(lengths), len(lengths)
    if HEADS[head].kind == "qa":
        targets = np.sort(random.integers(np.array(lengths)[:, None], size=(count, 2)))
    elif HEADS[head].kind == "regression":
        targets = random.normal(size=(count, 1))
    else:
        targets = random.integers(len(HEADS[head].labels), size=(count, 1))
    examples = Examples(
        tokens=random.integers(5, vocabulary or len(LETTERS), offsets[-1], dtype=np.int32),
        segments=np.concatenate([np.arange(length) > length // 2 for length in lengths]).astype(np.uint8),
        offsets=offsets,
        targets=targets.astype(np.float32),
        rows=np.arange(count),
    )
    return [Item(examples, number, length, head) for number, length in enumerate(lengths)]


def random_batches(seed=0, spans=True):
    """One batch for each head, of unequal sizes."""
    lengths = [[7, 1, 33], [64, 2], [17, 16, 15, 5], [9, 40]][: 3 + spans]
    return [random_items(own, head, seed) for head, own in enumerate(lengths)]


def losses(model, items, key=None):
    return model(pack(items, wanted=Wanted(per_token=True)), key)[0]


def logits(model, batch, head):
    """`head` is a `Head` of the model."""
    wanted = Wanted(KINDS[head.kind].per_token, logits=(model.heads.index(head.name),))
    return model(replace(batch, wanted=wanted))[0]


def gradients(module):
    return {name: p.grad.float().cpu().clone() for name, p in module.named_parameters()}


def assert_same(actual, expected, tolerance=1e-4):
    """Each tensor is within `tolerance` of its largest value, or of a hundredth of the largest of all.

    The floor is for gradients that are zero but for rounding, such as that of the keys' bias.
    """
    assert actual.keys() == expected.keys()
    floor = max(value.abs().max().item() for value in expected.values()) / 100
    for name, value in expected.items():
        error, size = (actual[name] - value).abs().max().item(), value.abs().max().item()
        assert error <= tolerance * max(size, floor), f"{name} is off by {error:g} in {size:g}"


def adapted(folder, adapter, heads=HEADS, dropout=0.0, types=None, **keys):
    """With an adapter for each head, none of whose weights is zero."""
    pretrained = load_base(folder, dropout)
    model = ModelConfig(dropout=dropout, pal_heads=2, lora_rank=3, lora_scale=0.7, **keys)
    design = adapter and ADAPTER_TYPES[adapter].design_for(model, pretrained.encoder.config.hidden_size)
    network = pretrained.network(heads, {head.name: dropout for head in heads}, 0, types, design)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in (*network.adapters.parameters(), *network.heads.types.parameters()):
            parameter += torch.randn(parameter.shape, generator=generator) * 0.15
    return network


def assert_frozen_parts_are_free(backend):
    """Of two layers, the lower is frozen. An output that needs no gradient has no activations behind it."""
    encoder, in_graph = backend.network.encoder, []
    for layer in encoder.layer_list():
        layer.register_forward_hook(
            lambda _, __, out: in_graph.append(
                any(x.requires_grad for x in torch.utils._pytree.tree_leaves(out) if torch.is_tensor(x))
            )
        )
    Feeder(backend, max_tokens=1000).learn(random_batches(), 0, 0)
    assert in_graph[:2] == [False, True]
    frozen = {name for name in backend.gather() if "embed" in name or ".0." in name}
    assert not frozen and all(p.grad is None for p in encoder.layer_list()[0].parameters())
    assert all(backend.gather(moment).keys() == backend.gather().keys() for moment in backend.moments)
