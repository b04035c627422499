"""A workspace's own features, sources, rules and gates."""
