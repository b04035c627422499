"""The web console: what serves, how its rollout stands, and why a user gets their list."""
