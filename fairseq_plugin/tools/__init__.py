"""Commands of `fairseq-plugin` that need no model."""
