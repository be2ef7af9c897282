"""Carrying a steering to another model: by a copy, a linear map, or imitation."""
