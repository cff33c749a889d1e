import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import binom, norm
from sklearn.linear_model import LinearRegression
from support.tracking import BOX, track_scores

from sysuq_ros import Tracker, TrackerSettings
from sysuq_ros.evaluation.cross_validation import iter_training_samples
from sysuq_ros.tracking.score_models import STD_BIN_COUNT
from sysuq_ros.tracking.tracker_types import TRACKER_TYPES


def test_m_of_n_follows_default_hit_and_miss_counts():
    frames = track_scores(Tracker("baseline"), [0.2, None, 0.2, None, 0.2, *[None] * 5])
    assert [tracks.confirmed.tolist() for tracks in frames] == [[False]] * 4 + [[True]] * 5 + [[]]


def test_naive_existence_equals_posterior():
    frames = track_scores(Tracker("naive"), [0.8, 0.6, None, 0.9])
    odds = np.cumprod([4, 1.5, 0.1, 9])
    np.testing.assert_allclose([tracks.existence[0] for tracks in frames], odds / (1 + odds))


@pytest.mark.parametrize("type_name", TRACKER_TYPES)
def test_existence_test_ends_old_confident_track(type_name, fitted_trackers):
    frames = track_scores(Tracker(type_name, fitted_trackers.get(type_name)), [1.0] * 500 + [None] * 30)
    assert frames[499].confirmed.tolist() == [True]
    assert len(frames[-1]) == 0


@pytest.mark.parametrize(("alpha", "beta"), [(0.01, 0.01), (0.1, 0.02)])
@pytest.mark.parametrize("is_real", [True, False])
def test_sprt_error_rate_is_within_wald_bound(alpha, beta, is_real):
    # x ~ N(+-0.5, 1) has the exact log ratio x, so expit(x) is the score that gives Naive exact ratios.
    rng, trial_count, error_count = np.random.default_rng(1), 6000, 0
    tracker = Tracker("naive", settings=TrackerSettings(min_score=0, false_confirmation=alpha, false_rejection=beta))
    for _ in range(trial_count):
        tracker.reset()
        while True:
            tracks = tracker.update(BOX, [expit(rng.normal(0.5 if is_real else -0.5))], 0.0)
            if len(tracks) == 0 or tracks.confirmed[0] or tracks.existence[0] < beta / (1 - alpha + beta):
                break
        error_count += (len(tracks) > 0 and tracks.confirmed[0]) != is_real
    bound = beta / (1 - alpha) if is_real else alpha / (1 - beta)
    assert bound / 4 < error_count / trial_count
    assert binom.sf(error_count - 1, trial_count, bound) > 0.01


def test_regression_log_ratio_matches_scikit_learn(street_dataset, street_settings, fitted_trackers):
    (samples,) = iter_training_samples(street_dataset.load_recording(0), street_settings)
    history, score = [0.5, 0.6], 0.55
    log_densities = []
    for class_mask in (samples.is_real, ~samples.is_real):
        mask = class_mask & samples.is_hit & ~samples.is_first
        features = np.column_stack((samples.window_before.mean, samples.window_before.variance))[mask]
        model = LinearRegression().fit(features, samples.score[mask])
        residual_std = np.std(samples.score[mask] - model.predict(features))
        log_densities.append(norm.logpdf(score, model.predict([[np.mean(history), np.var(history)]])[0], residual_std))
    fitted = fitted_trackers["regression"]
    frames = track_scores(Tracker("regression", fitted), [*history, score])
    log_ratio = logit(frames[2].existence[0]) - logit(frames[1].existence[0])
    assert log_ratio == pytest.approx(fitted.numbers[1] + log_densities[0] - log_densities[1], abs=0.02)


def test_histogram_counts_each_score_once(fitted_trackers):
    fitted = fitted_trackers["histogram"]
    frames = track_scores(Tracker("histogram", fitted), [0.52] * 3)
    hit_log_ratio, cell_log_ratio = fitted.numbers[1], fitted.numbers[2 + 10 * STD_BIN_COUNT]
    assert logit(frames[2].existence[0]) == pytest.approx(3 * hit_log_ratio + cell_log_ratio * (1 + 1 / 2 + 1 / 3))


def test_histogram_log_ratio_separates_low_from_high_scores(fitted_trackers):
    table = fitted_trackers["histogram"].numbers[2:]
    assert table[3 * STD_BIN_COUNT] < 0 < table[17 * STD_BIN_COUNT]
