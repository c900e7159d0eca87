"""python -m remat --budget 20GiB train.py --its --own --flags"""

import argparse
import os
import sys

from remat._budget import bytes_in
from remat._launcher import devices, processes, program
from remat._launcher.settings import Settings


def _parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        prog="python -m remat", description="Runs a PyTorch program within a memory budget.", allow_abbrev=False
    )
    parser.add_argument("--budget", metavar="SIZE", help="such as 20GiB; with none, all of the device")
    parser.add_argument("--host-budget", metavar="SIZE", help="the host's memory in which tensors may wait")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default the GPU of LOCAL_RANK, or the first one used")
    parser.add_argument("--stats", action="store_true", help="print where the memory went, at the end")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module's name")
    parser.add_argument("program", help="a script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")
    return parser, parser.parse_args()


def main() -> None:
    parser, options = _parse_arguments()
    if not options.is_module and not os.path.exists(options.program):
        parser.error(f"there is no file {options.program}")
    try:
        budget, host_budget = bytes_in(options.budget), bytes_in(options.host_budget or None)
        device = devices.choose(options.device)
        settings = Settings(budget, host_budget, on_cpu=device == "cpu", prints_stats=options.stats)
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
