"""The outputs of `sysuq monitor`: a summary, a CSV of readings, and a page with the signals and alarm frames."""

from collections.abc import Sequence
from math import isnan
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.serialization import write_csv_chunks
from sysuq_ros.evaluation.monitor_replay import Alarm, AlarmExample, MonitorReplay, SignalTrace
from sysuq_ros.messages.images import encode_image_file
from sysuq_ros.reports.monitor_map import draw_health_map, render_map_strip
from sysuq_ros.reports.overlay import draw_overlay
from sysuq_ros.reports.paths import PathShortener
from sysuq_ros.reports.report import encode_data_url, render_template
from sysuq_ros.reports.style import LIMIT_LINE_STYLE, LINE_BLUE, LINE_ORANGE, create_figure, render_png
from sysuq_ros.reports.tables import Columns, tabulate
from sysuq_ros.reports.thumbnails import Thumbnail

READING_COLUMNS = (
    "set_size",
    "mean_set_size",
    "evidence",
    "out_of_calibration",
    "cause",
    "onset",
    "health",
    "warming_up",
)
THUMBNAIL_WIDTH_PX = 500
MIN_PLOTTED_EVIDENCE = 1e-7
HEALTH_TITLE = "Health: the estimated fraction of objects that are still detected"
BLIND_TITLE = "The fraction of the image in which the detector is blind"
MAX_ILLUSTRATED_RECORDING_COUNT = 20


def format_replay_summary(replay: MonitorReplay) -> list[str]:
    """Return a line for each alarm, and one about health if the calibration has it."""
    lines = list(map(_format_alarm, replay.alarms)) or [_format_no_alarm(replay)]
    health = replay.get_health()
    if not np.isnan(health).all():
        min_index = int(np.nanargmin(health))
        lines.append(
            f"Health was {np.nanmean(health):.2f} on average, and {health[min_index]:.2f} at frame {min_index}, "
            "its lowest."
        )
    return lines


def format_replays_summary(replays: Sequence[MonitorReplay]) -> list[str]:
    """Return the summary of one replay, or the lines of each under its name, followed by the totals."""
    if len(replays) == 1:
        return format_replay_summary(replays[0])
    listed = replays
    if len(replays) > MAX_ILLUSTRATED_RECORDING_COUNT:  # the totals cover the recordings that need no attention
        listed = [replay for replay in replays if replay.alarms or replay.readings[-1].warming_up]
    lines = [f"{replay.name}: {' '.join(format_replay_summary(replay))}" for replay in listed]
    frame_count = sum(not reading.warming_up for replay in replays for reading in replay.readings)
    duration_s = sum(replay.frame_times_s[-1] or 0 for replay in replays)
    duration = f" The recordings last {duration_s / 60:,.1f} minutes." if duration_s else ""
    return [
        *lines,
        f"Alarms: {sum(len(replay.alarms) for replay in replays):,} in {frame_count:,} frames after warm-up, "
        f"in {sum(bool(replay.alarms) for replay in replays):,} of {len(replays):,} recordings.{duration}",
    ]


def write_readings_csv(replays: Sequence[MonitorReplay], path: Path) -> None:
    column_names = ["frame", "seconds", "labels", *READING_COLUMNS, "blind_fraction", "recording"]
    write_csv_chunks(path, column_names, map(_tabulate_readings, replays))


def write_replay_page(replays: Sequence[MonitorReplay], path: Path) -> None:
    """Write the HTML page of replays that were made `with_details`. Of many, only those with an alarm are plotted."""
    illustrated = replays
    if len(replays) > MAX_ILLUSTRATED_RECORDING_COUNT:
        illustrated = [replay for replay in replays if replay.alarms][:MAX_ILLUSTRATED_RECORDING_COUNT]
    html = render_template(
        __package__,
        "monitor_replay.html",
        PathShortener(),
        replays=replays,
        frame_count=sum(len(replay.readings) for replay in replays),
        summary=format_replays_summary(replays),
        warnings=collect_replay_warnings(replays),
        sections=list(map(_render_section, illustrated)),
    )
    path.write_text(html, encoding="utf-8")


def collect_replay_warnings(replays: Sequence[MonitorReplay]) -> list[str]:
    """Return each distinct warning. One that is not true of all recordings starts with a recording's name."""
    shared = [text for text in replays[0].warnings if all(text in replay.warnings for replay in replays)]
    return shared + [f"{replay.name}: {text}" for replay in replays for text in replay.warnings if text not in shared]


class _PageSection(NamedTuple):
    replay: MonitorReplay
    figure_url: str
    map_url: str | None
    examples: list[tuple[Alarm, list[Thumbnail]]]


def _render_section(replay: MonitorReplay) -> _PageSection:
    health_maps = {reading.frame: reading.health_map for reading in replay.readings if reading.health_map is not None}
    return _PageSection(
        replay,
        encode_data_url(_render_signal_plot(replay)),
        encode_data_url(render_map_strip(health_maps)) if health_maps else None,
        [(example.alarm, _render_thumbnails(replay, example)) for example in replay.examples],
    )


