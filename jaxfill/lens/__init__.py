"""Fitting, storing and reading lenses, and the directions that they give."""
