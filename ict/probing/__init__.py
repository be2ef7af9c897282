"""ICT as published: pairs, their activations, a probe per head, and the choice of heads and strengths."""
