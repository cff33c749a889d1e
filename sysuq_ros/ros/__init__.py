"""The ROS 2 plumbing that the nodes share: lifecycle, subscriptions, validation, diagnostics and conversions."""
