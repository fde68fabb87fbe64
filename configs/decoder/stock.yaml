# @package _global_
# The task's own generator, for comparison.
generation:
  generator: stock
