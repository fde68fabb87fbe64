"""Random checkpoints of `--arch extended_transformer`, one for each option."""

import functools
import random

import torch
from fairseq import options, tasks
from fairseq.data import Dictionary, indexed_dataset
from omegaconf import OmegaConf
from zoo import BOTH, Zoo, randomise

from fairseq_plugin.hooks.config import config_of

FACTORS = {"case": ["lower", "title", "upper"], "tag": ["A", "B", "C", "D", "E"]}
EXTENDED = f"--arch extended_transformer {BOTH} --criterion extended_cross_entropy"
FACTORED = "--task factored_translation"
OPTIONS = {
    "extended": "",
    "source_sum": f"{FACTORED} --source-factors case,tag",
    "source_concat": f"{FACTORED} --source-factors case,tag --source-factor-combine concat",
    "target_factors": f"{FACTORED} --target-factors case,tag",
    "relative": "--relative-position-buckets 8 --relative-position-max-distance 10"
    " --no-token-positional-embeddings",
    "adaptive_input": "--adaptive-input-cutoffs 8,16 --adaptive-input-divisor 2",
    "one_band": "--adaptive-input-cutoffs 8 --adaptive-input-divisor 1 --adaptive-input-dim 10",
    "raise": "--learned-positions 12",
    "clip": "--learned-positions 4 --position-mode clip",
    "wrap": "--learned-positions 4 --position-mode wrap",
    "length_ratio": "--length-ratio-head",
    "everything": f"{FACTORED} --source-factors tag --target-factors case,tag --length-ratio-head"
    " --relative-position-buckets 6 --adaptive-input-cutoffs 12 --learned-positions 5"
    " --position-mode wrap --encoder-normalize-before --decoder-normalize-before"
    " --decoder-output-dim 20 --layernorm-embedding",
}


class ExtendedZoo(Zoo):
    """Knows the names in OPTIONS as well as the plain zoo's. Its data has both FACTORS."""

    def __init__(self, folder):
        super().__init__(folder)
        chance = random.Random(1)
        self.factors = {}
        for name, symbols in FACTORS.items():
            for side, lines in self.lines.items():
                streams = [" ".join(chance.choices(symbols, k=len(each.split()))) for each in lines]
                self.factors[name, side] = streams
                write_factor(self.data, name, side, streams)

    def flags(self, name):
        """What `fairseq-train` needs after the data folder. Any further words are more flags."""
        kind, *more = name.split()
        return ["-s", "xx", "-t", "yy", *EXTENDED.split(), *OPTIONS[kind].split(), *more]

    def build(self, name, data=None):
        """The task and a random model, as training would start with them."""
        kind, *more = name.split()
        words = [str(data or self.data), *self.flags(name)]
        args = options.parse_args_and_arch(options.get_training_parser(), words)
        torch.manual_seed(1000 + list(OPTIONS).index(kind) + 100 * len(more))
        task = tasks.setup_task(args)
        model = task.build_model(args)
        model.training_args = args
        randomise(model)
        return task, model.eval()

    @functools.cache  # noqa: B019 (one object, for the whole run)
    def path(self, names):
        if ":" in names or names.split()[0] not in OPTIONS:
            return super().path(names)
        _, model = self.build(names)
        cfg = config_of(model.training_args)
        state = {
            "cfg": OmegaConf.to_container(cfg, resolve=True, enum_to_str=True),
            "model": model.state_dict(),
            "optimizer_history": [{"lr_scheduler_state": {}}],
            "extra_state": {},
        }
        torch.save(state, self.folder / f"{names}.pt")
        return str(self.folder / f"{names}.pt")

    def sample_for(self, task, sentences=slice(None), left_pad=True):
        """`sample`, with the source factors that the task's models read."""
        sample = self.sample(sentences, left_pad)
        if hasattr(task, "add_source_factors"):
            ids, names = sample["id"].tolist(), task.factors("source")
            sample["names"] = [f"line {index + 1}" for index in ids]
            factors = [[self.factors[name, "xx"][index] for name in names] for index in ids]
            task.add_source_factors(sample, factors)
        return sample

    def training_batch(self, task, lines=range(20)):
        task.load_dataset("test")
        dataset = task.dataset("test")
        return dataset.collater([dataset[line] for line in lines])


def write_factor(data, name, side, streams):
    (data / name).mkdir(exist_ok=True)
    path = data / name / f"dict.{side}.txt"
    path.write_text("".join(f"{symbol} 1\n" for symbol in FACTORS[name]))
    dictionary = Dictionary.load(str(path))
    for subset in ("train", "valid", "test"):
        prefix = data / name / f"{subset}.xx-yy.{side}"
        builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", len(dictionary))
        for line in streams:
            builder.add_item(dictionary.encode_line(line, add_if_not_exist=False))
        builder.finalize(f"{prefix}.idx")


def factors(results):
    return [[hypothesis.get("factors") for hypothesis in each] for each in results]


@torch.no_grad()
def full_pass(models, sample, row, hypothesis):
    """The hypothesis's token scores. Asserts that its factors are the likeliest."""
    tokens = hypothesis["tokens"]
    net_input = {key: value[row : row + 1] for key, value in sample["net_input"].items()}
    net_input["prev_output_tokens"] = torch.tensor([[2, *tokens[:-1]]])
    streams = zip(models[0].decoder.factor_dictionaries, hypothesis.get("factors", []), strict=True)
    outputs = [[0, *map(symbols.index, stream)][: len(tokens)] for symbols, stream in streams]
    if outputs:
        net_input["prev_output_factors"] = torch.tensor([[0, *ids[:-1]] for ids in outputs]).T[None]
    passes = [model(**net_input) for model in models]
    words, *heads = (
        torch.cat(members).softmax(2).mean(0)
        for members in zip(*([out, *extra["factor_logits"]] for out, extra in passes), strict=True)
    )
    assert [each[1:].argmax(1).tolist() for each in heads] == [ids[1:] for ids in outputs]
    return words.log().gather(1, tokens[:, None])[:, 0]
