"""Thin versions of the usual architectures, each with a function from a size to a feed."""

import numpy as np

from models import layers
from models.llama import SMALL, llama, step_feed
from models.net import Net

WIDTH, HEADS, VOCABULARY = 64, 2, 50


def encoder(depth=4):
    net = Net("encoder", opset=23)
    ids, mask = (net.input(name, np.int64, ["batch", "length"]) for name in ("ids", "mask"))
    positions = net.op("Range", np.int64(0), ids.op("Shape").op("Gather", np.int64(1)), np.int64(1))
    x = net.op("Gather", net.random(VOCABULARY, WIDTH), ids) + net.op("Gather", net.random(512, WIDTH), positions)
    seen = mask.cast(bool).op("Unsqueeze", np.array([1, 2]))
    x = _norm(x)
    for _ in range(depth):
        x = _norm(x + _attention(x, x, seen))
        x = _norm(x + layers.dense(layers.dense(x, 2 * WIDTH).op("Gelu").with_width(2 * WIDTH), WIDTH))
    net.output("y", x, np.float32, ["batch", "length", WIDTH])

    def feed(length):
        ids = np.random.default_rng(length).integers(VOCABULARY, size=(1, length))
        return {"ids": ids, "mask": (np.arange(length)[None] < length - 1).astype(np.int64)}

    return net.example().model, feed


def decoder():
    def feed(past):
        cache = [np.ones((1, SMALL.cached_heads, past, SMALL.head_width), np.float32) for _ in SMALL.cache_slots]
        return step_feed(SMALL, np.array([[7]]), cache)

    return llama().model, feed


def resnet():
    net = Net("resnet")
    x = layers.pool(layers.conv_bn_relu(layers.image_input(net), 16, 7, stride=2), "MaxPool", 3, 2)
    for width in (32, 64):
        x = layers.conv_bn_relu(x, width, 3, stride=2)
        for _ in range(2):
            inner = layers.conv_bn_relu(layers.conv_bn_relu(x, width // 2), width // 2, 3)
            x = (x + layers.conv(inner, width)).op("Relu").with_width(width)
    return layers.classifier(x).model, _image


def segformer():
    net = Net("segformer", opset=23)
    image = layers.conv(layers.image_input(net), WIDTH, 7, stride=4)
    x = _norm(_tokens(image))
    x = x + _attention(x, _tokens(layers.conv(image, WIDTH, 3, stride=4)))
    mixed = net.op("Reshape", x.transpose(0, 2, 1), image.op("Shape")).with_width(WIDTH)
    mixed = mixed.op("AveragePool", kernel_shape=[3, 3], pads=[1, 1, 1, 1]).with_width(WIDTH)
    y = layers.upsample(layers.conv(layers.conv(mixed, WIDTH, 3, groups=WIDTH), 8), "linear")
    net.output("y", y, np.float32, ["batch", 8, "rows", "columns"])
    return net.example().model, _image


def _image(size):
    return {"image": np.ones((1, 3, 8 * size, 8 * size + 32), np.float32)}


def _tokens(image):
    return image.reshape(0, WIDTH, -1).transpose(0, 2, 1).with_width(WIDTH)


def _norm(x):
    return x.op("LayerNormalization", x.net.random(WIDTH, mean=1, spread=0.1), x.net.random(WIDTH)).with_width(WIDTH)


def _attention(x, memory, *mask):
    q, k, v = (layers.dense(source, WIDTH) for source in (x, memory, memory))
    return layers.dense(q.op("Attention", k, v, *mask, q_num_heads=HEADS, kv_num_heads=HEADS).with_width(WIDTH), WIDTH)
