"""Compare `Detector` and `Classifier` with the prediction of each model family's own package, on real exports.

The weights are random, except for DETR's, which are downloaded from Hugging Face, and YOLOX-Nano's. The images are two
frames of a street video, at 1920 x 1080 and 701 x 933, with noise. The group `yolox` needs Megvii's package.
Usage: SYSUQ_DATA=... PYTHONPATH=test python -m benchmarks.model_parity [GROUP...]
"""

import os
import sys
import tempfile
import warnings
from contextlib import chdir
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
from support import makers

from scripts.export_detr import DetrExportWrapper, export_model
from sysuq_ros import Classifier, Detector, InputError, Recording, evaluate, perturbation, read

STREET_SEQUENCE = "footage/labelled/MOT16-09"
IMAGE_SIZES = ((1920, 1080), (701, 933))
NOISE_GREY_LEVELS = 20
COMPARED_BOX_COUNT = 20  # the best of each image. Random weights give many near ties, which NMS and top-k can swap
MIN_SCORE = 1e-4


def load_images():
    frames = islice(read(Path(os.environ["SYSUQ_DATA"]) / STREET_SEQUENCE), 0, 51, 50)
    rng = np.random.default_rng(0)
    images = [cv2.resize(frame.image, size) for frame, size in zip(frames, IMAGE_SIZES, strict=True)]
    return [(image + rng.normal(0, NOISE_GREY_LEVELS, image.shape)).clip(0, 255).astype(np.uint8) for image in images]


def compare_detector(title, path, images, predict, min_score=MIN_SCORE, **options):
    expected = [makers.clip_prediction(predict(path, image, min_score), image)[:COMPARED_BOX_COUNT] for image in images]
    cells = []
    for mode in ("native", "legacy"):
        try:
            detector = Detector(path, preprocessing=mode, min_score=min_score / 2, device="cpu", **options)
            pixels, scores = np.hstack(list(map(makers.measure_differences, expected, map(detector, images))))
        except InputError:
            cells.append("refused")
        else:
            cells.append(f"{np.median(pixels):.3f}, {pixels.max():.3f} px; {scores.max():.5f}")
    print(f"| {title} | {detector.layout_name} | {sum(map(len, expected))} | {' | '.join(cells)} |", flush=True)


def compare_classifier(title, path, images, predict, **options):
    expected = np.array([predict(image) for image in images])
    cells = []
    for mode in ("native", "legacy"):
        classifier = Classifier(path, preprocessing=mode, device="cpu", **options)
        cells.append(f"{np.abs(np.array(list(map(classifier, images))) - expected).max():.5f}")
    print(f"| {title} | {classifier.layout_name} | | {' | '.join(cells)} |", flush=True)


