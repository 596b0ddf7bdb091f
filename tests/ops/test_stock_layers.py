"""The ops and their references, put together as layers, against the layers of `transformers`."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DebertaV2Config, ModernBertConfig, MPNetConfig
from transformers.models.deberta_v2 import modeling_deberta_v2 as deberta
from transformers.models.modernbert import modeling_modernbert as modernbert
from transformers.models.mpnet import modeling_mpnet as mpnet

from wcacl_fast.ops import mode
from wcacl_fast.ops.attention import Disentangled, DistanceBias, Rotary, attention, first_token_attention
from wcacl_fast.ops.geglu import geglu
from wcacl_fast.ops.pre_norm import add_layer_norm, layer_norm

LENGTHS, LONGEST, WIDTH, HEADS = [5, 150, 1, 67], 150, 24, 2
SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "intermediate_size": 20, "num_hidden_layers": 1}
OFFSETS = torch.tensor([0, *LENGTHS]).cumsum(0).int()
REAL = torch.arange(LONGEST) < torch.tensor(LENGTHS)[:, None]
DISTANCES = torch.arange(1 - LONGEST, LONGEST)


@pytest.fixture(autouse=True, params=[mode.NATIVE, mode.REFERENCE])
def kernels(request):
    with mode.using_kernels(request.param):
        yield


def padded(x):
    return pad_sequence(x.split(LENGTHS), batch_first=True)


def additive(visible):
    return torch.where(visible, 0, torch.finfo().min)


def attend(qkv, **options):
    """Each sequence's first row comes from `first_token_attention` and `attention` in equal parts."""
    layout = None, OFFSETS, HEADS, LONGEST, None
    every = attention(qkv, *layout, **options)
    first = first_token_attention(qkv[OFFSETS[:-1], :WIDTH], qkv[:, WIDTH:], *layout, **options)
    return every.index_add(0, OFFSETS[:-1], (first - every[OFFSETS[:-1]]) / 2)


def assert_same(cpu, ours, stock, *weights):
    cpu.assert_same(lambda x, *_: ours(x), lambda x, *_: stock(x), cpu.random(sum(LENGTHS), WIDTH), *weights)


@pytest.mark.parametrize("layer_type", ["full_attention", "sliding_attention"])
def test_modernbert(cpu, layer_type):
    sizes = SIZES | {"num_hidden_layers": 2, "layer_types": [layer_type] * 2}
    config = ModernBertConfig(**sizes, local_attention=24, attn_implementation="eager")
    layer, angles = modernbert.ModernBertEncoderLayer(config, 1), modernbert.ModernBertRotaryEmbedding(config)
    is_local, steps = layer_type == "sliding_attention", torch.arange(LONGEST)[None]

    def stock(x):
        local = modernbert.create_bidirectional_sliding_window_mask
        make_mask = local if is_local else modernbert.create_bidirectional_mask
        mask = make_mask(config=config, inputs_embeds=padded(x), attention_mask=REAL)
        return layer(padded(x), mask, angles(x, steps, layer_type))[REAL]

    def ours(x):
        theta = config.rope_parameters[layer_type]["rope_theta"]
        rotary = Rotary.at(steps.expand_as(REAL)[REAL], WIDTH // HEADS, theta)
        qkv = layer.attn.Wqkv(layer_norm(x, layer.attn_norm.weight, None, config.norm_eps))
        context = attend(qkv, window=config.sliding_window if is_local else None, positions=rotary)
        branch = layer.attn.Wo(context)
        stream, normed = add_layer_norm(branch, None, x, layer.mlp_norm.weight, None, config.norm_eps, None)
        return stream + layer.mlp.Wo(geglu(layer.mlp.Wi(normed)))

    assert_same(cpu, ours, stock, *layer.parameters())


def test_mpnet(cpu):
    encoder = mpnet.MPNetEncoder(MPNetConfig(**SIZES)).eval()
    layer, table = encoder.layer[0].attention.attn, encoder.relative_attention_bias.weight

    def stock(x):
        bias = encoder.compute_position_bias(padded(x))
        return layer(padded(x), additive(REAL[:, None, None]), bias)[0][REAL]

    def ours(x):
        bias = DistanceBias(table[encoder.relative_position_bucket(DISTANCES)].T)
        return layer.o(attend(torch.cat([layer.q(x), layer.k(x), layer.v(x)], 1), positions=bias))

    assert_same(cpu, ours, stock, table, *layer.parameters())


@pytest.mark.parametrize(("buckets", "span"), [(16, 64), (-1, 20), (256, 512)])
@pytest.mark.parametrize("terms", [["c2p", "p2c"], ["c2p"], ["p2c"]])
def test_deberta(cpu, terms, buckets, span):
    relative = {"pos_att_type": terms, "position_buckets": buckets, "max_relative_positions": span}
    config = DebertaV2Config(**SIZES, **relative, relative_attention=True, share_att_key=True)
    layer = deberta.DisentangledSelfAttention(config).eval()
    table = cpu.random(2 * layer.pos_ebd_size, WIDTH)

    def stock(x):
        return layer(padded(x), REAL[:, None, None] & REAL[:, None, :, None], rel_embeddings=table)[0][REAL]

    def ours(x):
        offsets = deberta.make_log_bucket_position(-DISTANCES, buckets, span) if buckets > 0 else -DISTANCES
        index = (offsets + layer.pos_ebd_size).clamp(0, len(table) - 1).int()
        reached = table[index.min() : index.max() + 1]
        keys = layer.key_proj(reached) if "c2p" in terms else None
        queries = layer.query_proj(reached) if "p2c" in terms else None
        qkv = torch.cat([layer.query_proj(x), layer.key_proj(x), layer.value_proj(x)], 1)
        return attend(qkv, positions=Disentangled(keys, queries, index - index.min(), 1 + len(terms)))

    assert_same(cpu, ours, stock, table, *layer.parameters())
