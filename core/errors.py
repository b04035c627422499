"""Errors that a user can act on. The CLI prints their message alone and exits 2."""


class WatchnextError(Exception):
    """Says what is wrong, where, and what to do about it."""


class SettingsError(WatchnextError):
    """A setting is unknown, invalid or at odds with the data."""


class DataError(WatchnextError):
    """Input that cannot be read, or that failed validation."""


class ModelError(WatchnextError):
    """A model is missing, damaged or failed to train."""


class PluginError(WatchnextError):
    """A plug-in cannot be loaded, failed, or gave what it must not."""


class StoreError(WatchnextError):
    """A database, an online store or a bucket cannot be read or written."""


class BusyError(WatchnextError):
    """Another command holds a lock."""
