"""Turns configs and names into objects. `rljax.train` and its kin live here."""
