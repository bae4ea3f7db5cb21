"""Convolutions by Winograd's method give PyTorch's values and gradients."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from dgcli.models.winograd import WinogradConv2d, use_winograd


def pair(inputs=64, outputs=80):
    torch.manual_seed(0)
    plain = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    fast = copy.deepcopy(plain)
    use_winograd(fast)
    return plain, fast


def assert_close(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert 0 < (one - other).norm() / other.norm() < 1e-5


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("shape", [(17, 7, 7), (9, 30, 25), (70, 1, 2)])
def test_values_and_gradients_of_first_and_second_order(shape, layout):
    x = torch.randn(shape[0], 64, *shape[1:]).contiguous(memory_format=layout).requires_grad_()

    def results(layer):
        y = layer(x).tanh_()
        gradients = torch.autograd.grad(y.square().sum(), [x, layer.weight], create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in gradients)
        return y, *gradients, *torch.autograd.grad(penalty, [x, layer.weight])

    plain, fast = pair()
    assert_close(results(fast), results(plain))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_for_each_image():
    x = torch.randn(3, 1, 64, 32, 32)

    def gradients(layer):
        of_one = grad(lambda weight, image: functional_call(layer, {"weight": weight}, image).square().sum())
        return vmap(of_one, in_dims=(None, 0))(layer.weight.detach(), x)

    plain, fast = pair()
    assert_close(gradients(fast), gradients(plain))


def test_predictions_and_half_precision_are_left_to_pytorch():
    plain, fast = pair()
    x = torch.randn(4, 64, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(fast(x), plain(x))
    assert torch.equal(fast.eval()(x), plain(x))


@pytest.mark.parametrize(
    "change",
    [{"stride": 2}, {"dilation": 2}, {"padding": 0}, {"groups": 2}, {"bias": True}, {"padding_mode": "reflect"}],
)
def test_other_convolutions_stay_as_they_are(change):
    layer = nn.Conv2d(64, 64, 3, **{"padding": 1, "bias": False} | change)
    use_winograd(layer)
    assert not isinstance(layer, WinogradConv2d)
