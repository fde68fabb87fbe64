# @package _global_
# Iterative refinement as in Mask-Predict: 10 iterations over the 5 likeliest lengths.
generation:
  generator: refine
  iter_decode_max_iter: 9
  iter_decode_force_max_iter: true
  iter_decode_with_beam: 5
  length_beam: likeliest
