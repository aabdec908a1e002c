"""A diffusion model's denoiser."""

import math

import numpy as np

from models.layers import dense, image_input, integer_conv, silu, upsample
from models.net import Example, Net, Value

_LATENT_CHANNELS = 4
_WIDTH = 16
_CONTEXT_WIDTH = 12
_GROUPS = 4


def unet() -> Example:
    """A diffusion UNet with ConvInteger layers, a timestep embedding and cross-attention. Sides must be even."""
    net = Net("unet")
    latent = image_input(net, "latent", _LATENT_CHANNELS)
    time = _timestep_embedding(net.input("timestep", np.int64, ["batch"]))
    context = net.input("context", np.float32, ["batch", "tokens", _CONTEXT_WIDTH], width=_CONTEXT_WIDTH)
    skip = _residual_block(integer_conv(latent, _WIDTH, 3), time, _WIDTH)
    x = _residual_block(integer_conv(skip, _WIDTH, 3, stride=2), time, 2 * _WIDTH)
    x = integer_conv(upsample(x + _cross_attention(_group_norm(x), context)), _WIDTH, 3)
    x = _residual_block(net.concat([x, skip]), time, _WIDTH)
    noise = integer_conv(silu(_group_norm(x)), _LATENT_CHANNELS, 3)
    net.output("noise", noise, np.float32, ["batch", _LATENT_CHANNELS, "height", "width"])
    feeds = [
        {
            "latent": net.random(batch, _LATENT_CHANNELS, *sides),
            "timestep": net.rng.integers(0, 1000, batch),
            "context": net.random(batch, tokens, _CONTEXT_WIDTH),
        }
        for batch, sides, tokens in ((1, (16, 16), 5), (2, (12, 20), 9))
    ]
    return net.example(*feeds)


def _timestep_embedding(timestep: Value) -> Value:
    net = timestep.net
    half = _WIDTH // 2
    frequencies = (net.op("Range", 0.0, float(half), 1.0) * (-math.log(10_000) / half)).op("Exp")
    angles = (timestep.cast(np.float32).op("Unsqueeze", [1]) * frequencies).with_width(half)
    return silu(dense(net.concat([angles.op("Cos"), angles.op("Sin")]), 2 * _WIDTH))


def _group_norm(x: Value) -> Value:
    net = x.net
    ones = np.ones(_GROUPS, np.float32)
    normal = x.reshape(0, _GROUPS, -1).op("InstanceNormalization", ones, 0 * ones).op("Reshape", x.op("Shape"))
    return normal * net.random(x.width, 1, 1, spread=0.1, mean=1) + net.random(x.width, 1, 1, spread=0.1)


def _residual_block(x: Value, time: Value, width: int) -> Value:
    y = integer_conv(silu(_group_norm(x)), width, 3) + dense(time, width).op("Unsqueeze", [2, 3])
    return integer_conv(silu(_group_norm(y)), width, 3) + (x if x.width == width else integer_conv(x, width))


def _cross_attention(x: Value, context: Value) -> Value:
    queries = dense(x.reshape(0, x.width, -1).transpose(0, 2, 1), x.width)
    scores = queries @ dense(context, x.width).transpose(0, 2, 1) * x.width**-0.5
    mixed = dense(scores.op("Softmax", axis=-1) @ dense(context, x.width), x.width)
    return mixed.transpose(0, 2, 1).op("Reshape", x.op("Shape"))
