"""Offline metrics and gates."""
