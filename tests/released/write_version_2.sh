#!/usr/bin/env bash
# Writes the files in `stored/version2/`. It was run with commit d27914b on PYTHONPATH.
# Never run it with a later one.
set -euo pipefail
cd "$(dirname "$0")/stored"
mkdir version2

translate() {
  FAIRSEQ_PLUGIN=1 fairseq-generate data --cpu --num-workers 0 -s xx -t yy --path plain.pt \
    --input-file text.xx --window-lines 2 "$@"
}
translate --reference-file text.yy --sacrebleu --output-file version2/out.jsonl --resume
translate --task text_translation --output-file version2/renamed.txt --resume
translate --num-shards 2 --shard-id 0 --output-file version2/part0.jsonl
