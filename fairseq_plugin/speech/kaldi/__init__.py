"""Kaldi's data folders, matrices and tables."""
