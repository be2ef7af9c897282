"""Learning shifts and gains by gradient: sources of examples, the trainer, and the gate."""
