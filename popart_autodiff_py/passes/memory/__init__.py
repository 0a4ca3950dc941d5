"""Fits a forward and backward pass into a memory budget, and makes runtimes keep to the plan."""

from .fitting import FIT_MEMORY, BudgetRequest, fit_memory
from .sizes import Budget, parse_budget

__all__ = ["FIT_MEMORY", "Budget", "BudgetRequest", "fit_memory", "parse_budget"]
