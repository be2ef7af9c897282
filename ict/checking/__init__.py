"""Whether a steering does harm: a battery of skills, asked with and without it."""
