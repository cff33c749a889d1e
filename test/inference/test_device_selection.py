"""Device selection, mostly with a fake CUDA provider. These tests need no GPU."""

import numpy as np
import onnxruntime
import pytest
from support import models

from sysuq_ros import Detector, InputError
from sysuq_ros.inference import onnx_model
from sysuq_ros.inference.onnx_model import PROVIDERS, OnnxModel

FAILURE_REASONS = {"load": "Failed to load libcublasLt.so.13", "run": "libcudnn.so.9: cannot open shared object file"}


@pytest.fixture
def model_path(tmp_path):
    return models.save_bright_cell_detector(tmp_path / "model.onnx")


def install_fake_cuda(monkeypatch, failing_step=None):
    """Simulate a CUDA provider that fails at `failing_step`. Return the list that collects its input shapes."""
    input_shapes = []

    class FakeSession(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers, **keywords):
            self.is_cuda = (PROVIDERS["cuda"], {"use_tf32": "0"}) in providers and failing_step != "load"
            self.provider = providers[0][0] if self.is_cuda else PROVIDERS["cpu"]
            super().__init__(path, options, [PROVIDERS["cpu"]], **keywords)

        def get_providers(self):
            return [self.provider]

        def run(self, output_names, inputs):
            if self.is_cuda:
                input_shapes.append(inputs["image"].shape)
                if failing_step == "run":
                    raise RuntimeError(FAILURE_REASONS["run"])
            return super().run(output_names, inputs)

    def preload_dlls():
        if failing_step == "load":
            print(FAILURE_REASONS["load"])

    monkeypatch.setattr(onnx_model, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(onnxruntime, "InferenceSession", FakeSession)
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload_dlls, raising=False)
    return input_shapes


@pytest.mark.parametrize("failing_step", FAILURE_REASONS)
def test_auto_device_falls_back_to_cpu_with_reason(monkeypatch, model_path, capsys, failing_step):
    install_fake_cuda(monkeypatch, failing_step)
    model = Detector(model_path)
    assert (model.device, model.gpu_failure) == ("cpu", FAILURE_REASONS[failing_step])
    assert len(model(np.full((64, 128, 3), 255, np.uint8)).scores) == 32
    assert not capsys.readouterr().out


@pytest.mark.parametrize("failing_step", FAILURE_REASONS)
def test_explicit_device_raises_with_reason(monkeypatch, model_path, capsys, failing_step):
    install_fake_cuda(monkeypatch, failing_step)
    with pytest.raises(InputError, match=rf"device cuda.*{FAILURE_REASONS[failing_step]}.*\[cuda,cudnn\]"):
        Detector(model_path, device="cuda")
    assert not capsys.readouterr().out


@pytest.mark.parametrize("device", ["cuda", "tensorrt"])
def test_explicit_device_never_falls_back(model_path, device):
    """With the real providers, whether or not this machine has a GPU."""
    try:
        actual_device = Detector(model_path, device=device).device
    except InputError as error:
        assert f"device {device}" in str(error)
    else:
        assert actual_device == device
        assert onnx_model.has_nvidia_driver()


def test_corrupt_model_is_not_reported_as_device_failure(monkeypatch, model_path):
    install_fake_cuda(monkeypatch)
    model_path.write_text("not a protobuf")
    with pytest.raises(InputError, match=r"model\.onnx") as error:
        OnnxModel(model_path, "cuda")
    assert "device cuda" not in str(error.value)


@pytest.mark.parametrize(
    ("declared_shape", "options", "expected_shape"),
    [
        ((1, 3, 32, 64), {}, (1, 3, 32, 64)),
        (("n", 3, "h", "w"), {"input_size": "96x32", "batch_size": 2}, (2, 3, 32, 96)),
        (("n", 3, "h", "w"), {"image_size": (1920, 1080)}, (1, 3, 384, 640)),
    ],
)
def test_gpu_warms_up_once_at_input_shape(monkeypatch, tmp_path, declared_shape, options, expected_shape):
    input_shapes = install_fake_cuda(monkeypatch)
    path = models.save_constant_model(tmp_path / "model.onnx", {"out": [1]}, declared_shape, layout="yolov8")
    model = Detector(path, **options)
    assert (model.device, model.gpu_failure, input_shapes) == ("cuda", "", [expected_shape])


@pytest.mark.parametrize(("device", "precision"), [("cuda", "float32"), ("tensorrt", "tf32")])
def test_provenance_records_precision_of_device(monkeypatch, model_path, device, precision):
    install_fake_cuda(monkeypatch)
    assert Detector(model_path, device=device).provenance.precision == precision


def test_tensorrt_failure_names_its_library(monkeypatch, model_path):
    install_fake_cuda(monkeypatch, "load")
    with pytest.raises(InputError, match=r"device tensorrt.*libnvinfer\.so\.10"):
        Detector(model_path, device="tensorrt")


def test_session_never_falls_back_in_runtime_that_ignores_argument(monkeypatch, model_path):
    create_session = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *arguments, **_: create_session(*arguments))
    assert not OnnxModel(model_path, "cpu")._session._enable_fallback
