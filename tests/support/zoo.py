"""A tiny corpus, and checkpoints of many architectures with random weights."""

import argparse
import functools
import random
import shutil

import torch
from fairseq import checkpoint_utils, options, tasks
from fairseq.data import Dictionary, data_utils, indexed_dataset
from omegaconf import OmegaConf

from fairseq_plugin.engine.fast.model import fast_model
from fairseq_plugin.generators.beam import _engines
from fairseq_plugin.hooks.config import config_of

WORDS = [f"w{index}" for index in range(14)] + [f"p{index}@@" for index in range(6)]
DECODER = "--decoder-layers 2 --decoder-embed-dim 24 --decoder-ffn-embed-dim 40"
DECODER += " --decoder-attention-heads 2"
BOTH = f"{DECODER} {DECODER.replace('decoder', 'encoder')}"
TRANSFORMER = f"--arch transformer {BOTH}"
PRE_NORM = f"{TRANSFORMER} --encoder-normalize-before --decoder-normalize-before"
LM = f"--task language_modeling --arch transformer_lm {DECODER}"
NAT = f"--task translation_lev {BOTH} --arch"
ARCHITECTURES = {
    "postnorm": TRANSFORMER,
    "prenorm": f"{PRE_NORM} --encoder-learned-pos --decoder-learned-pos --share-all-embeddings",
    "no_final_norm": f"{PRE_NORM} --no-decoder-final-norm --activation-fn gelu_accurate",
    "odd": f"{TRANSFORMER} --encoder-embed-dim 16 --decoder-output-dim 20 --no-scale-embedding"
    " --no-token-positional-embeddings --decoder-layerdrop 0.2",
    "wide": f"{TRANSFORMER} --decoder-embed-dim 256 --decoder-ffn-embed-dim 512"
    " --activation-fn gelu --decoder-layers 1",
    "short": f"{TRANSFORMER} --decoder-learned-pos --max-target-positions 12",
    "bart": f"--arch bart_base {BOTH}",
    "mbart": f"--arch mbart_base {BOTH} --task translation_from_pretrained_bart --langs xx,yy",
    "multilingual": f"{TRANSFORMER} --task translation_multi_simple_epoch --lang-pairs xx-yy"
    " --langs xx,yy --decoder-langtok --encoder-langtok src",
    "cross_self": f"{TRANSFORMER} --cross-self-attention",
    "adaptive": f"{TRANSFORMER} --adaptive-softmax-cutoff 8,16 --criterion adaptive_loss",
    "lstm": "--arch lstm --encoder-embed-dim 16 --decoder-embed-dim 16 --decoder-out-embed-dim 16",
    "fconv": "--arch fconv --encoder-embed-dim 16 --decoder-embed-dim 16"
    " --decoder-out-embed-dim 16 --encoder-layers [(16,3)] --decoder-layers [(16,3)]",
    "lightconv": f"--arch lightconv {BOTH} --encoder-kernel-size-list [3,3]"
    " --decoder-kernel-size-list [3,3]",
    "cmlm": f"{NAT} cmlm_transformer",
    "lm": f"{LM} --decoder-input-dim 16",
    "normformer_lm": f"{LM} --scale-heads --scale-attn --scale-fc --scale-resids",
    "lstm_lm": "--task language_modeling --arch lstm_lm --decoder-embed-dim 16"
    " --decoder-out-embed-dim 16",
    "nat": f"{NAT} nonautoregressive_transformer --src-embedding-copy --pred-length-offset",
    "iterative": f"{NAT} iterative_nonautoregressive_transformer --decoder-learned-pos",
    "crf": f"{NAT} nacrf_transformer --crf-beam-approx 8 --crf-lowrank-approx 4",
    "insertion": f"{NAT} insertion_transformer",
    "levenshtein": f"{NAT} levenshtein_transformer --early-exit 1,2,2 --no-share-discriminator",
    "pairs": f"--arch multilingual_transformer {BOTH} --task multilingual_translation"
    " --lang-pairs xx-yy",
    "with_bos": f"{TRANSFORMER} --task translation_lev",
    "aligning": f"--arch transformer_align {BOTH} --alignment-layer 0 --full-context-alignment",
}


