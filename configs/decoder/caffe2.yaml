# @package _global_
# Caffe2's forward-only search, with PyText's ensemble. Paths past an EOS soon leave the beam.
generation:
  generator: beam
  search_style: caffe2
  num_steps: 50
  post_eos_penalty: -10.0
  ensemble_mode: logprobs
