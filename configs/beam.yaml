# @package _global_
generation:
  generator: beam
