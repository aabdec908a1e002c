"""The sizes of a decoder's inputs. Exporters name them as they like, and leave out how they relate."""

from __future__ import annotations

from onnx_opt.passes.generate.signature import Signature, no_decoder
from onnx_opt.rewriter import Graph, Tensor, Variable
from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.inference import forget, infer_graph
from onnx_opt.rewriter.io.declarations import declared_info
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Atom, Dim, Shape, Sym
from onnx_opt.rewriter.ir.info import Info


def atom_of(size: Dim) -> Atom:
    assert isinstance(size, Sym) and size.atom
    return size.atom


def _positive(name: str) -> Dim:
    size = dims.named(name)
    return dims.bounded_below(size, {atom_of(size): 1})


BATCH = _positive("batch")
LENGTH = _positive("length")
"""The new tokens of one run."""
PAST = dims.named("past")
"""The tokens that the cache holds before a run."""
CAPACITY = _positive("capacity")
SOURCE = _positive("source")
"""The positions that an encoder has read."""


def token_shape(graph: Graph, signature: Signature) -> tuple[Dim, Dim]:
    """The batch and the length of a run, each a symbol or, if the export fixed it, 1."""
    (tokens,) = (tensor for tensor in graph.inputs if tensor.name == signature.tokens)
    batch, length = tokens.info.dims
    if any(isinstance(size, int) and size != 1 for size in (batch, length)):
        raise UnsupportedError(
            f"the input {tokens.name!r} is fixed at {[batch, length]}; export the model with a dynamic batch and length"
        )
    return 1 if batch == 1 else BATCH, 1 if length == 1 else LENGTH


def cache_shapes(graph: Graph, signature: Signature) -> dict[str, Shape]:
    """Each cache's shape, in numbers, BATCH and PAST. One without PAST is a state of fixed size."""
    infer_graph(graph)
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    outputs = {tensor.name: tensor for tensor in graph.outputs}
    batch = token_shape(graph, signature)[0]
    return {past: _cache_shape(inputs[past], outputs[present], batch) for past, present in signature.caches.items()}


def name_sizes(graph: Graph, signature: Signature, length: Dim) -> None:
    """Tell inference what the inputs of every run with `length` new tokens have in common."""
    batch = token_shape(graph, signature)[0]
    shapes: dict[str | None, Shape] = {
        signature.tokens: (batch, length),
        signature.positions: (batch, length),
        signature.slots: (length,),
        signature.mask: (batch, PAST + length),
    }
    shapes.update(cache_shapes(graph, signature).items())
    for tensor in graph.inputs:
        if tensor.name in signature.context and tensor.shape:
            shapes[tensor.name] = (batch, *(size if isinstance(size, int) else SOURCE for size in tensor.shape[1:]))
        if tensor.name in shapes and isinstance(tensor, Variable):
            tensor.learn(Info(tensor.dtype, shapes[tensor.name]))
            tensor.declared = None
    infer_again(graph)


def infer_again(graph: Graph) -> None:
    """After an edit that changed what the inputs' sizes mean."""
    forget(graph, least_sizes={atom_of(size): 1 for size in (BATCH, LENGTH, CAPACITY, SOURCE)})
    infer_graph(graph)


def atoms_in(size: Dim) -> set[Atom]:
    """The named and unknown sizes that `size` is made of."""
    found: set[Atom] = set()
    for monomial in size.terms if isinstance(size, Sym) else ():
        for atom in monomial:
            found.update(*map(atoms_in, atom.args) if atom.args else [{atom}])
    return found


def _cache_shape(past: Tensor, present: Tensor, batch: Dim) -> Shape:
    if past.shape is None or past.dtype is None:
        raise no_decoder(f"the shape of its input {past.name!r} is not declared")
    shape = list(past.shape)
    # onnxruntime-genai gives the size of a head a name, and only the operator that appends shows its value.
    for known in (present.shape, declared_info(present.declared.type).shape if present.declared else None):
        if known and len(known) == len(shape) and not isinstance(shape[-1], int) and isinstance(known[-1], int):
            shape[-1] = known[-1]
    symbolic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    roles = [PAST] if batch == 1 and len(symbolic) < 2 else [batch, PAST]
    if len(symbolic) > len(roles):
        raise no_decoder(f"nothing tells the sizes of its input {past.name!r}")
    for axis, role in zip(symbolic, roles, strict=False):
        shape[axis] = role
    return tuple(shape)
