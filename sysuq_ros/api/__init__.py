"""The Python functions behind the commands: `read`, `evaluate`, `compare`, `tune` and `calibrate`.

Each converts its arguments to one settings model, runs the computation, and wraps the results in a report.
"""
