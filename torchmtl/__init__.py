"""Regression across related tasks."""
