"""A model's inputs: those that the user gave, and made-up ones for the rest."""
