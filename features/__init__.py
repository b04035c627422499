"""Histories, feature definitions and their Feast views."""
