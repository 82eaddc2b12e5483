"""Typed columns to numbers."""
