import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from sysuq_ros.analysis.gaussian_process import GaussianProcess


def test_predict_equals_scikit_learn():
    rng = np.random.default_rng(0)
    points, test_points = rng.random((20, 2)), rng.random((50, 2))
    values = np.sin(5 * points[:, 0]) + points[:, 1] + rng.normal(0, 0.05, 20)
    process = GaussianProcess(points, values, np.zeros((20, 20)), "zero")
    kernel = ConstantKernel(process.kernel.amplitude**2) * Matern(process.kernel.length_scales, nu=2.5)
    reference = GaussianProcessRegressor(kernel + WhiteKernel(process.kernel.nugget_std**2), alpha=1e-8, optimizer=None)
    expected = reference.fit(points, values / process.scale).predict(test_points, return_std=True)
    np.testing.assert_allclose(process.predict(test_points), np.multiply(expected, process.scale), atol=1e-7)


def test_posterior_samples_match_singular_covariance():
    points = np.linspace(0, 1, 6)[:, None]
    process = GaussianProcess(points, np.sin(9 * points[:, 0]), None, "quadratic")
    test_points = np.array([[0.1], [0.1], [0.15], [0.4], [0.93]])  # the duplicate makes the covariance singular
    expected = process.compute_covariance(test_points, test_points)
    actual = np.cov(process.sample_posterior(test_points, 40_000).T)
    np.testing.assert_allclose(actual, expected, atol=0.03 * expected.max())
