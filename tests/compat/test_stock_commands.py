"""fairseq's own commands, with the repairs and without `--user-dir`."""

import re


def test_mbart_is_prepared_trained_resumed_and_decoded(python, tmp_path):
    (tmp_path / "text.en").write_text("a b c\nb a\nc\n")
    (tmp_path / "text.de").write_text("x y z\ny x\nz\n")
    task = "data-bin --cpu --num-workers 0 -s en -t de"
    task += " --task translation_from_pretrained_bart --langs en,de"
    task += " --required-batch-size-multiple 1"  # or git main drops so small a batch
    shape = " ".join(
        f"--{side}-layers 1 --{side}-embed-dim 16 --{side}-ffn-embed-dim 16"
        f" --{side}-attention-heads 2"
        for side in ("encoder", "decoder")
    )
    train = f"train {task} -a mbart_base {shape} --optimizer adam --batch-size 3"
    train += ' --distributed-world-size 1 --eval-bleu --eval-bleu-args {"max_len_b":3}'
    decode = f"{task} --path checkpoints/checkpoint2.pt --max-len-b 3"
    commands = [
        "preprocess -s en -t de --trainpref text --validpref text --joined-dictionary",
        f"{train} --max-epoch 1",
        f"{train} --max-epoch 2",
        f"generate {decode} --gen-subset valid",
        f"interactive {decode} --input text.en",
    ]
    # One process for all, since importing fairseq takes longer than any of them.
    result = python(f"""
        import sys
        from importlib import import_module

        if __name__ == "__main__":
            for command in {commands!r}:
                sys.argv = command.split()
                import_module("fairseq_cli." + sys.argv[0]).cli_main()
    """)
    log = result.stdout + result.stderr
    assert "Loaded checkpoint checkpoints/checkpoint_last.pt" in log
    assert "| bleu " in log
    assert sorted(re.findall(r"^H-(\d)", log, re.MULTILINE)) == list("001122")
