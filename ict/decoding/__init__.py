"""From options to answers: a steering, a method and a way of choosing tokens, run on the engine."""
