"""Every fact about an operator, by domain and name. Other code asks for a trait, and never for a name."""
