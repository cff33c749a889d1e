"""Benchmarks of the health monitor: alarms on `real_video` and on simulated `landings`, and its `speed`."""
