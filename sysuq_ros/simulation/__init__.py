"""A seeded simulation of a camera on an approach to a runway, with ground truth.

Coordinates are in metres: x runs to the right of the centerline, y up, and z along the runway from its threshold.
The shipped model and calibration depend on the order of the random draws.
"""
