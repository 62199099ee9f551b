"""Filters decide which tokens may come next. docs/constraints.md shows how to write one."""

from modules.filters.filter import Filter
from modules.filters.vocabulary import Vocabulary

__all__ = ["Filter", "Vocabulary"]
