"""The files that the plugin reads and writes. Nothing here knows fairseq."""
