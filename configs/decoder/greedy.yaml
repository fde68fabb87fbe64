# @package _global_
# The likeliest token at each step, or a CTC model's best path.
generation:
  generator: greedy
