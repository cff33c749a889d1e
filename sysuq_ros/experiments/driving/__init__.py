"""The driving system of Deglurkar et al. (2024): a trajectory predictor, a sampling planner and an iLQR controller.

Data flows scenes -> samples -> predictor -> stack (planner, controller) -> study -> report. Scenes come from
log_reader or traffic_simulation. Units are metres, seconds and radians.
"""