def _tabulate_readings(replay: MonitorReplay) -> Columns:
    class_names = replay.calibration.get_class_names()
    rows = [
        (reading.frame, time_s, "; ".join(class_names[label] for label in reading.labels), reading)
        for reading, time_s in zip(replay.readings, replay.frame_times_s, strict=True)
    ]
    blind_fractions = [None if isnan(value) else round(value, 3) for value in replay.get_blind_fractions().tolist()]
    columns = tabulate(["frame", "seconds", "labels"], rows, READING_COLUMNS)
    return columns | {"blind_fraction": blind_fractions, "recording": [replay.name] * len(rows)}


def _format_no_alarm(replay: MonitorReplay) -> str:
    frame_count = len(replay.readings)
    warm_up_count = sum(reading.warming_up for reading in replay.readings)
    if not warm_up_count:
        return f"No alarm in {frame_count:,} frames."
    if warm_up_count == frame_count:
        return f"No result: all {frame_count:,} frames are within the monitor's warm-up."
    return f"No alarm in {frame_count - warm_up_count:,} frames, after {warm_up_count:,} of warm-up."


def _format_alarm(alarm: Alarm) -> str:
    start_time = "" if alarm.start_time_s is None else f" ({alarm.start_time_s:.1f} s)"
    end = "the end" if alarm.end_frame is None else f"frame {alarm.end_frame}"
    return (
        f"Alarm from frame {alarm.start_frame}{start_time} to {end}: "
        f"{alarm.cause}, with an onset at about frame {alarm.onset_frame}."
    )


def _render_signal_plot(replay: MonitorReplay) -> bytes:
    """Return a PNG of health, the signals that raised an alarm and the drift evidence, with the alarms shaded."""
    traces_by_title: dict[str, SignalTrace] = {}
    health = replay.get_health()
    if replay.calibration.health and not np.isnan(health).all():
        traces_by_title[HEALTH_TITLE] = SignalTrace(health, (replay.calibration.health.limits.health,))
    if not np.isnan(blind_fractions := replay.get_blind_fractions()).all():
        traces_by_title[BLIND_TITLE] = SignalTrace(blind_fractions, ())
    for signal, trace in replay.traces.items():
        suffix = ", against the calibration's range" if len(trace.limits) == 2 else ""
        traces_by_title[f"Raised an alarm: {signal}{suffix}"] = trace

    row_count = len(traces_by_title) + 1
    figure, axes = create_figure(1, 0.9 + 2.1 * row_count, row_count=row_count, sharex=True)
    figure.subplots_adjust(hspace=0.3)
    *trace_panels, evidence_panel = np.ravel(axes)
    for panel, (title, trace) in zip(trace_panels, traces_by_title.items(), strict=True):
        panel.plot(trace.values, color=LINE_BLUE)
        panel.set_title(title, loc="left", fontsize=11)
        for limit in filter(np.isfinite, trace.limits):
            panel.axhline(limit, **LIMIT_LINE_STYLE)
        if title in (HEALTH_TITLE, BLIND_TITLE):
            panel.set_ylim(-0.03, 1.03)
    evidence_panel.semilogy(_get_drift_evidence(replay), color=LINE_BLUE)
    evidence_panel.set_title("Evidence of drift, as a fraction of its limit", loc="left", fontsize=11)
    evidence_panel.set_yticks([1e-6, 1e-4, 1e-2, 1], ["1e-6", "1e-4", "0.01", "1"])
    evidence_panel.axhline(1, **LIMIT_LINE_STYLE)
    last_frame = max(len(replay.readings) - 1, 1)
    evidence_panel.set(xlabel="Frame", ylim=(MIN_PLOTTED_EVIDENCE, 5), xlim=(0, last_frame))
    spans = [(alarm.start_frame, (alarm.end_frame or last_frame) - alarm.start_frame) for alarm in replay.alarms]
    for panel in (*trace_panels, evidence_panel):
        panel.broken_barh(
            spans, (0, 1), transform=panel.get_xaxis_transform(), color=LINE_ORANGE, alpha=0.18, linewidth=0
        )
    return render_png(figure)


def _get_drift_evidence(replay: MonitorReplay) -> FloatArray:
    """Return each frame's evidence, or NaN while the flag is true, when it is 1 whatever the cause."""
    evidence = [np.nan if reading.out_of_calibration else reading.evidence for reading in replay.readings]
    return np.clip(evidence, MIN_PLOTTED_EVIDENCE, 1)


def _render_thumbnails(replay: MonitorReplay, example: AlarmExample) -> list[Thumbnail]:
    no_tracks = Boxes.from_columns([], [])
    health_values = replay.get_health()
    thumbnails = []
    for title, frame in (("Before", example.before_onset), ("At the alarm", example.at_start)):
        if frame:
            image, health_map = frame.image, replay.readings[frame.frame_index].health_map
            if health_map is not None and replay.map_limit:
                image = draw_health_map(image, health_map, replay.map_limit)
            image = draw_overlay(image, frame.detections, no_tracks, np.zeros(0, bool), THUMBNAIL_WIDTH_PX)
            health = health_values[frame.frame_index]
            caption = f"{title}: frame {frame.frame_index}" + ("" if np.isnan(health) else f", health {health:.2f}")
            thumbnails.append(Thumbnail(encode_data_url(encode_image_file(image, ".jpg"), "jpeg"), caption))
    return thumbnails
