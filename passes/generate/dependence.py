"""Which tensors depend on the text, and which on how much of it there is."""

from __future__ import annotations

from onnx_opt.passes.generate.signature import Signature
from onnx_opt.passes.generate.sizes import PAST, atom_of, atoms_in
from onnx_opt.rewriter import Graph, Tensor
from onnx_opt.rewriter.ir.dims import Dim


class Dependence:
    """Sorts a decoder's tensors into three kinds. Those of none are the same whatever the cache holds."""

    def __init__(self, graph: Graph, signature: Signature) -> None:
        named = {tensor.name: tensor for tensor in graph.inputs}
        caches = {named[name] for name in signature.caches}
        self.activations = {named[signature.tokens], *caches}
        """Computed from the values of tokens."""
        self.varying = {named[name] for name in (signature.mask, signature.slots) if name}
        """Computed from the cache's length or the attention mask, and from no token."""
        self.sizes: list[Tensor] = []
        """Sizes such as the batch, which do not change but are read from a tensor that grows."""
        for node in graph.nodes:
            read = node.reads()
            if node.is_op("Shape", "Size"):
                varies = read[0] in self.varying or any(map(grows, read[0].shape or (PAST,)))
            elif not self.activations.isdisjoint(read):
                self.activations.update(node.outputs)
                continue
            else:
                varies = not self.varying.isdisjoint(read)
            for tensor in node.outputs if varies else ():
                if _holds_steady_sizes(tensor):
                    self.sizes.append(tensor)
                else:
                    self.varying.add(tensor)


def grows(size: Dim) -> bool:
    """Whether this size may change with the cache's length."""
    return any(atom == atom_of(PAST) or atom.kind == "unknown" for atom in atoms_in(size))


def _holds_steady_sizes(tensor: Tensor) -> bool:
    value = tensor.info.value
    return (
        value is not None and value.dtype.kind in "iO" and value.size > 0 and not any(map(grows, tensor.info.elements))
    )
