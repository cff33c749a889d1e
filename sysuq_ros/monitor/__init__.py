"""The monitor: takes a frame's model outputs and image, and returns health, a prediction set and an alarm flag.

monitor.py           the public class, which connects the following modules
output_adapters.py   one frame of a classifier's or a detector's outputs, as statistics and a prediction set
image_features.py    one image, as statistics, checksums and appearance features
health*.py           the estimated fraction of its objects that the detector still finds, and its training
backbone.py          the detector's first stages, which a calibration stores and the monitor runs
map_*.py             the health map from their activations, and its training
drift*.py            conformal p-values, accumulated into evidence of drift
rules.py             each condition that raises an alarm
alarm_state.py       the state machine from faults to the flag: warm-up, alarm, latch and recovery
snapshot.py          the stored form of that state
"""
