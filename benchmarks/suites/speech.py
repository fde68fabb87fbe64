"""A CTC model of yours on English clips: frame scores, MP3, long recordings and a beam search.

`--data` is a folder of 16 kHz FLAC clips, with their transcripts in a Kaldi table named `text`.
`--path` is the checkpoint, with its dict.ltr.txt beside it.
"""

import json
import re
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.command import Run, Skipped, Word
from benchmarks.harness import WORK, Bench, Job
from benchmarks.inputs import speech
from benchmarks.inputs.sample import lines_of, write_lines
from benchmarks.report import COUNT, DECIMAL, SHARE, Figure

COPIES = 10
FACTOR = "{:.4f}"
POINTS_OF_WER = 3  # by which MP3 or a long recording may be worse than the clips
SEARCH = ("--beam", 100, "--lm-weight", 1, "--word-score", 1)


def frame_scores(bench: Bench) -> Iterator[Figure]:
    clips, model = _clips(bench), Path(bench.args.path)
    ours, folder = _write_scores(bench, copies=1)
    plain, difference = bench.call(_plain_loop, model, clips, folder / "scores.scp", bench.on_gpu)
    factor = _real_time_factor(ours)
    yield Figure("real-time factor", factor, FACTOR)
    yield Figure("speed, over a plain loop", plain / factor, low=1)
    yield Figure("largest difference of a probability", difference, "{:.1e}")
    yield Figure("peak memory, MiB", ours.peak_rss / 2**20, COUNT)


def memory(bench: Bench) -> Iterator[Figure]:
    few, many = (_write_scores(bench, copies)[0].peak_rss for copies in (1, COPIES))
    yield Figure(f"peak memory with {COPIES} times the utterances", many / few, high=1.1)


def mp3(bench: Bench) -> Iterator[Figure]:
    converted = _transcribe(bench, speech.as_stereo_mp3(_clips(bench)))[0]
    wer = _wer(_transcribe(bench, _folder(bench))[0])
    yield Figure("WER of the FLACs", wer, DECIMAL)
    yield Figure("WER as 44.1 kHz stereo MP3", _wer(converted), DECIMAL, high=wer + POINTS_OF_WER)


def ten_minutes(bench: Bench) -> Iterator[Figure]:
    return _long_recording(bench, 10)


def hundred_minutes(bench: Bench) -> Iterator[Figure]:
    yield from _long_recording(bench, 100)
    short, long = (_transcribe(bench, speech.joined(_clips(bench), n)[0])[0] for n in (10, 100))
    yield Figure("peak memory, over ten minutes'", long.peak_rss / short.peak_rss, high=1.1)


def beam_search(bench: Bench) -> Iterator[Figure]:
    clips, (recording, _) = _folder(bench), speech.joined(_clips(bench), 10)
    flags = ("--lm-path", speech.language_model(), *SEARCH)
    for name, folder in {"the clips": clips, "ten minutes": recording}.items():
        greedy, beam = (_transcribe(bench, folder, *each)[0] for each in ((), flags))
        yield Figure(f"{name}: WER of greedy", _wer(greedy), DECIMAL)
        yield Figure(f"{name}: WER of the search", _wer(beam), DECIMAL)
        slowdown = _real_time_factor(beam) / _real_time_factor(greedy)
        yield Figure(f"{name}: decoding time, over greedy's", slowdown)
        yield Figure(f"{name}: all CPU time, over greedy's", beam.cpu_seconds / greedy.cpu_seconds)


def _long_recording(bench: Bench, minutes: int) -> Iterator[Figure]:
    from rapidfuzz.distance import Levenshtein

    folder, spoken = speech.joined(_clips(bench), minutes)
    ours, output = _transcribe(bench, folder)
    wer = _wer(_transcribe(bench, _folder(bench))[0])
    yield Figure("real-time factor", _real_time_factor(ours), FACTOR)
    yield Figure("CPU seconds for a second of audio", ours.cpu_seconds / spoken[-1].end, FACTOR)
    yield Figure("peak memory, MiB", ours.peak_rss / 2**20, COUNT)
    yield Figure("WER", _wer(ours), DECIMAL, high=wer + POINTS_OF_WER)
    heard = json.loads(output.read_text(encoding="utf-8"))["words"]
    edits = Levenshtein.editops([each.word for each in spoken], [each["word"] for each in heard])
    is_inside = [
        said.start <= word["start"] < word["end"] <= said.end
        for first, other, size in edits.as_matching_blocks()
        for said, word in zip(spoken[first : first + size], heard[other:], strict=False)
    ]
    yield Figure("right words inside their own clip", sum(is_inside) / len(is_inside), SHARE, low=1)


