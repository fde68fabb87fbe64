"""Translate prepared batches with CTranslate2, and print the lines that fairseq-generate would.

It imports neither torch nor fairseq, whose start-up and memory a CTranslate2 user does not pay.
"""

import argparse
import json
import math
import time
from pathlib import Path


def post_process(text: str, subwords: str) -> str:
    if subwords == "sentencepiece":
        return text.replace(" ", "").replace("\u2581", " ").strip()
    if subwords == "subword_nmt":
        return f"{text} ".replace("@@ ", "").rstrip()
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("batches", type=Path)
    for name in ["--device", "--compute-type", "--post-process"]:
        parser.add_argument(name, required=True)
    for name in ["--threads", "--beam", "--max-len-b"]:
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--lenpen", type=float, required=True)
    return parser.parse_args()


def main() -> None:
    import ctranslate2  # an optional dependency

    args = parse_arguments()
    translator = ctranslate2.Translator(
        args.model, args.device, compute_type=args.compute_type, intra_threads=args.threads
    )
    sentences, tokens, seconds = 0, 0, 0.0
    for batch in json.loads(args.batches.read_text(encoding="utf-8")):
        start = time.perf_counter()
        results = translator.translate_batch(
            [sentence["source"] for sentence in batch],
            beam_size=args.beam,
            length_penalty=args.lenpen,
            min_decoding_length=1,
            max_decoding_length=args.max_len_b,
            max_input_length=0,
            suppress_sequences=[["<blank>"]],  # its name for the padding, which fairseq bans
            return_scores=True,
        )
        seconds += time.perf_counter() - start
        for sentence, result in zip(batch, results, strict=True):
            words, number = result.hypotheses[0], sentence["id"]
            sentences += 1
            tokens += len(words) + 1
            if "reference" in sentence:
                print(f"T-{number}\t{post_process(sentence['reference'], args.post_process)}")
            text = post_process(" ".join(words), args.post_process)
            print(f"H-{number}\t{result.scores[0] / math.log(2)}\t{text}")
    print(
        f"Translated {sentences:,} sentences ({tokens:,} tokens) in {seconds:.1f}s "
        f"({sentences / seconds:.2f} sentences/s, {tokens / seconds:.2f} tokens/s)"
    )


if __name__ == "__main__":
    main()
