"""Backbones of real exports with random weights, against the activations that PyTorch computes."""

import numpy as np
import pytest
from support import makers  # noqa: F401  # it switches off the packages' telemetry

from sysuq_ros import Detector
from sysuq_ros.inference.backbone_extraction import extract_backbone

WIDTH_PX, HEIGHT_PX = 128, 96
IMAGE = np.random.default_rng(0).integers(256, size=(HEIGHT_PX, WIDTH_PX, 3), dtype=np.uint8)

pytestmark = pytest.mark.filterwarnings("ignore")  # of the exporter's tracing


def create_yolo():
    """Return the network, its layout, its output names, its input, and the layer that ends stride 16."""
    from ultralytics.nn.tasks import DetectionModel

    network = DetectionModel("yolo11n.yaml", nc=2, verbose=False)
    network.model[-1].export, network.model[-1].format = True, "onnx"
    return network, "yolov8", ["output0"], IMAGE / 255, network.model[6].cv2.bn


def create_detr():
    import transformers

    backbone_config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[1, 2, 2, 1], out_indices=[4]
    )
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.DetrConfig(backbone_config=backbone_config, attn_implementation="eager", **sizes)
    network = transformers.DetrForObjectDetection(config)
    network.register_forward_hook(lambda _, __, output: (output.logits, output.pred_boxes))
    last_name = "stages.3.layers.0.layer.0.convolution"  # the next one has stride 32
    (layer,) = (module for name, module in network.named_modules() if name.endswith(last_name))
    return network, "detr", ["logits", "boxes"], (IMAGE / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225), layer


@pytest.mark.parametrize("create_network", [create_yolo, create_detr])
def test_backbone_matches_pytorch_at_stride_16(tmp_path, create_network):
    import torch

    torch.manual_seed(0)
    network, layout, output_names, pixels, layer = create_network()
    tensor = torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]
    options = {"input_names": ["image"], "output_names": output_names, "opset_version": 17, "dynamo": False}
    torch.onnx.export(network.eval(), (tensor,), tmp_path / "m.onnx", **options)
    outputs = []
    layer.register_forward_hook(lambda _, __, output: outputs.append(output.detach().clone()))
    network(tensor)
    expected = outputs[0][0].permute(1, 2, 0).numpy()

    backbone = extract_backbone(Detector(tmp_path / "m.onnx", layout=layout), (WIDTH_PX, HEIGHT_PX))
    assert backbone.has_mean_square == (True, True, True, False)
    actual = backbone.compute_activations(IMAGE)[..., -expected.shape[2] :]
    np.testing.assert_allclose(actual, expected, atol=1e-3 * expected.std(axis=(0, 1)).mean())
