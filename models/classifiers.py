"""Image classifiers, a few blocks of each family."""

from models.layers import batch_norm, classifier, conv, conv_bn_relu, image_input, pool
from models.net import Example, Net, Value


def inception() -> Example:
    """Parallel branches with square and factorized kernels, joined by Concat."""
    net = Net("inception")
    x = conv_bn_relu(image_input(net), 16, 3, stride=2).op("LRN", size=5)
    x = x.op("MaxPool", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    for first, second in ((3, 3), ((1, 7), (7, 1))):
        branches = [
            conv_bn_relu(x, 8),
            conv_bn_relu(conv_bn_relu(x, 6), 8, 5),
            conv_bn_relu(conv_bn_relu(conv_bn_relu(x, 8), 12, first), 12, second),
            conv_bn_relu(pool(x, "AveragePool", 3), 4),
        ]
        x = net.concat(branches)
    return classifier(net.concat([conv_bn_relu(x, 16, 3, stride=2), pool(x, "MaxPool", 3, 2)]))


def resnext() -> Example:
    """Residual bottlenecks around grouped convolutions."""
    x = pool(conv_bn_relu(image_input(Net("resnext")), 16, 7, stride=2), "MaxPool", 3, 2)
    for width, stride in (32, 1), (32, 1), (64, 2):
        inner = conv_bn_relu(conv_bn_relu(x, width // 2), width // 2, 3, stride=stride, groups=8)
        shortcut = x if x.width == width else batch_norm(conv(x, width, stride=stride))
        x = (batch_norm(conv(inner, width)) + shortcut).op("Relu")
    return classifier(x)


def dpn() -> Example:
    """Dual path blocks: part of each block's channels is added as a residual, and the rest is appended."""
    net = Net("dpn")
    growth = 4
    x = conv_bn_relu(image_input(net), 10, 3, stride=2)
    for width, stride in (16, 1), (32, 2):
        projected = _activate_then_conv(x, width + 2 * growth, stride=stride)
        residual = projected.slice(1, 0, width)
        appended = projected.slice(1, width, projected.width)
        for block_stride in stride, 1:
            y = _activate_then_conv(_activate_then_conv(x, 16), 16, 3, stride=block_stride, groups=4)
            y = _activate_then_conv(y, width + growth)
            residual = residual + y.slice(1, 0, width)
            appended = net.concat([appended, y.slice(1, width, y.width)])
            x = net.concat([residual, appended])
    return classifier(batch_norm(x).op("Relu"))


def nasnet() -> Example:
    """A reduction cell and a normal cell, each summing pairs of separable convolutions and pools of two inputs."""
    net = Net("nasnet")
    width = 8
    stem = batch_norm(conv(image_input(net), 12, 3, stride=2))
    a = _project(stem, width)
    b = _project(stem, width)
    first = _separable(a, 5, 2) + _separable(b, 7, 2)
    second = pool(a, "MaxPool", 3, 2) + _separable(b, 7, 2)
    third = pool(a, "AveragePool", 3, 2) + _separable(b, 5, 2)
    reduced = net.concat([second, third, pool(first, "AveragePool", 3) + second, _separable(first, 3) + first])

    a = _project(reduced, width)
    b = _halve(stem, width)
    pairs = [
        _separable(a, 5) + _separable(b, 3),
        pool(a, "AveragePool", 3) + b,
        pool(b, "AveragePool", 3) + pool(b, "AveragePool", 3),
        _separable(a, 3) + a,
    ]
    return classifier(net.concat([b, *pairs]).op("Relu"))


def _activate_then_conv(x: Value, width: int, kernel: int = 1, *, stride: int = 1, groups: int = 1) -> Value:
    return conv(batch_norm(x).op("Relu"), width, kernel, stride=stride, groups=groups)


def _project(x: Value, width: int) -> Value:
    return batch_norm(conv(x.op("Relu"), width))


def _separable(x: Value, kernel: int, stride: int = 1) -> Value:
    """A depthwise convolution with TensorFlow's padding, then a pointwise one."""
    weights = x.net.random(x.width, 1, kernel, kernel, spread=1 / kernel)
    depthwise = x.op("Relu").op("Conv", weights, group=x.width, strides=[stride] * 2, auto_pad="SAME_UPPER")
    return batch_norm(conv(depthwise, x.width))


def _halve(x: Value, width: int) -> Value:
    """Half the size, from the even cells and the odd ones."""
    shifted = x.op("Pad", [0, 0, 0, 0, 0, 0, 1, 1]).op("Slice", [1, 1], [2**31] * 2, [2, 3])
    return batch_norm(x.net.concat([conv(pool(path, "AveragePool", 1, 2), width // 2) for path in (x, shifted)]))
