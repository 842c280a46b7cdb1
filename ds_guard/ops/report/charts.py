"""Losses, rate, gradient norm, loss scale and pace by step, as SVG, with incidents and restarts marked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median_low

from ds_guard.ops.report.axes import LEFT, RIGHT, WIDTH, StepAxis, ValueAxis
from ds_guard.ops.report.markup import Markup, count, join, number, tag
from ds_guard.ops.report.series import Bucket, Curve, EngineSeries, Marks

_TITLES = {
    "loss": "Loss",
    "eval_loss": "Evaluation loss",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
    "step_seconds": "Seconds a step",
}
_HEIGHTS = {
    "loss": 180,
    "eval_loss": 135,
    "learning_rate": 110,
    "grad_norm": 135,
    "loss_scale": 110,
    "step_seconds": 110,
}
_OPTIONAL = ("eval_loss", "learning_rate", "step_seconds")
"""Left out without a word where none was recorded."""
_TOP = 14
_LOG_RATIO = 50
_MOST_DOTS = 40


@dataclass(frozen=True)
class Timeline:
    """What every chart of one engine shares."""

    axis: StepAxis
    series: EngineSeries
    restarts: Sequence[tuple[int, str]]
    anchors: Mapping[int, str]
    """The id of the first incident that the page describes at a step."""

    def markers(self, bottom: float) -> Markup:
        restarts = (
            tag("path", tag("title", label), d=f"M{self.axis.x(step)} 0V{bottom}", class_="restart")
            for step, label in self.restarts
        )
        overflows = self._marks(self.series.overflows, "overflow", bottom)
        return join([*overflows, *self._marks(self.series.faults, "incident", bottom), *restarts])

    def _marks(self, marks: Marks, kind: str, bottom: float) -> Iterable[Markup]:
        for index, step in marks.first_steps.items():
            x, amount = self.axis.x(step), marks.counts[index]
            title = tag("title", f"{count(amount, kind)} {'at' if amount == 1 else 'from'} step {step:,}")
            # A line for each of many marks would hide the curve.
            stem = tag("path", d=f"M{x} 8V{bottom}", class_="stem") if len(marks.counts) <= 40 else None
            mark = tag("g", title, stem, tag("path", d=f"M{x} 9l-4.5 -8h9z"), class_=kind)
            yield tag("a", mark, href=f"#{self.anchors[step]}") if step in self.anchors else mark


def figure(title: str, remark: str, height: float, *content: Markup) -> Markup:
    svg = tag("svg", *content, viewBox=f"0 0 {WIDTH} {height}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title, tag("small", remark)), tag("div", svg, class_="scroll"))


def line_chart(metric: str, timeline: Timeline) -> Markup:
    curve, title = timeline.series.curves[metric], _TITLES[metric]
    buckets = [bucket for stretch in (*curve.lost, curve.buckets) for bucket in stretch]
    finite = [bucket for bucket in buckets if bucket.count]
    if not buckets and metric in _OPTIONAL:
        return Markup()
    if not finite:
        return tag("p", f"{title}: {'never finite' if buckets else 'not recorded'}.", class_="absent")
    bottom = _HEIGHTS[metric] - 22
    low, high, base = _range(metric, finite)
    values = ValueAxis(low, high, _TOP, bottom, base)
    kept = [bucket for bucket in curve.buckets if bucket.count] or finite
    remarks = [
        f"from {number(kept[0].mean)} to {number(kept[-1].mean)}",
        f"lowest {number(min(bucket.low for bucket in finite))}, highest {number(high)}",
    ]
    remarks += ["log scale"] if base else []
    remarks += ["mean, range and spikes"] if any(bucket.count > 1 for bucket in finite) else []
    return figure(
        title,
        " \u00b7 ".join(remarks),
        _HEIGHTS[metric],
        _grid(values, bottom),
        timeline.axis.labels(bottom + 16),
        timeline.markers(bottom),
        _lines(curve, timeline.axis, values),
        _nonfinite_marks(buckets, timeline.axis, bottom),
    )


def _range(metric: str, buckets: list[Bucket]) -> tuple[float, float, int | None]:
    low, high = min(bucket.low for bucket in buckets), max(bucket.high for bucket in buckets)
    positive = min((value for b in buckets for value in (b.low, b.mean, b.high) if value > 0), default=None)
    if low < 0 or positive is None:
        return low, high, None
    if metric == "loss_scale":
        return positive, high, 2
    if metric == "learning_rate":  # a schedule is known by its shape, and may end at 0
        return low, high, None
    return (positive, high, 10) if high > positive * _LOG_RATIO else (low, high, None)


def _grid(values: ValueAxis, bottom: float) -> Markup:
    parts = [tag("path", d=f"M{LEFT} {bottom}H{RIGHT}", class_="baseline")]
    for tick in values.ticks():
        y = values.y(tick)
        parts.append(tag("path", d=f"M{LEFT} {y}H{RIGHT}", class_="grid"))
        parts.append(tag("text", number(tick), x=LEFT - 8, y=round(y + 4, 1), text_anchor="end"))
    return join(parts)


def _lines(curve: Curve, steps: StepAxis, values: ValueAxis) -> Markup:
    stretches = [*((stretch, "lost") for stretch in curve.lost), (curve.buckets, "curve")]
    return join(tag("g", *_stretch(buckets, steps, values), class_=kind) for buckets, kind in stretches)


def _stretch(buckets: list[Bucket], steps: StepAxis, values: ValueAxis) -> Iterable[Markup]:
    """The line breaks where no value was finite."""
    line, band, dots = "", "", ""
    usual_range = median_low([bucket.high - bucket.low for bucket in buckets if bucket.count] or [0.0])
    for is_finite, group in groupby(buckets, key=lambda bucket: bucket.count > 0):
        run = [(steps.x((bucket.first + bucket.last) / 2), bucket) for bucket in group if is_finite]
        places = (bucket.point(usual_range) for _, bucket in run)
        points = [f"{steps.x(step)} {values.y(value)}" for step, value in places]
        if len(points) > 1:
            line += f"M{' '.join(points)}"
        if len(points) == 1 or len(buckets) <= _MOST_DOTS:
            dots += "".join(f"M{point}h0" for point in points)
        if any(bucket.low < bucket.high for _, bucket in run):
            upper = [f"{x} {values.y(bucket.high)}" for x, bucket in run]
            lower = [f"{x} {values.y(bucket.low)}" for x, bucket in reversed(run)]
            band += f"M{' '.join(upper + lower)}z"
    shapes = {"band": band, "line": line, "dots": dots}
    return [tag("path", d=path, class_=kind) for kind, path in shapes.items() if path]


def _nonfinite_marks(buckets: list[Bucket], steps: StepAxis, bottom: float) -> Markup:
    places = sorted({steps.x(bucket.first) for bucket in buckets if bucket.nonfinite})
    crosses = "".join(f"M{x} {bottom}m-3 -3l6 6m0 -6l-6 6" for x in places)
    return tag("path", tag("title", "NaN or inf"), d=crosses, class_="nonfinite") if crosses else Markup()
