"""Look inside a run. `observe.py` is the way in."""
