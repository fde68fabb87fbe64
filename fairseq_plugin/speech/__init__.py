"""Audio, acoustic models, CTC and Kaldi."""
