"""Reads a run's events once and lays out the page."""

from __future__ import annotations

from datetime import datetime, timezone
from importlib import resources
from pathlib import Path

from ds_guard._version import __version__
from ds_guard.events.models import EvaluationEvent, IncidentEvent, MemoryUse, ProgressEvent
from ds_guard.events.reader import read_events
from ds_guard.events.summary import RunSummary
from ds_guard.memory.sizes import gib
from ds_guard.ops.report import sections
from ds_guard.ops.report.axes import StepAxis
from ds_guard.ops.report.charts import Timeline, line_chart
from ds_guard.ops.report.heatmap import heat_map
from ds_guard.ops.report.markup import Markup, clip, facts, number, tag
from ds_guard.ops.report.series import METRICS, EngineSeries
from ds_guard.ops.report.verdict import ReportVerdict, judge

MAX_ENGINES = 4
_META = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_LEGEND = {
    "incident": "incident",
    "overflow": "fp16 overflow",
    "restart": "restart",
    "lost": "rolled back",
    "nonfinite": "NaN or inf value",
}


def render_report(run_dir: Path) -> str:
    summary, series = _collect(run_dir)
    verdict = judge(summary, run_dir)
    name = run_dir.resolve().name
    style = resources.files("ds_guard.ops.report").joinpath("style.css").read_text(encoding="utf-8")
    head = tag("head", _META, tag("title", f"{name}: {verdict.headline}"), tag("style", Markup(style)))
    content = tag(
        "main",
        _header(name, verdict, summary),
        *(_charts(engine, series[engine], summary) for engine in sorted(series)),
        sections.incidents(summary),
        sections.restarts(summary, run_dir),
        sections.notices(summary),
        sections.checks(summary),
        sections.checkpoints(summary, run_dir),
        sections.set_up(summary),
        tag("footer", f"Written by ds_guard {__version__} from the run's events."),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', content), lang='en')}\n"


def _collect(run_dir: Path) -> tuple[RunSummary, dict[int, EngineSeries]]:
    summary = RunSummary()
    series: dict[int, EngineSeries] = {}
    for event in read_events(run_dir):
        summary.add(event)
        if not isinstance(event, ProgressEvent | IncidentEvent | EvaluationEvent):
            continue
        if event.engine not in series:
            if len(series) >= MAX_ENGINES:
                if event.engine != summary.main.index:
                    continue
                del series[max(series)]
            series[event.engine] = EngineSeries()
        if isinstance(event, ProgressEvent):
            series[event.engine].add_progress(event)
        elif isinstance(event, EvaluationEvent):
            series[event.engine].add_evaluation(event)
        else:
            series[event.engine].add_incident(event)
    return summary, series


def _header(name: str, verdict: ReportVerdict, summary: RunSummary) -> Markup:
    main = summary.main
    figures = [
        ("Step", f"{main.step:,}" + (f" / {main.total_steps:,}" if main.total_steps else "")),
        ("Last loss", number(main.loss)),
        ("Evaluation loss", number(main.evaluation.loss) if main.evaluation else None),
        ("Learning rate", number(main.learning_rate)),
        ("Time a step", f"{number(main.step_seconds)} s" if main.step_seconds else None),
        ("Skipped steps", f"{summary.skipped_steps:,}" if summary.skipped_steps else None),
        ("Incidents", f"{summary.faults.count:,}"),
        ("fp16 overflows", f"{summary.overflows.count:,}" if summary.overflows.count else None),
        ("Restarts", f"{summary.restarts.count:,}"),
        *_memory(main.memory),
        *_times(summary),
    ]
    words = (
        tag("h1", verdict.headline),
        tag("pre", verdict.explanation) if verdict.explanation else None,
        *(tag("p", detail) for detail in verdict.details),
    )
    return tag(
        "header",
        tag("p", "ds_guard report \u00b7 ", tag("b", name), class_="run"),
        tag("div", *words, id="verdict", class_=f"verdict {verdict.tone}"),
        facts(figures, "figures"),
    )


def _memory(use: MemoryUse | None) -> list[tuple[str, str]]:
    if use is None:
        return []
    reserved = [("Peak reserved", gib(use.reserved))] if use.reserved else []
    return [(f"Peak memory, {clip(use.device, 40)}", f"{gib(use.peak)} of {gib(use.capacity)}"), *reserved]


def _times(summary: RunSummary) -> list[tuple[str, str]]:
    if summary.first_time is None or summary.last_time is None:
        return []
    try:
        last = datetime.fromtimestamp(summary.last_time, timezone.utc)
        minutes, seconds = divmod(max(0, round(summary.last_time - summary.first_time)), 60)
    except (OverflowError, ValueError, OSError):  # a damaged record
        return []
    hours, minutes = divmod(minutes, 60)
    duration = f"{hours:,} h {minutes} min" if hours else f"{minutes} min {seconds} s"
    return [("Duration", duration.removeprefix("0 min ")), ("Last event, UTC", f"{last:%Y-%m-%d %H:%M}")]


def _charts(engine: int, series: EngineSeries, summary: RunSummary) -> Markup:
    # A run that starts near 0 is drawn from 0; one resumed from far in is drawn from there.
    first = 0 if 0 <= series.first_step <= series.last_step / 5 else series.first_step - 1
    described = [*summary.faults, *summary.overflows]
    timeline = Timeline(
        StepAxis(first, max(series.last_step, first + 1)),
        series,
        [(r.step, f"Restart at step {r.step:,}: {sections.restart_cause(r)}") for r in summary.restarts],
        {e.incident.step: sections.incident_id(e) for e in reversed(described) if e.engine == engine},
    )
    curves = series.curves.values()
    is_drawn = {
        "incident": series.faults.counts,
        "overflow": series.overflows.counts,
        "restart": summary.restarts.count,
        "lost": any(curve.lost for curve in curves),
        "nonfinite": any(bucket.nonfinite for curve in curves for bucket in curve.buckets),
    }
    legend = tag("ul", *(tag("li", text, class_=kind) for kind, text in _LEGEND.items() if is_drawn[kind]))
    title = tag("h2", f"Training: engine {engine}" if len(summary.engines) > 1 else "Training")
    charts = (line_chart(metric, timeline) for metric in METRICS)
    return tag("section", tag("div", title, legend, class_="legend"), *charts, heat_map(timeline))
