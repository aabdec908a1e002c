"""What `onnx-opt optimize` did, as tables, JSON or a page."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from onnx_opt.cli.terminal import print_json, print_table, say, size_text
from onnx_opt.cli.verify import say_verdict
from onnx_opt.optimization.optimizer import Outcome
from onnx_opt.reports.summary import count_operators, count_weights
from onnx_opt.rewriter import Model

_PASS_COLUMNS = ("Pass", "Changes", "Nodes", "Time (ms)")


@dataclass(frozen=True)
class Snapshot:
    opset: int
    nodes: int
    weight_bytes: int
    operators: dict[str, int]

    @staticmethod
    def of(model: Model) -> Snapshot:
        operators = count_operators(model)
        return Snapshot(model.opset, operators.total(), count_weights(model).bytes, dict(operators.most_common()))


@dataclass(frozen=True)
class Changes:
    source: Path
    output: Path
    before: Snapshot
    after: Snapshot
    outcome: Outcome

    def print(self, *, as_json: bool) -> None:
        verification = self.outcome.verification
        declines = self.outcome.declines
        if as_json:
            print_json(
                {
                    "output": str(self.output),
                    "before": asdict(self.before),
                    "after": asdict(self.after),
                    "passes": [asdict(row) for row in self.outcome.statistics],
                    "declines": [decline._asdict() for decline in declines],
                    "verification": verification and asdict(verification),
                }
            )
            return
        if declines:
            print_table(("Pass", "Declined", "Because"), declines)
        if effective := self._pass_rows(idle=False):
            print_table(_PASS_COLUMNS, effective, right=(1, 2, 3))
        changed = [(name, old, new) for name, (old, new) in self._operator_rows() if old != new]
        print_table(("", "Before", "After"), [*changed, *self._totals()], right=(1, 2))
        if verification:
            say_verdict(verification)
        say(f"Wrote {self.output}")

    def write_report(self, path: Path) -> None:
        from onnx_opt.reports.page import Report

        page = Report(f"{self.source.name}, optimized")
        verification = self.outcome.verification
        totals = [(label, old if old == new else f"{old} → {new}") for label, old, new in self._totals()]
        page.facts([*totals, ("Outputs", f"verified with {verification.engine}" if verification else "not compared")])
        page.bars("Operators", ("Before", "After"), self._operator_rows())
        page.table("Passes", _PASS_COLUMNS, self._pass_rows(idle=True), right=(1, 2, 3))
        if self.outcome.declines:
            page.table("Declined rewrites", ("Pass", "Node", "Reason"), self.outcome.declines)
        if verification and verification.uncovered:
            page.table("Not covered by verification", ("What",), [(line,) for line in verification.uncovered])
        page.write(path)

    def _totals(self) -> list[tuple[str, object, object]]:
        return [
            ("Nodes", self.before.nodes, self.after.nodes),
            ("Weights", size_text(self.before.weight_bytes), size_text(self.after.weight_bytes)),
            ("Opset", self.before.opset, self.after.opset),
        ]

    def _operator_rows(self) -> list[tuple[str, tuple[int, int]]]:
        before = Counter(self.before.operators)
        after = Counter(self.after.operators)
        return [(name, (before[name], after[name])) for name, _ in (before | after).most_common()]

    def _pass_rows(self, *, idle: bool) -> list[tuple[object, ...]]:
        return [
            (row.name, row.changes, f"{-row.nodes_removed:+}" if row.nodes_removed else 0, f"{1e3 * row.seconds:.1f}")
            for row in self.outcome.statistics
            if idle or row.changes
        ]
