"""Export facebook/detr-resnet-50 to ONNX, with its layout and classes in the metadata.

Needs `pip install torch torchvision timm transformers onnx`, preferably in a separate environment.
Usage: python scripts/export_detr.py detr.onnx
"""

import io
import json
import sys
from pathlib import Path

import onnx
import torch
from transformers import DetrForObjectDetection


class DetrExportWrapper(torch.nn.Module):
    """Returns the logits and the boxes as a tuple, which the ONNX exporter needs."""

    def __init__(self, detr: DetrForObjectDetection) -> None:
        super().__init__()
        self.detr = detr

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        output = self.detr(pixel_values=image)
        return output.logits, output.pred_boxes


def export_model(output_path: Path) -> None:
    detr = DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", attn_implementation="eager", use_kernels=False
    )
    graph = io.BytesIO()
    torch.onnx.export(
        DetrExportWrapper(detr).eval(),
        (torch.zeros(1, 3, 480, 640),),
        graph,
        input_names=["image"],
        output_names=["logits", "boxes"],
        dynamic_axes={"image": {2: "height", 3: "width"}},
        opset_version=17,
        dynamo=False,
    )
    model = onnx.load_from_string(graph.getvalue())
    class_names = [detr.config.id2label[index] for index in range(detr.config.num_labels)]
    onnx.helper.set_model_props(model, {"layout": "detr", "classes": json.dumps(class_names)})
    onnx.save(model, output_path)


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("Give the path of a new output file: python scripts/export_detr.py detr.onnx")
    export_model(Path(sys.argv[1]))
