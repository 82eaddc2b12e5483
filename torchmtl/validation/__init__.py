"""Judging a model on rows that it has not seen."""
