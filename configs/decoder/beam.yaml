# @package _global_
# fairseq's beam search, on the plugin's step. It is an error if that cannot serve the model.
generation:
  generator: beam
