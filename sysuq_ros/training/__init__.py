"""Train the sample models with torch, and export them to ONNX. Requires the extra `train`."""
