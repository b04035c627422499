"""Settings, column names, paths and errors."""
