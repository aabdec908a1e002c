"""Writes operators.md from the registry: `python docs/operator_table.py`."""

from collections import defaultdict
from pathlib import Path

import onnx

from onnx_opt.rewriter.ops import all_operators
from onnx_opt.runtime.cuda.lowering.registry import HAVE_OWN_KERNELS

PAGE = Path(__file__).with_name("operators.md")
INTRODUCTION = """\
# Operators

What `Session` runs, by domain. Standard operators have each version's meaning from opset 7 to {opset}.
[The runtime](runtime.md) gives the limits of single operators, and how to add your own.
`python docs/operator_table.py` writes this page from the registry and onnx's schemas.

| Group | On a GPU |
| --- | --- |
| Pointwise | Fused with their neighbours into one kernel. |
| On the device | Computed there, unless an element type such as string or float8 sends the node to the host. |
| On the host | Inputs are copied to the host and NumPy computes the result. |
| Through their bodies | Replaced by the operators that ONNX defines them with. |
| Not supported | Refused on every device when the Session is made. |
"""
GROUPS = ("Pointwise", "On the device", "On the host", "Through their bodies", "Not supported")


def render() -> str:
    groups: dict[tuple[str, str], str] = {}
    for schema in onnx.defs.get_all_schemas():
        has_body = schema.has_function or schema.has_context_dependent_function
        groups[schema.domain, schema.name] = "Through their bodies" if has_body else "Not supported"
    for operator in all_operators():
        if operator.compute.__module__.startswith("onnx_opt."):  # not those that users register
            on_host = operator.numpy_only and operator.name not in HAVE_OWN_KERNELS
            group = "On the host" if on_host else "Pointwise" if operator.pointwise else "On the device"
            groups[operator.domain, operator.name] = group
    names: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (domain, name), group in sorted(groups.items()):
        names[domain][group].append(name)
    lines = [INTRODUCTION.format(opset=onnx.defs.onnx_opset_version())]
    for domain, grouped in names.items():
        lines += [f"## {domain or 'ai.onnx'}", "", "| Group | Operators |", "| --- | --- |"]
        lines += [f"| {group} | {', '.join(grouped[group])} |" for group in GROUPS if group in grouped]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
