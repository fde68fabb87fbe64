"""One search for every autoregressive decoder. docs/architecture.md explains its parts.

Shapes: B sentences, K hypotheses each, T target positions, S source positions, V tokens.
"""
