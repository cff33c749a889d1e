"""A simulated camera for the tests of the nodes."""

import time
from functools import cache
from itertools import count

from support import bags
from sysuq_ros.simulation.landings import LANDINGS
from sysuq_ros.simulation.world import World, render_jpeg

FRAME_COUNT = 100


@cache
def _get_world():
    return World(LANDINGS["noon_clear"])


@cache
def render_frame(frame_index):
    return render_jpeg(_get_world(), frame_index % FRAME_COUNT).decode()


def create_sender(publisher, transform=lambda image: image, encoding="rgb8", get_stamp_ns=time.time_ns):
    """Return a function that publishes the next frame of a landing as an Image."""
    frame_indices = count()

    def send_frame():
        image = transform(render_frame(next(frame_indices) % FRAME_COUNT))
        publisher.publish(bags.serialize_image(get_stamp_ns(), image, encoding))

    return send_frame