class Zoo:
    def __init__(self, folder, words=WORDS):
        self.folder = folder
        self.data = folder / "data"
        self.data.mkdir()
        for name in ("dict.xx.txt", "dict.yy.txt", "dict.txt"):
            (self.data / name).write_text("".join(f"{word} 1\n" for word in words))
        self.dictionary = Dictionary.load(str(self.data / "dict.txt"))
        chance = random.Random(0)
        self.lines = {
            side: [" ".join(chance.choices(words, k=chance.randint(1, 9))) for _ in range(20)]
            for side in ("xx", "yy")
        }
        self.lines["xx"].sort(key=lambda line: -len(line.split()))  # as an LSTM's batch must be
        for side, lines in self.lines.items():
            for subset in ("train", "valid", "test"):
                self._binarise(lines, str(self.data / f"{subset}.xx-yy.{side}"))
        self.input = folder / "input.txt"
        self.input.write_text("".join(f"{line}\n" for line in self.lines["xx"]))

    def _binarise(self, lines, prefix):
        builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", len(self.dictionary))
        for line in lines:
            builder.add_item(self.dictionary.encode_line(line, add_if_not_exist=False))
        builder.finalize(f"{prefix}.idx")

    def copy_of_data(self, folder):
        return shutil.copytree(self.data, folder / "data")

    @functools.cache  # noqa: B019 (one object, for the whole run)
    def path(self, names):
        """The `--path` for architectures joined by colons."""
        if ":" in names:
            return ":".join(map(self.path, names.split(":")))
        kind, *more = names.split()  # any further words are flags, and give other weights
        words = [str(self.data), *ARCHITECTURES[kind].split(), *more]
        if kind not in ("pairs", "lm") and not kind.endswith("_lm"):
            words += ["-s", "xx", "-t", "yy"]
        args = options.parse_args_and_arch(options.get_training_parser(), words)
        cfg = config_of(args)
        torch.manual_seed(list(ARCHITECTURES).index(kind) + 100 * len(more))
        model = tasks.setup_task(cfg.task).build_model(cfg.model)
        randomise(model)
        if hasattr(model, "initialize_output_tokens"):
            make_plausible(model.decoder)
        path = self.folder / f"{names}.pt"
        state = {
            "cfg": OmegaConf.to_container(cfg, resolve=True, enum_to_str=True),
            "model": model.state_dict(),
            "optimizer_history": [{"lr_scheduler_state": {}}],
            "extra_state": {},
        }
        torch.save(state, path)
        return str(path)

    def relabel(self, path, new_path, **task):
        """Copy a checkpoint, with other values in its task's config."""
        state = torch.load(path, weights_only=False)
        state["cfg"]["task"].update(task)
        torch.save(state, new_path)

    def load(self, names):
        """The task and the models, as a script would load them."""
        paths = self.path(names).split(":")
        models, _, task = checkpoint_utils.load_model_ensemble_and_task(paths)
        return task, [model.eval() for model in models]

    def sample(self, sentences=slice(None), left_pad=True):
        lines = self.lines["xx"][sentences]
        tokens = [self.dictionary.encode_line(line).long() for line in lines]
        return {
            "id": torch.arange(len(self.lines["xx"]))[sentences],
            "net_input": {
                "src_tokens": data_utils.collate_tokens(tokens, 1, left_pad=left_pad),
                "src_lengths": torch.tensor([len(each) for each in tokens]),
            },
        }


def randomise(model):
    """Biases and norms too, and large enough that the output depends on source and history."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=1.2 * parameter[0].numel() ** -0.5)
            else:
                parameter.normal_(mean=float("norm" in name and "weight" in name), std=0.1)


def make_plausible(decoder):
    """A random non-autoregressive model would write pad, and hundreds of words."""
    with torch.no_grad():
        words = decoder.output_projection.weight
        words[:2] = 0
        if hasattr(decoder, "pool_out"):  # there pad means no insertion, and should often win
            words[1], words[2] = 0.8 * words[2], 0
        if hasattr(decoder, "embed_length"):
            first = 128 if decoder.pred_length_offset else 1
            decoder.embed_length.weight[:first] = decoder.embed_length.weight[first + 12 :] = 0
        if hasattr(decoder, "embed_mask_ins"):
            decoder.embed_mask_ins.weight[4:] = 0
            decoder.embed_mask_ins.weight[:4] *= 4


def build(task, models, **flags):
    return task.build_generator(models, argparse.Namespace(**{"max_len_b": 12, **flags}))


def decode(task, models, sample, prefix=None, **flags):
    return task.inference_step(build(task, models, **flags), models, sample, prefix_tokens=prefix)


def texts(results):
    return [[hypothesis["tokens"].tolist() for hypothesis in each] for each in results]


def assert_same(ours, theirs, keys=("score", "positional_scores"), tolerance=1e-4):
    assert texts(ours) == texts(theirs)
    for our_list, their_list in zip(ours, theirs, strict=True):
        for our, their in zip(our_list, their_list, strict=True):
            for key in keys:
                torch.testing.assert_close(our[key], their[key].cpu(), atol=tolerance, rtol=1e-4)


def schedulers_of(model):
    """Those of the engine that serves fairseq's calls, with the most recently used last."""
    (connection,) = _engines[fast_model(model)]._worker._by_process.values()
    return [scheduler for _, scheduler in connection.thread._args[1].schedulers]
