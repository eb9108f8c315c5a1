import copy

import pytest
import torch
from torch import nn

from oarlock.tasks.gpt import GPT, Attention

pytestmark = pytest.mark.unit


def small():
    return GPT(vocabulary=11, context=8, layers=2, width=16, heads=4, dropout=0.1)


def test_a_position_sees_nothing_that_follows_it():
    model, ids = small().eval(), torch.randint(11, (2, 8))
    torch.testing.assert_close(model(ids)[:, :5], model(ids[:, :5]))


def test_the_head_is_tied_to_the_tokens():
    model = small()
    assert model.head.weight is model.tokens.weight


def test_attention_split_by_heads_sums_to_the_unsharded_one():
    full, hidden = Attention(16, 4, 0.0), torch.randn(2, 8, 16)
    total = full.out.bias
    for columns in torch.arange(16).chunk(2):
        rows = torch.cat([columns + 16 * part for part in range(3)])
        half = copy.deepcopy(full)
        half.qkv.weight, half.qkv.bias = (
            nn.Parameter(full.qkv.weight[rows]),
            nn.Parameter(full.qkv.bias[rows]),
        )
        half.out.weight, half.out.bias = nn.Parameter(full.out.weight[:, columns]), None
        total = total + half(hidden)
    torch.testing.assert_close(total, full(hidden))


def test_init_weights_fills_exactly_one_modules_own_parameters():
    model = small()
    for module in model.modules():
        for parameter in model.parameters():
            nn.init.constant_(parameter, torch.nan)
        model._init_weights(module)
        filled = {parameter for parameter in model.parameters() if parameter.isfinite().all()}
        assert filled == set(module.parameters(recurse=False))
