"""Scorers: they turn models into next-token scores for the search."""
