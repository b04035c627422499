"""A video platform with known ground truth."""

from watchnext.components.simulation.settings import WorldSettings
from watchnext.components.simulation.world import Log, Policy, World

__all__ = ["Log", "Policy", "World", "WorldSettings"]
