"""Real-time factor of frame scores beside a plain loop over the model, and memory at 10x the data.

Any other flag goes to every fairseq-generate, for example `--cpu` or `--engine generic`.
"""

import argparse
import re
import sys
import time
from pathlib import Path

from benchmarks import BUILD
from benchmarks.child import call_in_child
from benchmarks.command import BenchmarkError, Command, run, script, user_dir_flags
from benchmarks.machine import probe, versions
from benchmarks.models import DEFAULT_SHARED, shared_file
from benchmarks.options import positive

WORK = BUILD / "speech"
MODEL = BUILD / "models" / "wav2vec2-base-960h"
ROW = "| {:<10} | {:>10} | {:>7} | {:>7} | {:>16} | {:>8} | {:>9} | {:>7} | {:>14} |"
SPEED_LINE = re.compile(r"\(([\d.]+)s of audio\) in .* \(real-time factor ([\d.]+)\)")


def plain_loop(model_folder: Path, clips: list[Path], on_gpu: bool) -> tuple[float, float, int]:
    """Seconds of audio, seconds in the model, and peak RSS. Leaves its scores in WORK."""
    import resource

    import soundfile
    import torch
    from fairseq import checkpoint_utils

    (model,), cfg, _ = checkpoint_utils.load_model_ensemble_and_task(
        [str(model_folder / "model.pt")], {"data": str(model_folder)}
    )
    device = "cuda" if on_gpu else "cpu"
    model.to(device).prepare_for_inference_(cfg)
    scores, heard, seconds = {}, 0.0, 0.0
    for clip in clips:
        samples, rate = soundfile.read(clip, dtype="float32")
        source = torch.from_numpy(samples)
        if cfg.task.normalize:
            source = torch.nn.functional.layer_norm(source, source.shape)
        start = time.perf_counter()
        with torch.no_grad():
            output = model(source=source[None].to(device), padding_mask=None)
            scores[clip.stem] = model.get_normalized_probs(output, log_probs=True)[:, 0].cpu()
        seconds += time.perf_counter() - start
        heard += len(samples) / rate
    torch.save(scores, WORK / "plain.pt")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return heard, seconds, peak * (1 if sys.platform == "darwin" else 1024)


def largest_difference() -> float:
    """In probability, between any score of the whole clips and the plain loop's."""
    import torch

    from fairseq_plugin.formats import kaldi_matrices

    places = dict(line.split(maxsplit=1) for line in (WORK / "scores.scp").read_text().splitlines())
    largest = 0.0
    for key, expected in torch.load(WORK / "plain.pt").items():
        found = torch.from_numpy(kaldi_matrices.read(places[f"0-{key}"], key))
        largest = max(largest, float((found.exp() - expected.exp()).abs().max()))
    return largest


def measure(args: argparse.Namespace, flags: list[str]) -> None:
    clips = sorted(shared_file(args.shared, "librispeech").resolve().glob("*.flac"))[: args.clips]
    if args.model == MODEL and not (MODEL / "model.pt").exists():
        run([sys.executable, shared_file(args.shared, "tools/wav2vec2_to_fairseq.py"), MODEL])
    if not (args.model / "model.pt").exists():
        raise BenchmarkError(f"{args.model} has no model.pt")
    machine = call_in_child(probe, "cpu" if "--cpu" in flags else "auto")
    print(f"- Hardware: {machine.description}\n- Versions: {versions()}")
    print(f"- Method: {args.model.name}, once, each row in a new process with no warm-up.\n")
    columns = ["utterances", "audio s", "model s", "real-time factor", "speed-up", "command s"]
    print(ROW.format("system", *columns, "RSS MiB", "max difference"))
    print(ROW.format("---", *["---:"] * 8), flush=True)

    WORK.mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    heard, seconds, peak = call_in_child(plain_loop, args.model, clips, bool(machine.gpu_uuid))
    plain, whole = seconds / heard, time.perf_counter() - start
    cells = [f"{heard:.0f}", f"{seconds:.1f}", f"{plain:.4f}", "1.00x", f"{whole:.1f}"]
    print(ROW.format("plain loop", len(clips), *cells, f"{peak / 2**20:,.0f}", "-"), flush=True)

    command: Command = [script("fairseq-generate"), WORK, "--task", "kaldi_speech"]
    command += ["--path", args.model / "model.pt", "--dictionary", args.model / "dict.ltr.txt"]
    command += ["--generator", "logprobs", *user_dir_flags(), *flags]
    command += ["--wspecifier", f"ark,scp:{WORK}/scores.ark,{WORK}/scores.scp"]
    (WORK / "wav.scp").write_text("".join(f"{clip.stem} {clip}\n" for clip in clips))
    peaks = []
    for copies in (1, args.copies):
        # Each copy starts a little later, since new lengths are what would fill any cache.
        lines = [
            f"{copy}-{clip.stem} {clip.stem} {copy / copies / 2} -1\n"
            for copy in range(copies)
            for clip in clips
        ]
        (WORK / "segments").write_text("".join(lines))
        finished = run(command, WORK / "plugin.log")
        heard, factor = map(float, SPEED_LINE.findall(finished.output)[0])
        peaks.append(finished.peak_rss_bytes)
        cells = [f"{heard:.0f}", f"{heard * factor:.1f}", f"{factor:.4f}", f"{plain / factor:.2f}x"]
        cells += [f"{finished.seconds:.1f}", f"{peaks[-1] / 2**20:,.0f}"]
        cells += [f"{call_in_child(largest_difference):.1e}"]
        print(ROW.format("plugin", len(lines), *cells), flush=True)
    print(f"\nPeak memory at {args.copies} times the utterances: {peaks[1] / peaks[0]:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speech", description=__doc__)
    parser.allow_abbrev = False
    add = parser.add_argument
    add("--shared", type=Path, default=DEFAULT_SHARED, help="the folder of the clips and the tools")
    add("--model", type=Path, default=MODEL, help="a folder with model.pt and dict.ltr.txt")
    add("--clips", type=positive, default=16, help="how many of the clips to use")
    add("--copies", type=positive, default=10, help="of each clip, in the long run")
    try:
        measure(*parser.parse_known_args())
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
