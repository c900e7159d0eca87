#!/usr/bin/env python3
"""Times PyTorch's ResNet training step the way bench_resnet_step times remat's, and prints the result as JSON."""

import argparse
import json
import os
import statistics
import time

os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

import torch
import torchvision


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--batch", type=int, default=256)
    arguments = parser.parse_args()

    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last
    model = getattr(torchvision.models, arguments.model)().to("cuda", memory_format=layout)
    images = torch.randn(arguments.batch, 3, 224, 224).to("cuda", torch.bfloat16, memory_format=layout)
    labels = torch.randint(1000, (arguments.batch,), device="cuda")
    sgd = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)

    def time_steps(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            sgd.step()
            sgd.zero_grad()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1000 / steps

    time_steps(7)
    torch.cuda.reset_peak_memory_stats()
    step_ms = statistics.median(time_steps(6) for _ in range(3))
    peak_bytes = torch.cuda.max_memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        time_steps(2)
    kernel_ms = sum(event.self_device_time_total for event in profile.key_averages()) / 2000
    result = {"step_ms": step_ms, "kernel_ms": kernel_ms, "peak_bytes": peak_bytes, "version": torch.__version__}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
