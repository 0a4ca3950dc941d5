"""Compares a model's gradients with differences of the model itself."""

from .gradient_check import check
from .report import Report

__all__ = ["Report", "check"]
