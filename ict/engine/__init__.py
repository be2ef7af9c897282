"""Runs a stock decoder on many conversations at once: packed trees for prompts, a static cache for answers."""