def _transcribe(bench: Bench, folder: Path, *flags: Word) -> tuple[Run, Path]:
    """Return the run, and its JSON output."""
    model = Path(bench.args.path)
    output = WORK / "speech" / f"{folder.name}-{'search' if flags else 'greedy'}.jsonl"
    job = Job(folder, [model], bench.args.batch_size, ("--quiet", *flags))
    job = job.plus("--dictionary", model.with_name("dict.ltr.txt"), "--output-file", output)
    return bench.plugin(job), output


def _real_time_factor(finished: Run) -> float:
    return float(re.findall(r"real-time factor ([\d.]+)", finished.output)[0])


def _wer(finished: Run) -> float:
    return float(re.findall(r"WER ([\d.]+)", finished.output)[0])


def _folder(bench: Bench) -> Path:
    if not bench.args.path:
        raise Skipped("it needs your clips and speech model, as --data and --path")
    bench.note_inputs(f"{bench.args.path}, on {bench.args.data}")
    return bench.args.data.resolve()


def _clips(bench: Bench) -> list[Path]:
    return sorted(_folder(bench).glob("*.flac"))[: bench.args.sentences]


def _write_scores(bench: Bench, copies: int) -> tuple[Run, Path]:
    clips, model, folder = _clips(bench), Path(bench.args.path), WORK / "speech" / str(copies)
    write_lines(folder / "wav.scp", [f"{clip.stem} {clip}" for clip in clips])
    # Each copy starts a little later, since new lengths are what would fill any cache.
    segments = [
        f"{copy}-{clip.stem} {clip.stem} {copy / copies / 2} -1"
        for copy in range(copies)
        for clip in clips
    ]
    write_lines(folder / "segments", segments)
    job = Job(folder, [model], bench.args.batch_size, ("--task", "kaldi_speech"))
    job = job.plus("--dictionary", model.with_name("dict.ltr.txt"), "--generator", "logprobs")
    job = job.plus("--wspecifier", f"ark,scp:{folder}/scores.ark,{folder}/scores.scp")
    return bench.plugin(job), folder


def _plain_loop(path: Path, clips: list[Path], table: Path, on_gpu: bool) -> tuple[float, float]:
    """Return the model's real-time factor, and the largest difference from the table's scores."""
    import soundfile
    import torch
    from fairseq import checkpoint_utils

    from fairseq_plugin.speech.kaldi import matrices as kaldi_matrices

    (model,), cfg, _ = checkpoint_utils.load_model_ensemble_and_task(
        [str(path)], {"data": str(path.parent)}
    )
    device = "cuda" if on_gpu else "cpu"
    model.to(device).prepare_for_inference_(cfg)
    places = dict(line.split(maxsplit=1) for line in lines_of(table))
    heard = seconds = difference = 0.0
    for clip in clips:
        samples, rate = soundfile.read(clip, dtype="float32")
        source = torch.from_numpy(samples)
        if cfg.task.normalize:
            source = torch.nn.functional.layer_norm(source, source.shape)
        start = time.perf_counter()
        with torch.no_grad():
            output = model(source=source[None].to(device), padding_mask=None)
            expected = model.get_normalized_probs(output, log_probs=True)[:, 0].cpu()
        seconds += time.perf_counter() - start
        heard += len(samples) / rate
        found = torch.from_numpy(kaldi_matrices.read(places[f"0-{clip.stem}"], clip.stem))
        difference = max(difference, float((found.exp() - expected.exp()).abs().max()))
    return seconds / heard, difference


ROWS = {
    "frame-scores": frame_scores,
    "memory": memory,
    "mp3": mp3,
    "ten-minutes": ten_minutes,
    "beam-search": beam_search,
    "hundred-minutes": hundred_minutes,
}
