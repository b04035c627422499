"""Fitting and tracking models."""
