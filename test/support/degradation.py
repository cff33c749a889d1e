"""Functions that degrade a detector's boxes, and simulated traffic to apply them to."""

from dataclasses import replace

import numpy as np

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.recordings.bag_writer import encode_box_topic, write_bag
from sysuq_ros.recordings.source import BoxStream

CLASSES = ("aircraft", "vehicle")


def add_clutter(boxes, frame_count, strength, rng):
    """Add up to ten low-confidence boxes per frame, at random positions."""
    count = int(10 * strength * frame_count)
    top_left = rng.uniform(0, 1500, (count, 2))
    corners = np.hstack((top_left, top_left + rng.uniform(10, 60, (count, 2))))
    labels = rng.integers(len(boxes.classes), size=count)
    clutter = (rng.integers(frame_count, size=count), corners, rng.uniform(0.2, 0.45, count), labels)
    columns = zip((boxes.frame, boxes.corners, boxes.score, boxes.label), clutter, strict=True)
    return Boxes.from_columns(*map(np.concatenate, columns), classes=boxes.classes)


def drop_class(boxes, frame_count, strength, rng):
    return boxes[boxes.label != len(boxes.classes) - 1]


def drop_boxes(boxes, frame_count, strength, rng):
    return boxes[rng.random(len(boxes)) > 0.7 * strength]


def drop_frames(boxes, frame_count, strength, rng):
    """Drop every box in runs of consecutive frames."""
    return boxes[boxes.frame % 10 >= 1 + 6 * strength]


def jitter_boxes(boxes, frame_count, strength, rng):
    sizes = boxes.corners[:, 2:] - boxes.corners[:, :2]
    return replace(boxes, corners=boxes.corners + np.tile(sizes * rng.normal(0, 0.3 * strength, sizes.shape), 2))


def drop_all(boxes, frame_count, strength, rng):
    return boxes[:0]


DEGRADATIONS = (add_clutter, drop_class, drop_boxes, drop_frames, jitter_boxes, drop_all)


def generate_traffic(rng, frame_count=200):
    """Return the ground truth of 25 objects of two classes, and noisy detections with three short false tracks."""
    frames, corners, ids = [], [], []
    for track_id in range(28):
        first_frame = rng.integers(frame_count - 40)
        steps = np.arange(rng.integers(25, 41) if track_id < 25 else 4)
        top_left = rng.uniform(0, 1500, 2) + np.outer(steps, rng.normal(0, 2, 2))
        frames.append(first_frame + steps)
        corners.append(np.hstack((top_left, top_left + np.array([40, 90]))))
        ids.append(np.full(len(steps), track_id))
    ids = np.concatenate(ids)
    tracks = Boxes.from_columns(np.concatenate(frames), np.concatenate(corners), 1.0, ids % 2, ids, CLASSES)
    detected = tracks[rng.random(len(tracks)) < rng.uniform(0.88, 0.97)]
    noise = rng.normal(0, 1.5, detected.corners.shape)
    detections = replace(detected, corners=detected.corners + noise, score=rng.beta(8, 2, len(detected)))
    return tracks[tracks.id < 25], detections


def write_topics(path, stamps_ns, boxes_by_topic, **other_topics):
    topics = {f"/{name}": encode_box_topic(BoxStream(stamps_ns, boxes, name)) for name, boxes in boxes_by_topic.items()}
    write_bag(path, topics | other_topics)
    return path
