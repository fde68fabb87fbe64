"""The folder that `--user-dir` points to."""

import fairseq_plugin

fairseq_plugin.enable()
