"""Text on its way to tokens and back: subwords, sentences, languages and constraints."""
