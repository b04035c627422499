"""A/B rollouts and the deployment record."""
