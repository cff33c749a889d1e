"""A stationary object with a given sequence of detection scores."""

BOX = [[10, 10, 50, 90]]


def track_scores(tracker, scores):
    """Return the tracks of each frame at 10 Hz. A score of None is a miss."""
    return [
        tracker.update(BOX if score else [], [score] if score else [], frame / 10) for frame, score in enumerate(scores)
    ]
