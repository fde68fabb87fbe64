#!/usr/bin/env bash
# Trains and scores two small English-German models of one shape. One reads and writes cased words.
# The other works in lower case, with case as a factor on both sides.
#
# Run it in the clone, with a copy of github.com/multi30k/dataset (Elliott, Frank, Sima'an and
# Specia, 2016) in `dataset`. Each model trains for about six minutes on one core, which is too short
# for the factor to help: with one seed, cased BLEU was 31.8 without it and 30.5 with it
# (nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp|version:2.6.0, on the 2016 test set).
set -euo pipefail

for language in en de; do
  for subset in train val test_2016_flickr; do
    python scripts/casing.py split dataset/data/task1/raw/$subset.$language.gz text $subset.$language
  done
done
binarise() {
  fairseq-preprocess -s en -t de --trainpref text/$1/train --validpref text/$1/val \
    --testpref text/$1/test_2016_flickr --nwordssrc 4000 --nwordstgt 4000 --destdir $2
}
binarise cased plain
binarise lower factored
binarise case factored/case

plugin=$(fairseq-plugin user-dir)
train() {
  fairseq-train "$@" --save-dir $1-model --user-dir "$plugin" \
    --arch extended_transformer --criterion extended_cross_entropy --label-smoothing 0.1 \
    --encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 128 --encoder-ffn-embed-dim 256 \
    --encoder-attention-heads 4 --decoder-attention-heads 4 --encoder-normalize-before \
    --decoder-normalize-before --share-decoder-input-output-embed --dropout 0 \
    --optimizer adam --lr 0.003 --lr-scheduler inverse_sqrt --warmup-updates 200 \
    --max-tokens 1200 --max-epoch 3 --num-workers 0 --log-interval 50 --log-format simple
}
train factored --task factored_translation --source-factors case --target-factors case
train plain

decode() {
  fairseq-generate "$@" --path $1-model/checkpoint_last.pt --user-dir "$plugin" \
    --ban-unk --output-file $1.out
}
decode factored --task factored_translation
decode plain
python scripts/casing.py join factored.out > recased.out
for output in plain.out recased.out; do
  sacrebleu dataset/data/task1/raw/test_2016_flickr.de.gz -i $output --force
done
