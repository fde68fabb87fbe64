# @package _global_
# Frame scores as a Kaldi archive, on standard output unless generation.wspecifier names a file.
generation:
  generator: logprobs
  wspecifier: "ark:-"
