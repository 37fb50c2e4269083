"""One rank's whole attention layer, built from a checkpoint, for a program with no engine."""
