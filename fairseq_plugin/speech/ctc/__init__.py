"""From frame scores to tokens and words. Nothing here imports torch, so a worker starts quickly."""
