"""A video platform with known ground truth."""
