"""Gaussian process regression with a Matern 5/2 kernel, for values whose errors may be correlated."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Literal

import numpy as np
import scipy  # its submodules load on first use, and most commands fit no process

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.numerics import limit_blas_threads

PriorMean = Literal["quadratic", "zero"]

# Points are in the unit cube and values are divided by their scale, so these priors suit any problem.
TREND_STD = 3.0  # of the quadratic's coefficients, which are marginalized and not fitted
# The mean and the standard deviation of each hyperparameter's logarithm.
LOG_PRIORS = {"length_scale": (np.log(0.3), 1.0), "amplitude": (np.log(1.0), 1.5), "nugget_std": (np.log(0.02), 2.5)}
JITTER = 1e-8
PREDICTION_BATCH_SIZE = 20_000  # points


def _build_trend_features(points: FloatArray, prior_mean: PriorMean) -> FloatArray:
    if prior_mean == "zero":
        return np.empty((len(points), 0))
    linear_terms = [np.ones(len(points)), *(2 * points - 1).T]
    return TREND_STD * np.column_stack([a * b for a, b in combinations_with_replacement(linear_terms, 2)])


@dataclass(frozen=True)
class Kernel:
    log_parameters: FloatArray  # one length scale per axis, the amplitude, and the nugget's standard deviation
    prior_mean: PriorMean

    @property
    def length_scales(self) -> FloatArray:
        return np.exp(self.log_parameters[:-2])

    @property
    def amplitude(self) -> float:
        return float(np.exp(self.log_parameters[-2]))

    @property
    def nugget_std(self) -> float:
        """The standard deviation of variation on a finer scale than the samples resolve."""
        return float(np.exp(self.log_parameters[-1]))

    def __call__(self, first: FloatArray, second: FloatArray) -> FloatArray:
        """Return the prior covariance between two sets of points, without the nugget."""
        r = np.sqrt(5) * scipy.spatial.distance.cdist(first / self.length_scales, second / self.length_scales)
        trend = _build_trend_features(first, self.prior_mean) @ _build_trend_features(second, self.prior_mean).T
        return self.amplitude**2 * (1 + r + r * r / 3) * np.exp(-r) + trend


class GaussianProcess:
    """The posterior of a function F on the unit cube, given values = F(points) + errors.

    Without `error_covariance`, the errors are independent, and the nugget is their variance. With an
    `error_covariance` S, the nugget is part of F, and S is propagated through the weights w: mean = w'y, and variance =
    interpolation variance + w'Sw. Adding S to the kernel instead would attribute real features of F to error wherever
    both have the same shape, as they do when every point is measured on the same recordings.
    """

    @limit_blas_threads()
    def __init__(
        self,
        points: FloatArray,
        values: FloatArray,
        error_covariance: FloatArray | None,
        prior_mean: PriorMean,
        initial_kernel: Kernel | None = None,
    ) -> None:
        self._offset = float(values.mean()) if prior_mean == "quadratic" else 0.0
        self.scale = float(np.sqrt(np.mean((values - self._offset) ** 2))) or 1e-9
        self._points = points
        self._values = (values - self._offset) / self.scale
        self._error_covariance = error_covariance
        self.kernel = self._fit_kernel(prior_mean, initial_kernel)
        nugget = (self.kernel.nugget_std**2 + JITTER) * np.eye(len(points))
        self._cholesky = scipy.linalg.cholesky(self.kernel(points, points) + nugget, lower=True, check_finite=False)
        self.noise_std = self.scale * self.kernel.nugget_std

    @limit_blas_threads()
    def predict(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the posterior mean and standard deviation of F at `points`."""
        mean = np.empty(len(points))
        variance = np.empty(len(points))
        for start in range(0, len(points), PREDICTION_BATCH_SIZE):
            rows = slice(start, start + PREDICTION_BATCH_SIZE)
            cross_covariance, weights = self._compute_weights(points[rows])
            trend_features = _build_trend_features(points[rows], self.kernel.prior_mean)
            prior_variance = self.kernel.amplitude**2 + (trend_features**2).sum(axis=1)
            mean[rows] = self._offset + self.scale * (self._values @ weights)
            variance[rows] = self.scale**2 * np.maximum(prior_variance - (weights * cross_covariance).sum(axis=0), 0)
            if self._error_covariance is not None:
                error_variance = (weights * (self._error_covariance @ weights)).sum(axis=0)
                variance[rows] += self.noise_std**2 + np.maximum(error_variance, 0)
        return mean, np.sqrt(variance)

    @limit_blas_threads()
    def compute_covariance(self, first: FloatArray, second: FloatArray) -> FloatArray:
        """Return the posterior covariance of F between two sets of points, without the nugget."""
        cross_covariance, first_weights = self._compute_weights(first)
        _, second_weights = self._compute_weights(second)
        covariance = self.scale**2 * (self.kernel(first, second) - cross_covariance.T @ second_weights)
        if self._error_covariance is None:
            return covariance
        return covariance + first_weights.T @ self._error_covariance @ second_weights

    @limit_blas_threads()
    def sample_posterior(self, points: FloatArray, sample_count: int) -> FloatArray:
        """Return `sample_count` posterior samples of F at `points`, one per row. The seed is fixed."""
        # Pivoted Cholesky accepts a covariance that rounding has made rank-deficient.
        factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(self.compute_covariance(points, points))
        root = np.triu(factor[:rank])[:, np.argsort(pivots)]
        return self.predict(points)[0] + np.random.default_rng(0).standard_normal((sample_count, rank)) @ root

    def _compute_weights(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the prior covariance k between the training points and `points`, and the weights K^-1 k."""
        cross_covariance = self.kernel(self._points, points)
        return cross_covariance, scipy.linalg.cho_solve((self._cholesky, True), cross_covariance, check_finite=False)

    def _fit_kernel(self, prior_mean: PriorMean, initial_kernel: Kernel | None) -> Kernel:
        """Return the kernel with the maximum a posteriori hyperparameters."""
        names = ["length_scale"] * self._points.shape[1] + ["amplitude", "nugget_std"]
        log_means, log_stds = np.array([LOG_PRIORS[name] for name in names]).T
        squared_differences = (self._points[:, None] - self._points) ** 2
        trend_features = _build_trend_features(self._points, prior_mean)
        identity = np.eye(len(self._points))
        fixed_covariance = trend_features @ trend_features.T + JITTER * identity

        def compute_loss(log_parameters: FloatArray) -> tuple[float, FloatArray]:
            """Return the negative log posterior, and its gradient tr((K^-1 - aa') dK) / 2 with a = K^-1 y."""
            scaled_differences = squared_differences * np.exp(-2 * log_parameters[:-2])
            signal_variance, nugget = np.exp(2 * log_parameters[-2:])
            r = np.sqrt(5 * scaled_differences.sum(axis=2))
            decay = signal_variance * np.exp(-r)
            matern = (1 + r + r * r / 3) * decay
            factor = scipy.linalg.cholesky(
                matern + fixed_covariance + nugget * identity, lower=True, check_finite=False
            )
            inverse_factor = scipy.linalg.solve_triangular(factor, identity, lower=True, check_finite=False)
            whitened = inverse_factor @ self._values
            z_scores = (log_parameters - log_means) / log_stds
            a = inverse_factor.T @ whitened
            sensitivity = inverse_factor.T @ inverse_factor - np.outer(a, a)
            length_gradient = np.tensordot(sensitivity * (1 + r) * decay, scaled_differences, 2) * 5 / 6
            gradient = np.append(length_gradient, ((sensitivity * matern).sum(), nugget * sensitivity.trace()))
            loss = (whitened @ whitened + z_scores @ z_scores) / 2 + np.log(factor.diagonal()).sum()
            return float(loss), gradient + z_scores / log_stds

        bounds = list(zip(log_means - 3 * log_stds, log_means + 3 * log_stds, strict=True))
        starts = (initial_kernel.log_parameters,) if initial_kernel else (log_means, log_means - log_stds)
        fits = [
            scipy.optimize.minimize(compute_loss, start, jac=True, method="L-BFGS-B", bounds=bounds) for start in starts
        ]
        return Kernel(min(fits, key=lambda fit: fit.fun).x, prior_mean)
