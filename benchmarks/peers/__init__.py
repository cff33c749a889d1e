"""Compare this package's speed with other libraries', on the same input and one core. `make bench` runs it."""

import sysuq_ros  # noqa: F401  # disables ONNX Runtime's telemetry, so it must be imported first
