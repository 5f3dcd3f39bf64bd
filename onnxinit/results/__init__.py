"""What the public functions return. The command line's tables and JSON are made from these."""
