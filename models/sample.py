"""The README's sample."""

import numpy as np

from models.layers import batch_norm, conv, integer_conv, upsample
from models.net import Example, Net


def sample() -> Example:
    """A tiny segmenter with a ConvInteger, a Resize and a Range, and a few nodes to optimize away."""
    net = Net("sample")
    image = net.input("image", np.float32, ["batch", 3, 32, 32], width=3)
    features = integer_conv(image, 16, 3, stride=2).op("Relu")
    columns = net.op("Range", 0, features.size(3), 1).cast(np.float32) / 16.0
    features = batch_norm(conv(features + columns, 16, 3)).op("Relu")
    net.output("mask", upsample(conv(features, 4), "linear").op("Softmax", axis=1), np.float32, ["batch", 4, 32, 32])
    return net.example({"image": net.random(1, 3, 32, 32)}, {"image": net.random(3, 3, 32, 32)})
