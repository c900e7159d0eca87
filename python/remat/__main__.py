"""python -m remat --budget 20GiB train.py --its --own --flags"""

import argparse
import atexit
import os
import runpy
import sys

import remat


def _parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        prog="python -m remat", description="Runs a PyTorch program within a memory budget.", allow_abbrev=False
    )
    parser.add_argument("--budget", metavar="SIZE", help="such as 20GiB; with none, all of the device")
    parser.add_argument("--host-budget", metavar="SIZE", help="the host's memory in which tensors may wait")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default the first GPU, or that of LOCAL_RANK")
    parser.add_argument("--stats", action="store_true", help="print where the memory went, at the end")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module's name")
    parser.add_argument("program", help="a script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")
    return parser, parser.parse_args()


def main() -> None:
    parser, options = _parse_arguments()
    if not options.is_module and not os.path.exists(options.program):
        parser.error(f"there is no file {options.program}")
    device = options.device or f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        remat.set_budget(options.budget, host=options.host_budget, device=device)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    if options.stats:
        atexit.register(lambda: print(remat.stats(device), file=sys.stderr))

    # argparse would take a leading "--" out of the program's arguments.
    given = sys.argv[1:]
    rest = len(options.arguments)
    sys.argv = given[-rest - 1 :] if given[-rest - 1] == options.program else given[-rest - 2 :]
    if options.is_module:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(options.program))
        runpy.run_path(options.program, run_name="__main__")


if __name__ == "__main__":
    main()
