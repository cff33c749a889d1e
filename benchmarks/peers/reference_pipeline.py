"""The script that a user would write without this package: read bags, track, and score the tracks and the detector.

Usage: python -m benchmarks.peers.reference_pipeline BAG...
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import trackeval
from netcal.metrics import ECE
from rosbags.highlevel import AnyReader
from trackforge import BYTETRACK

MOT_CLASS_IDS = {"pedestrian": 1, "ignore": 1, "distractor": 8, "non_target": 3}


class InMemoryMot17(trackeval.datasets.MotChallenge2DBox):
    """TrackEval's MOT17 preprocessing, applied to arrays so that no files need to be written."""

    def __init__(self):
        self.class_name_to_class_id = {"pedestrian": 1, "person_on_vehicle": 2, "static_person": 7}
        self.class_name_to_class_id |= {"distractor": 8, "reflection": 12}
        self.valid_class_numbers = list(range(1, 14))
        self.benchmark = "MOT17"
        self.do_preproc = True


def read_bag(path):
    """Return the detections and the ground truth, as one array per frame.

    The columns are left, top, width, height, score, id, class id, and whether the box is scored.
    """
    frames_by_topic = defaultdict(list)
    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            rows = []
            for detection in reader.deserialize(data, connection.msgtype).detections:
                box = detection.bbox
                hypothesis = detection.results[0].hypothesis
                top_left = box.center.position.x - box.size_x / 2, box.center.position.y - box.size_y / 2
                class_columns = MOT_CLASS_IDS.get(hypothesis.class_id, 1), hypothesis.class_id == "pedestrian"
                track_id = int(detection.id or -1)
                rows.append((*top_left, box.size_x, box.size_y, hypothesis.score, track_id, *class_columns))
            frames_by_topic[connection.topic].append(np.array(rows).reshape(-1, 8))
    return frames_by_topic["/detections"], frames_by_topic["/ground_truth"]


def match_frame(detections, truth):
    """Match greedily by descending score. Yield the score and the 0/1 outcome of each detection that is not ignored."""
    truth = truth[truth[:, 6] != MOT_CLASS_IDS["non_target"]]
    ious = InMemoryMot17._calculate_box_ious(detections[:, :4], truth[:, :4])
    person_mask = truth[:, 7] == 1
    unmatched_mask = person_mask.copy()
    for index in np.argsort(-detections[:, 4]):
        if (ious[index] * unmatched_mask).max(initial=0) >= 0.5:
            unmatched_mask[(ious[index] * unmatched_mask).argmax()] = False
            yield detections[index, 4], 1
        elif (ious[index] * ~person_mask).max(initial=0) < 0.5:
            yield detections[index, 4], 0


def track_sequence(detection_frames, truth_frames):
    """Run ByteTrack, and return the sequence in the form that TrackEval's metrics take."""
    tracker = BYTETRACK()
    raw_data = defaultdict(list, num_timesteps=len(truth_frames), seq="")
    for detections, truth in zip(detection_frames, truth_frames, strict=True):
        tracks = tracker.update([(row[:4], row[4], 0) for row in detections.tolist()])
        table = np.array([(*box, track_id) for track_id, box, *_ in tracks]).reshape(-1, 5)
        frame = {
            "gt_ids": truth[:, 5].astype(int),
            "gt_dets": truth[:, :4],
            "gt_classes": truth[:, 6].astype(int),
            "gt_extras": {"zero_marked": truth[:, 7]},
            "tracker_ids": table[:, 4].astype(int),
            "tracker_dets": table[:, :4],
            "tracker_classes": np.ones(len(table), int),
            "tracker_confidences": np.ones(len(table)),
            "similarity_scores": InMemoryMot17._calculate_box_ious(truth[:, :4], table[:, :4]),
        }
        for key, value in frame.items():
            raw_data[key].append(value)
    return InMemoryMot17().get_preprocessed_seq_data(raw_data, "pedestrian")


def main():
    sequences = []
    outcomes = []
    for path in sys.argv[1:]:
        detection_frames, truth_frames = read_bag(Path(path))
        sequences.append(track_sequence(detection_frames, truth_frames))
        for detections, truth in zip(detection_frames, truth_frames, strict=True):
            outcomes.extend(match_frame(detections, truth))
    clear, identity, hota = (
        metric.combine_sequences(dict(enumerate(map(metric.eval_sequence, sequences))))
        for metric in (trackeval.metrics.CLEAR(), trackeval.metrics.Identity(), trackeval.metrics.HOTA())
    )
    dece = ECE(bins=10, detection=True).measure(*map(np.array, zip(*outcomes, strict=True)))
    print(json.dumps({"mota": clear["MOTA"], "idf1": identity["IDF1"], "hota": hota["HOTA"].mean(), "dece": dece}))


if __name__ == "__main__":
    main()
