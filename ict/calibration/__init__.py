"""The photos that a steering is fitted on: their labels, their split, and the held-out questions."""
