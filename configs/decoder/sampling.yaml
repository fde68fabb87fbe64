# @package _global_
# One nucleus sample for each sentence, drawn from common.seed.
generation:
  generator: beam
  sampling: true
  sampling_topp: 0.9
  beam: 1
