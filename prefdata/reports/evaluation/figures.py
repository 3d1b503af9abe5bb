"""What a model's rows come to: single figures, and curves of them."""

from dataclasses import dataclass, field

from prefdata.reports.evaluation.resampling import Estimate


@dataclass
class Figures:
    metrics: dict[str, Estimate] = field(default_factory=dict)
    curves: dict[str, list[tuple[float | str, Estimate]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
