"""Export a torch module to a single ONNX file with metadata."""

import io
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch


def export_onnx(
    module: torch.nn.Module,
    example_input: torch.Tensor,
    metadata: Mapping[str, Any],
    output_path: Path,
    *,
    input_name: str = "image",
    output_names: Sequence[str] = ("output",),
    dynamic_batch: bool = False,
) -> None:
    """Trace `module` on `example_input`. Values of `metadata` that are not strings are stored as JSON."""
    buffer: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracing exporter is deprecated, but requires no additional package
        torch.onnx.export(
            module.eval(),
            (example_input,),
            buffer,
            input_names=[input_name],
            output_names=list(output_names),
            dynamic_axes={name: {0: "batch"} for name in (input_name, *output_names) if dynamic_batch},
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    properties = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in metadata.items()
    }
    onnx.helper.set_model_props(model, properties)
    output_path.write_bytes(model.SerializeToString())
