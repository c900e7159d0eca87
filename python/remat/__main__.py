"""python -m remat --budget 20GiB train.py --its --own --flags"""

import argparse
import os
import sys

from remat._budget import bytes_in, host_bytes_in
from remat._launcher import devices, processes, program
from remat._launcher.settings import Settings


def _output_file(text: str) -> str:
    """The program may change its working folder, and must not train for an hour before a mistake shows."""
    path = os.path.abspath(text)
    if os.path.isdir(path) or not os.access(os.path.dirname(path), os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    # As in `--report train.py`, where the file's own name was forgotten.
    if path.endswith(".py"):
        raise argparse.ArgumentTypeError(f"{text} looks like a program, and would be overwritten")
    return path


def _parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        prog="python -m remat", description="Runs a PyTorch program within a memory budget.", allow_abbrev=False
    )
    parser.add_argument("--budget", metavar="SIZE", help="such as 20GiB; with none, all of the device")
    parser.add_argument("--host-budget", metavar="SIZE", help="the host's memory in which tensors may wait, or auto")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default the GPU of LOCAL_RANK, or the first one used")
    parser.add_argument("--stats", action="store_true", help="print where the memory went, at the end")
    parser.add_argument("--forecast", action="store_true", help="run three steps, and print what each budget costs")
    parser.add_argument("--report", metavar="FILE", type=_output_file, help="write one step's report, as HTML")
    parser.add_argument("--trace", metavar="FILE", type=_output_file, help="write one step's trace, for remat-replay")
    parser.add_argument("--no-checkpointing", action="store_true", help="run checkpointed blocks straight through")
    parser.add_argument("--no-fusion", action="store_true", help="run each elementwise op as its own kernel")
    parser.add_argument("--quiet", action="store_true", help="do not say what remat is doing")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module's name")
    parser.add_argument("program", help="a script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")
    return parser, parser.parse_args()


def main() -> None:
    parser, options = _parse_arguments()
    if not options.is_module and not os.path.exists(options.program):
        parser.error(f"there is no file {options.program}")
    if options.report is not None and options.report == options.trace:
        parser.error("--report and --trace name the same file")
    try:
        budget = bytes_in(options.budget)
        host_budget = host_bytes_in(options.host_budget or ("auto" if options.forecast else None))
        device = devices.choose(options.device)
        settings = Settings(
            budget,
            host_budget,
            on_cpu=device == "cpu",
            prints_stats=options.stats,
            forecasts=options.forecast,
            report=options.report,
            trace=options.trace,
            is_quiet=options.quiet,
            skips_checkpointing=options.no_checkpointing,
            fuses=not options.no_fusion,
        )
        if device is None:
            devices.refuse_what_cannot_fit(settings)
        processes.start_launcher(settings, device)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))

    # argparse would take a leading "--" out of the program's arguments.
    first = len(sys.argv) - len(options.arguments)
    arguments = sys.argv[first:] if sys.argv[first - 1] == options.program else sys.argv[first - 1 :]
    program.run(options.program, arguments, options.is_module)


if __name__ == "__main__":
    main()
