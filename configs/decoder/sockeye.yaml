# @package _global_
# Sockeye's search: finished hypotheses stay in the beam until all have ended.
generation:
  generator: beam
  search_style: sockeye
  beam_search_stop: all
  ensemble_mode: probs
