import os
import time

import numpy as np
from rclpy.parameter import Parameter
from sensor_msgs.msg import Image
from support import bags
from support.plugin import install_plugin

from sysuq_ros.messages.images import decode_image, encode_image


def test_injector_keeps_encoding(local_nodes):
    messages = local_nodes.collect("image")
    local_nodes.start("injector", kind="brightness", amount=10)
    pixels = np.full((4, 6, 4), (1, 2, 3, 255), np.uint8)
    local_nodes.send("image_raw", bags.serialize_image(local_nodes.now_ns, pixels, "bgra8"))
    image = decode_image(encode_image(*messages[0]))[1]
    assert (image.encoding, image.decode()[0, 0].tolist()) == ("bgra8", [13, 12, 11])


def test_injector_rejects_unknown_kind_while_running(local_nodes):
    injector = local_nodes.start("injector")
    (result,) = injector.host.set_parameters([Parameter("kind", value="gausian_noise")])
    assert "did you mean 'gaussian_noise'" in result.reason
    assert injector.host.get_parameter("kind").value == "gaussian_noise"


def test_injector_applies_installed_perturbation(graph, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(install_plugin(tmp_path / "site")), prepend=os.pathsep)
    graph.start("injector_node", kind="dim", amount=30)
    camera, images = graph.create_publisher("image_raw", Image), graph.collect("image", Image, raw=True)
    pixels = np.full((4, 6, 3), 100, np.uint8)
    graph.wait_until(lambda: images, lambda: camera.publish(bags.serialize_image(time.time_ns(), pixels)))
    assert (decode_image(images[0])[1].decode() == 70).all()
