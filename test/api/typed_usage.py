"""Calls that `make lint` type-checks, and that nothing runs. mypy reports an ignore comment that matches no error."""

from pathlib import Path

from sysuq_ros import Tracker, TrackerSettings, calibrate, compare, evaluate, read, tune

from sysuq_ros import evalute  # type: ignore[attr-defined]  # isort: skip  # noqa: F401


def call_with_valid_arguments() -> tuple[float, str, Tracker, float]:
    report = evaluate(
        [Path("first"), Path("second")],
        model="detector.onnx",
        require=["miss_rate<0.3"],
        tracker=TrackerSettings(window=3),
        robustness={"samples": 3},
        frame_rate=10,
        class_map={"person": "pedestrian"},
    )
    comparison = compare("flight", model=["old.onnx", "new.onnx"], min_score=0.3)
    tuning = tune("study.yaml", trials=40, designs=["naive"], labels=Path("labels.json"))
    calibrate("flight", false_alarm_every="2h", error_rate=0.2, start=1.5).save("calibration.json")
    return report.trackers["naive"].hota, comparison.verdict, tuning.tracker(), next(read("flight", end=5)).stamp


def call_with_invalid_arguments() -> None:
    evaluate("flight", modle="detector.onnx")  # type: ignore[call-arg]
    evaluate("flight", frame_rate="fast")  # type: ignore[arg-type]
    evaluate("flight").trackerz  # type: ignore[union-attr]  # noqa: B018
    compare("flight", sweep=False)  # type: ignore[call-arg]
    tune("flight", trials="many")  # type: ignore[arg-type]
    calibrate("flight", designs=["naive"])  # type: ignore[call-arg]
    read("flight", model="detector.onnx")  # type: ignore[call-arg]
