import numpy as np
import pytest

from sysuq_ros.simulation.airfield import RUNWAY_HALF_WIDTH_M
from sysuq_ros.simulation.landings import (
    FRAME_COUNT,
    FRAME_RATE_HZ,
    LANDINGS,
    generate_demo_landings,
    generate_training_landing,
)
from sysuq_ros.simulation.world import World
from sysuq_ros.tracking.outlines import is_in_contact


def is_on_runway(actor, frame_index):
    x = actor.get_world_mesh(frame_index / FRAME_RATE_HZ).faces[..., 0]
    return x.min() < RUNWAY_HALF_WIDTH_M and x.max() > -RUNWAY_HALF_WIDTH_M


def test_render_image_depends_only_on_frame_index():
    used_world, new_world = World(LANDINGS["noon_clear"]), World(LANDINGS["noon_clear"])
    used_world.render_image(3)
    assert np.array_equal(used_world.render_image(40), new_world.render_image(40))
    assert not np.array_equal(used_world.render_image(40), used_world.render_image(41))


def test_landing_seeds_are_distinct():
    evaluation_seeds = {landing.seed for landing in LANDINGS.values()}
    assert len(evaluation_seeds) == 12
    assert max(evaluation_seeds) < generate_training_landing(0).seed
    assert generate_training_landing(9_999).seed < min(landing.seed for landing in generate_demo_landings())


@pytest.mark.parametrize("name", LANDINGS)
def test_box_contact_with_outline_matches_runway_occupancy(name):
    world, occupied_count, mismatch_count = World(LANDINGS[name]), 0, 0
    for frame_index in range(FRAME_COUNT):
        is_occupied = any(is_on_runway(actor, frame_index) for actor in world.actors if actor.class_name)
        corners, outline = world.get_ground_truth(frame_index).corners, world.get_runway_outline(frame_index)
        occupied_count += is_occupied
        mismatch_count += is_occupied != any(is_in_contact(box, outline, 0.0) for box in corners)
    assert (occupied_count > 2 * FRAME_RATE_HZ) == (LANDINGS[name].intruder_class is not None)
    assert mismatch_count <= (FRAME_RATE_HZ if occupied_count else 0)


@pytest.mark.parametrize("frame_index", [0, 70])
def test_ground_truth_boxes_fit_rendered_pixels(frame_index):
    world = World(LANDINGS["gusts_truck_crossing"])
    image, truth, actors = (
        world.render_image(frame_index).astype(int),
        world.get_ground_truth(frame_index),
        world.actors,
    )
    for object_id, corners in zip(truth.id, truth.corners, strict=True):
        world.actors = actors[: object_id - 1] + actors[object_id:]
        rows, columns = np.nonzero(np.abs(world.render_image(frame_index) - image).max(axis=2) > 3)
        assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == pytest.approx(corners, abs=2.5)
