"""Cut a model down to the few nodes on which something still fails."""
