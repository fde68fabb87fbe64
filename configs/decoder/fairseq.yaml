# @package _global_
# fairseq's search: the first hypotheses to finish, and an ensemble's mean probability.
generation:
  generator: beam
  search_style: fairseq
  ensemble_mode: probs
