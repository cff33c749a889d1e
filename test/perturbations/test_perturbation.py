import numpy as np
import pytest
from scipy import stats

from sysuq_ros import InputError, perturbation
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS
from sysuq_ros.simulation.landings import LANDINGS
from sysuq_ros.simulation.world import World

GREY_IMAGE = np.full((300, 300, 3), 100, np.uint8)
NOISE_AMOUNTS = {"gaussian_noise": 0.08, "shot_noise": 60, "impulse_noise": 0.09}
NOISE_CDFS = {  # of the output level, for GREY_IMAGE
    "gaussian_noise": stats.norm(100, 0.08 * 255).cdf,
    "shot_noise": lambda level: stats.poisson(60 * 100 / 255).cdf(level * 60 / 255 - 1e-9),
    "impulse_noise": lambda level: 0.045 + 0.91 * (level > 100),
}
NEUTRAL_AMOUNTS = {name: value.neutral for name, value in BUILTIN_PERTURBATIONS.items() if value.neutral is not None}


@pytest.fixture(scope="module")
def rendered_image():
    return World(LANDINGS["noon_clear"]).render_image(100)


@pytest.fixture
def image(rendered_image):
    return rendered_image.copy()


@pytest.mark.parametrize("name", NOISE_AMOUNTS)
def test_noise_follows_its_distribution(name):
    values = perturbation(name, NOISE_AMOUNTS[name])(GREY_IMAGE, 0).ravel()
    empirical_cdf = np.bincount(values, minlength=256).cumsum()[:-1] / values.size
    assert np.abs(empirical_cdf - NOISE_CDFS[name](np.arange(255) + 0.5)).max() < 0.004


@pytest.mark.parametrize("name", NOISE_AMOUNTS)
def test_noise_is_uncorrelated(name):
    first, second = (perturbation(name, NOISE_AMOUNTS[name])(GREY_IMAGE, frame).ravel() for frame in (0, 1))
    for other in (second, *(np.roll(first, shift) for shift in (1, 3, 4, 1024, 4096))):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.01


@pytest.mark.parametrize("name", BUILTIN_PERTURBATIONS)
def test_perturbation_uses_call_count_as_default_frame(image, name):
    perturb = perturbation(name, severity=2, seed=3)
    *_, third_result = (perturb(image) for _ in range(3))
    assert np.array_equal(perturbation(name, severity=2, seed=3)(image, frame=2), third_result)


@pytest.mark.parametrize("name", BUILTIN_PERTURBATIONS)
def test_perturbation_error_increases_with_severity(image, name):
    errors = [np.abs(perturbation(name, severity=level)(image) - image.astype(float)).mean() for level in (1, 3, 5)]
    assert 0 < errors[0] < errors[1] < errors[2]


@pytest.mark.parametrize("name", BUILTIN_PERTURBATIONS)
def test_perturbation_does_not_modify_input(image, rendered_image, name):
    perturbation(name, severity=2)(image)
    assert np.array_equal(image, rendered_image)


@pytest.mark.parametrize("name", BUILTIN_PERTURBATIONS)
def test_perturbation_preserves_format_of_strided_image(image, name):
    for view in (image[..., 0], image[::2, ::3]):
        result = perturbation(name, severity=2, seed=3)(view)
        assert (result.shape, result.dtype) == (view.shape, np.uint8)


@pytest.mark.parametrize("name", NEUTRAL_AMOUNTS)
def test_neutral_amount_is_identity(image, rendered_image, name):
    assert np.array_equal(perturbation(name, NEUTRAL_AMOUNTS[name])(image), rendered_image)


@pytest.mark.parametrize("name", BUILTIN_PERTURBATIONS)
def test_perturbation_accepts_extreme_amounts_on_tiny_images(image, name):
    perturbation_type = BUILTIN_PERTURBATIONS[name]
    for view in (image[:2, :2], image[:1], image[:, :1, 0], image[:40, :30]):
        for amount in (*perturbation_type.scale_trial_amounts(4000)[::5], *perturbation_type.limits):
            assert perturbation(name, amount)(view, np.int64(3)).shape == view.shape


@pytest.mark.parametrize("name", ["dirt", "water", "cover", "glare"])
def test_lens_pattern_depends_only_on_seed(image, name):
    first, later_frame, other_seed = (
        perturbation(name, 0.3, seed=seed)(image, frame) for seed, frame in ((1, 0), (1, 9), (2, 0))
    )
    assert np.array_equal(first, later_frame)
    assert not np.array_equal(first, other_seed)


@pytest.mark.parametrize("name", ["dirt", "cover"])
@pytest.mark.parametrize("fraction", [0.2, 0.5, 0.8])
def test_occlusion_amount_is_occluded_fraction(image, name, fraction):
    for seed in range(5):
        white, black = (perturbation(name, fraction, seed=seed)(np.full_like(image, level)) for level in (255, 0))
        assert np.mean(white - black < 128) == pytest.approx(fraction, abs=0.02)


def test_exposure_of_one_stop_doubles_intensity():
    relative_intensity = (perturbation("exposure", 1)(GREY_IMAGE) / 100) ** 2.2
    np.testing.assert_allclose(relative_intensity, 2, rtol=0.01)


@pytest.mark.parametrize("amount", [-255, -70, 70])
def test_brightness_adds_with_saturation(image, amount):
    assert np.array_equal(perturbation("brightness", amount)(image), np.clip(image.astype(int) + amount, 0, 255))


def test_contrast_scales_about_channel_mean(image):
    mean = image.mean(axis=(0, 1))
    np.testing.assert_allclose(perturbation("contrast", 0.4)(image), mean + 0.4 * (image - mean), atol=0.51)


@pytest.mark.parametrize(
    "arguments", [{}, {"amount": 2}, {"amount": np.nan}, {"severity": 6}, {"amount": 0.1, "severity": 1}]
)
def test_perturbation_rejects_invalid_strength(arguments):
    with pytest.raises(InputError, match=r"gaussian_noise.*amount"):
        perturbation("gaussian_noise", **arguments)
