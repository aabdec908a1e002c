"""Arrays that are as strict, and as careless, as CuPy's: they never mix with NumPy's, and indices wrap around."""

import contextlib

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from onnx_opt.rewriter.ops.math import special


class DeviceArray(NDArrayOperatorsMixin):
    device = contextlib.nullcontext()

    def __init__(self, array):
        self.array = np.asarray(array)

    @property
    def __cuda_array_interface__(self):
        return self.array.__array_interface__

    def get(self):
        return self.array.copy()

    def set(self, values):
        assert (self.dtype, self.shape) == (values.dtype, values.shape)
        assert self.flags.c_contiguous
        self.array[...] = values

    def item(self):
        return self.array.item()

    def tolist(self):
        return self.array.tolist()

    def __array__(self, *_, **__):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        return _on_device(getattr(ufunc, method))(*inputs, **keywords)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.array, name)
        return _on_device(found) if callable(found) else DeviceArray(found) if name in ("T", "real", "imag") else found

    def __getitem__(self, key):
        return DeviceArray(self.array[self._wrapped(key)])

    def __setitem__(self, key, value):
        self.array[self._wrapped(key)] = _unwrapped(value)

    def __len__(self):
        return len(self.array)

    def __bool__(self):
        return bool(self.array)

    def __int__(self):
        return int(self.array)

    def __float__(self):
        return float(self.array)

    def _wrapped(self, key):
        if isinstance(key, DeviceArray) and key.dtype.kind == "i":
            return key.array % max(len(self), 1)
        return _unwrapped(key, strict=False)


class Namespace:
    def __getattr__(self, name):
        return _Function(getattr(np, name))

    def asarray(self, value, dtype=None):
        return DeviceArray(np.array(_unwrapped(value, strict=False), dtype))

    def take(self, x, indices, axis):
        return DeviceArray(np.take(x.array, _unwrapped(indices, strict=False), axis, mode="wrap"))

    def take_along_axis(self, x, indices, axis):
        return DeviceArray(np.take_along_axis(x.array, indices.array % max(x.shape[axis], 1), axis))

    def erf(self, x):
        return DeviceArray(special.erf(np, x.array))

    def integer_matmul(self, a, b):
        return DeviceArray(np.matmul(a.array.astype(np.int32), b.array.astype(np.int32)))


class _Function:
    """A function, or a module or ufunc that has more of them."""

    def __init__(self, function):
        self._function = function

    def __call__(self, *arguments, **keywords):
        return _on_device(self._function)(*arguments, **keywords)

    def __getattr__(self, name):
        return _Function(getattr(self._function, name))


def _on_device(function):
    def call(*arguments, **keywords):
        return _wrapped(function(*_unwrapped(arguments), **{key: _unwrapped(x) for key, x in keywords.items()}))

    return call


def _wrapped(result):
    if isinstance(result, list | tuple):
        return tuple(map(_wrapped, result))
    return DeviceArray(result) if isinstance(result, np.ndarray | np.generic) else result


def _unwrapped(value, *, strict=True):
    if isinstance(value, list | tuple):
        return type(value)(_unwrapped(each, strict=strict) for each in value)
    if strict and isinstance(value, np.ndarray):
        raise TypeError("an operand is on the host")
    return value.array if isinstance(value, DeviceArray) else value
