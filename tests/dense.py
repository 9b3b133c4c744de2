"""The textbook formulas with n × n matrices: slow, plain, and independent of the engine."""

import numpy as np


def effects_matrix(codes, values):
    """Z for one term, with a block of columns a level."""
    return (np.eye(codes.max() + 1)[codes][:, :, None] * values[:, None, :]).reshape(len(codes), -1)


def term_covariance(codes, values, covariance):
    """Z (I ⊗ Σ) Z′."""
    return (codes[:, None] == codes) * (values @ covariance @ values.T)


def gls(y, fixed, covariance):
    """The estimates, their covariance, and the weighted residual sum of squares."""
    precision = np.linalg.inv(covariance)
    uncertainty = np.linalg.inv(fixed.T @ precision @ fixed)
    estimates = uncertainty @ fixed.T @ precision @ y
    residuals = y - fixed @ estimates
    return estimates, uncertainty, residuals @ precision @ residuals


def deviance(y, fixed, relative_covariance, reml):
    """Minus twice the log likelihood, with β and σ² profiled out."""
    _, uncertainty, squares = gls(y, fixed, relative_covariance)
    degrees = len(y) - reml * fixed.shape[1]
    determinants = np.linalg.slogdet(relative_covariance)[1] - reml * np.linalg.slogdet(uncertainty)[1]
    return determinants + degrees * (1 + np.log(2 * np.pi * squares / degrees))