def fit_batch_norm(network, images, side):
    """Fit the normalization statistics to `images`. Otherwise a random network's outputs hardly depend on its input."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    batch = torch.from_numpy(np.stack([cv2.resize(image, (side, side)) for image in images])).permute(0, 3, 1, 2) / 255
    network.eval()
    for module in network.modules():
        module.training = isinstance(module, torch.nn.BatchNorm2d)
    with torch.no_grad():
        network(batch)
    return network.eval()


def export_module(module, example, path, output_names, is_dynamic):
    dynamic_axes = {"image": {example.ndim - 2: "height", example.ndim - 1: "width"}} if is_dynamic else None
    options = {"input_names": ["image"], "output_names": output_names, "dynamic_axes": dynamic_axes}
    torch.onnx.export(module.eval(), (example,), path, opset_version=17, dynamo=False, **options)
    return path


def compare_ultralytics(images):
    from ultralytics import YOLO

    def export(config, **options):
        model = YOLO(config)
        fit_batch_norm(model.model, images, 320)
        return model.export(format="onnx", imgsz=320, simplify=False, device="cpu", **options)

    predict = makers.predict_with_ultralytics
    compare_detector("Ultralytics YOLO11n", export("yolo11n.yaml"), images, predict)
    compare_detector("the same, `dynamic=True`", export("yolo11n.yaml", dynamic=True), images, predict)
    compare_detector("the same, `nms=True`", export("yolo11n.yaml", nms=True, conf=MIN_SCORE), images, predict)
    compare_detector("Ultralytics YOLO26n, `nms=False`", export("yolo26n.yaml", nms=False), images, predict)
    predict = partial(predict, model_class="RTDETR")
    compare_detector("Ultralytics RT-DETR", export("yolov8n-rtdetr.yaml"), images, predict, layout="rtdetr_end2end")
    path = export("yolo11n-cls.yaml")
    compare_classifier(
        "Ultralytics YOLO11n-cls",
        path,
        images,
        lambda image: makers.run_ultralytics(path, image, task="classify").probs.data.numpy(),
    )


def compare_transformers(images):
    import transformers

    def compare(title, network, processor, layout, min_score=MIN_SCORE):
        example = torch.zeros(1, 3, 640, 640)
        path = export_module(DetrExportWrapper(network), example, f"{layout}.onnx", ["logits", "boxes"], True)
        predict = partial(makers.predict_with_transformers, processor=processor)
        compare_detector(title, path, images, predict, min_score, layout=layout)

    name = "facebook/detr-resnet-50"
    network = transformers.DetrForObjectDetection.from_pretrained(name, attn_implementation="eager", use_kernels=False)
    compare("transformers' DETR, trained", network, transformers.AutoImageProcessor.from_pretrained(name), "detr", 0.5)
    backbone = {"depths": [1] * 4, "hidden_sizes": [32, 64, 128, 256], "layer_type": "basic", "embedding_size": 32}
    config = transformers.RTDetrConfig(
        backbone_config=transformers.RTDetrResNetConfig(out_indices=[2, 3, 4], **backbone),
        encoder_in_channels=[64, 128, 256],
        freeze_backbone_batch_norms=False,
        decoder_layers=1,
        num_labels=80,
    )
    network = fit_batch_norm(transformers.RTDetrForObjectDetection(config), images, 640)
    compare("transformers' RT-DETR", network, transformers.RTDetrImageProcessor(), "rtdetr_hf")


def compare_rfdetr(images):
    from rfdetr import RFDETRNano

    model = RFDETRNano(pretrain_weights=None, num_classes=3, device="cpu")
    model.model.class_names = ["a", "b", "c"]
    path = model.export(".", verbose=False)
    predict = partial(makers.predict_with_rfdetr, input_side=model.model_config.resolution)
    compare_detector("RF-DETR Nano", path, images, predict)


def compare_torchvision(images):
    from PIL import Image
    from torchvision import models
    from torchvision.transforms.functional import to_tensor

    network = models.detection.fcos_resnet50_fpn(weights_backbone=None, min_size=256, max_size=448, score_thresh=0.01)
    network = fit_batch_norm(network, images, 256)

    class SingleImage(torch.nn.Sequential):
        def forward(self, image):
            return tuple(self[0]([image])[0].values())

    def predict(path, image, min_score):
        with torch.no_grad():
            return np.column_stack(SingleImage(network)(to_tensor(image)))

    path = export_module(SingleImage(network), to_tensor(images[0]), "fcos.onnx", ["boxes", "scores", "labels"], True)
    compare_detector("torchvision's FCOS", path, images, predict, layout="fcos")

    classifier = fit_batch_norm(models.resnet18(num_classes=10), images, 224)
    transform = models.ResNet18_Weights.IMAGENET1K_V1.transforms()
    compare_classifier(
        "torchvision's ResNet-18",
        export_module(classifier, torch.zeros(1, 3, 224, 224), "resnet.onnx", ["logits"], False),
        images,
        lambda image: classifier(transform(Image.fromarray(image))[None]).softmax(1)[0].detach().numpy(),
        layout="classifier_torchvision",
    )


def compare_yolox(images):
    from yolox.data.data_augment import preproc
    from yolox.utils import demo_postprocess, postprocess

    def predict(path, image, min_score):
        tensor, ratio = preproc(image[..., ::-1], (256, 416))
        outputs = demo_postprocess(makers.run_session(path, tensor[None])[0], (256, 416))
        rows = postprocess(torch.from_numpy(outputs), 80, min_score, 0.5)[0].numpy()
        return np.column_stack((rows[:, :4] / ratio, rows[:, 4] * rows[:, 5], rows[:, 6]))

    path = Path(os.environ["SYSUQ_DATA"]) / "models/yolox_nano_416x256.onnx"
    compare_detector("YOLOX-Nano, trained", path, images, predict, 0.05)


def measure_detr_recall(_):
    """Print DETR's recall at 640 x 360 on every 25th frame, enlarged to 1920 x 1080, without and with noise."""
    export_model(Path("detr.onnx"))
    frames = list(islice(read(Path(os.environ["SYSUQ_DATA"]) / STREET_SEQUENCE), 0, None, 25))
    scale = np.tile(np.divide(IMAGE_SIZES[0], frames[0].image.shape[1::-1]), 2)
    truth = [replace(frame.truth, boxes=frame.truth.boxes * scale) for frame in frames]
    options = {"model": "detr.onnx", "input_size": (640, 360), "class_map": {"person": "pedestrian"}, "sweep": False}
    for amount in (0, 0.3):
        add_noise = perturbation("gaussian_noise", amount=amount)
        images = [add_noise(cv2.resize(frame.image, IMAGE_SIZES[0])) for frame in frames]
        recording = Recording.from_arrays("street", [frame.stamp for frame in frames], truth=truth, images=images)
        for mode in ("native", "legacy"):
            results = evaluate(recording, preprocessing=mode, cache={"max_gb": 0}, trust_inputs=True, **options)
            size = f"{results.recordings[0].objects} objects in {len(frames)} frames"
            print(f"DETR, noise {amount}, {mode}: recall {results.detector.recall:.2f} of {size}", flush=True)


GROUPS = {
    "ultralytics": compare_ultralytics,
    "transformers": compare_transformers,
    "rfdetr": compare_rfdetr,
    "torchvision": compare_torchvision,
    "yolox": compare_yolox,
    "detr_recall": measure_detr_recall,
}


def main(group_names):
    warnings.simplefilter("ignore")  # of the tracing exporter
    os.environ["SYSUQ_DATA"] = str(Path(os.environ["SYSUQ_DATA"]).resolve())
    images = load_images()
    print("| Export | Layout | Boxes | Native: median and largest box difference; largest score difference | Legacy |")
    print("|---|---|--:|---|---|")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for name in group_names:
            torch.manual_seed(0)
            GROUPS[name](images)


if __name__ == "__main__":
    main(sys.argv[1:] or [name for name in GROUPS if name != "yolox"])
