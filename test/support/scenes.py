"""Simulated scenes, written as MOTChallenge sequences."""

import json
from pathlib import Path

import cv2
import numpy as np


def read_results(directory="out"):
    return json.loads((Path(directory) / "results.json").read_text())


def write_mot_sequence(directory, frames, truth, detections=None, rate=10):
    directory = Path(directory)
    for name, rows in (("gt", truth), ("det", detections)):
        if rows is not None:
            (directory / name).mkdir(parents=True)
            np.savetxt(directory / name / f"{name}.txt", rows, fmt="%.10g", delimiter=",")
    (directory / "seqinfo.ini").write_text(f"[Sequence]\nimDir=img1\nframeRate={rate}\nseqLength={frames}\n")
    return directory


def write_street_scene(directory, seed=0, frames=150):
    """Write 24 pedestrians that are mostly detected, and 46 short false tracks with lower scores."""
    rng = np.random.default_rng(seed)
    truth, detections = [], []
    for track_index in range(70):
        is_real = track_index < 24
        first_frame = rng.integers(1, frames - 10)
        length = rng.integers(20, 50) if is_real else rng.integers(1, 8)
        box = np.array([*rng.uniform(0, 1500, 2), 40, 90])
        velocity = np.array([*rng.normal(0, 2, 2), 0, 0])
        for frame in range(first_frame, min(first_frame + length, frames + 1)):
            box = box + velocity
            if is_real:
                truth.append([frame, track_index + 1, *box.round(2), 1, 1, 1])
            if rng.random() < (0.9 if is_real else 0.7):
                score = rng.beta(6, 2) if is_real else rng.beta(2, 4)
                detections.append([frame, -1, *(box + rng.normal(0, 1.5, 4)).round(2), round(score, 3)])
    return write_mot_sequence(directory, frames, truth, detections)


def write_squares_scene(directory, seed=0, frames=24):
    """Write images of two squares of varying brightness, on the cells of `models.save_bright_cell_detector`."""
    rng = np.random.default_rng(seed)
    truth = []
    cells = [(16 * rng.integers(0, 3), 16), (16 * rng.integers(4, 8), 16 * (seed % 4))]
    (Path(directory) / "img1").mkdir(parents=True)
    for frame in range(1, frames + 1):
        image = np.full((64, 128, 3), 50, np.uint8)
        for object_id, (x, y) in enumerate(cells, 1):
            image[y : y + 16, x : x + 16] = rng.integers(165, 185)
            truth.append([frame, object_id, x, y, 16, 16, 1, 1, 1])
        cv2.imwrite(f"{directory}/img1/{frame:06d}.png", image)
    return write_mot_sequence(directory, frames, truth)
