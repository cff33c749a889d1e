"""`sysuq spec` and `sysuq check` on recordings."""

import json
from pathlib import Path

import pytest
from support.scenes import write_street_scene

from sysuq_ros.analysis.contract import Contract
from sysuq_ros.analysis.tracker_contract import TrackSystem, create_risk_estimate
from sysuq_ros.recordings.reader import open_source

CONTRACT_PATH = Path("contract.json")
SPEC_OPTIONS = ("--threshold", 0.4, "--alpha", 0.6, "-o", CONTRACT_PATH)
UNDECIDED_STATUS = 3


@pytest.fixture(params=[("naive", "mean_confidence"), ("histogram", "mean_set_size")], ids="-".join)
def contract(request, sysuq):
    tracker_type, level = request.param
    scenes = [write_street_scene(f"old{seed}", seed) for seed in range(5)]
    sysuq("spec", *scenes, "--tracker", tracker_type, "--level", level, *SPEC_OPTIONS)
    return Contract.load(CONTRACT_PATH)


@pytest.mark.usefixtures("contract")
def test_check_measures_labelled_recording(sysuq):
    stdout = sysuq("check", CONTRACT_PATH, write_street_scene("new", 9), "--json", status=UNDECIDED_STATUS).out
    assert json.loads(stdout)["measured"]["units"] == 1


def test_check_without_labels_matches_online_risk_estimate(sysuq, contract):
    scene = write_street_scene("new", 9)
    (scene / "gt/gt.txt").unlink()
    assert "cannot pass" in sysuq("check", CONTRACT_PATH, scene, status=UNDECIDED_STATUS).out
    check_result = json.loads(sysuq("check", CONTRACT_PATH, scene, "--json", status=UNDECIDED_STATUS).out)

    risk_estimate = create_risk_estimate(contract, 1000)
    tracker = TrackSystem.from_contract(contract).create_tracker()
    detections = open_source(scene).detections
    for frame_index, stamp_ns in enumerate(detections.stamps_ns):
        boxes = detections.boxes.select_frame(frame_index)
        risk = risk_estimate.update(tracker.update(boxes.corners, boxes.score, stamp_ns / 1e9), boxes.score)
    assert risk == pytest.approx(check_result["probability"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [((), (0.99, (0.25,))), (("--confidence", 0.9, "--bin-width", 0.5), (0.9, (0.5,)))],
    ids=["study_file", "options"],
)
def test_spec_options_override_study_file(sysuq, options, expected):
    scene = write_street_scene("scene")
    Path("study.yaml").write_text(f"recordings: {scene}\nspecification: {{confidence: 0.99, bin_width: 0.25}}")
    sysuq("spec", "study.yaml", *SPEC_OPTIONS, *options, status=UNDECIDED_STATUS)
    contract = Contract.load(CONTRACT_PATH)
    assert (contract.confidence, contract.widths) == expected
