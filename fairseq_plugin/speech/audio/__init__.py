"""Reads audio files and folders."""
