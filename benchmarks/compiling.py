"""Whether torch.compile, which on a GPU adds CUDA graphs, would shorten APT's 16-shot schedule."""

from argparse import Namespace
from pathlib import Path

import torch

from aptune.backbone.hardware import Hardware, configure_allocator
from aptune.backbone.outputs import Features
from aptune.engine.loop import run_optimizer_step
from aptune.engine.optim import OptimizerSettings
from aptune.methods.apt import APT, APTSettings
from support.runner import make_parser, run_benchmark, time_call

# ViT-B/16 on Caltech101.
BATCH_SIZE, CLASS_COUNT, TOKEN_COUNT, WIDTH, RUN_STEPS = 32, 100, 197, 512, 150 * 50
WARMUP_STEPS = 3

parser = make_parser(__doc__, reads_datasets=False)
parser.add_argument("--steps", type=int, default=500 if torch.cuda.is_available() else 20)


def time_steps(is_compiled: bool, step_count: int) -> tuple[float, float]:
    """Return the seconds of all warm-up steps, and of each later step."""
    hardware = Hardware.from_preferences()
    device, dtype = hardware.device, hardware.training_dtype
    torch.manual_seed(0)
    model = APT(torch.randn(CLASS_COUNT, WIDTH), 100.0, WIDTH, APTSettings(), dtype).to(device)
    optimizer = OptimizerSettings("sgd", 5e-4, 0.9).build_optimizer(model.parameters(), 1e-5)
    tokens = torch.randn(BATCH_SIZE, TOKEN_COUNT, WIDTH).to(hardware.dtype)
    features = Features(cls=torch.randn(BATCH_SIZE, WIDTH), tokens=tokens).to(device)
    labels = torch.randint(CLASS_COUNT, (BATCH_SIZE,), device=device)
    forward = torch.compile(model, mode="reduce-overhead") if is_compiled else model

    def run_steps(count: int) -> None:
        for _ in range(count):
            metrics = run_optimizer_step(forward(features), labels, optimizer)
        float(metrics["loss"])  # synchronizes with a GPU

    return time_call(run_steps, WARMUP_STEPS), time_call(run_steps, step_count) / step_count


def measure_compilation(arguments: Namespace, scratch: Path) -> None:
    configure_allocator()
    for name, is_compiled in (("Eager", False), ("Compiled", True)):
        warmup, step = time_steps(is_compiled, arguments.steps)
        total = warmup + step * (RUN_STEPS - WARMUP_STEPS)
        print(f"{name}: {warmup:.1f} s to start, {1000 * step:.2f} ms a step, {total:.0f} s a run")


if __name__ == "__main__":
    run_benchmark(measure_compilation, parser)
