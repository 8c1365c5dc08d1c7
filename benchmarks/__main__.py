"""Runs suites of cases, prints them, and updates the record for this hardware.

A suite is a module of `benchmarks.suites` with a function `list_cases(settings)`. That yields
pairs of a name and a function, which builds the `Case` or is a context manager that does.
"""

import argparse
import contextlib
import datetime
import importlib
import json
import os
import pkgutil
import re
import sys
import traceback
from pathlib import Path

from . import harness, machine, suites

RESULTS = Path(__file__).parent / "results"
DEFAULT = {"cpu": ["tall", "shapes"], "cuda": ["gpu", "gpu_calls", "nn"]}


def parse_arguments(arguments):
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(known)}; default: {DEFAULT}")
    parser.add_argument("--device", choices=DEFAULT, default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument(
        "--repetitions", type=int, default=5, help="timings of each implementation on a CPU"
    )
    parser.add_argument("--small", action="store_true", help="tiny sizes; records nothing")
    parser.add_argument("--results", type=Path, default=RESULTS, help="directory of the records")
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(known):
        parser.error(f"unknown suites {sorted(unknown)}; choose from {known}")
    return options


def update_record(options, suite, results):
    name = machine.get_hardware_name(options.device)
    path = options.results / f"{re.sub('[^a-z0-9]+', '-', name.lower()).strip('-')}.json"
    content = json.loads(path.read_text()) if path.exists() else {"hardware": name, "suites": {}}
    earlier = content["suites"].get(suite, {}).get("cases", {}) if options.only else {}
    content["suites"][suite] = {
        "date": datetime.date.today().isoformat(),
        "versions": machine.get_versions(),
        "cases": earlier
        | json.loads(json.dumps(results), parse_float=lambda x: float(f"{float(x):.4g}")),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n")


def main(arguments=None):
    options = parse_arguments(arguments)
    if options.device == "cuda":
        os.environ["SCIPY_ARRAY_API"] = "1"  # Without it scikit-learn rejects tensors.
    settings, failed = harness.Settings(options.device, options.small, options.repetitions), []
    print(machine.get_hardware_name(options.device), "- a ratio is that time over eigenspan's")
    for suite in options.suites or DEFAULT[options.device]:
        results = {}
        for name, build in importlib.import_module(f"{suites.__name__}.{suite}").list_cases(
            settings
        ):
            if not re.search(options.only, name):
                continue
            try:
                results[name] = _run(build, settings)
            except Exception:
                failed.append(name)
                print(f"\n{name} FAILED\n{traceback.format_exc()}")
            else:
                harness.report(name, results[name])
                if not options.small:
                    update_record(options, suite, results)
            machine.release_memory()
    return f"Failed: {failed}" if failed else 0


def _run(build, settings):
    case = build()
    with contextlib.nullcontext(case) if isinstance(case, harness.Case) else case as ready:
        return harness.run(ready, settings)


if __name__ == "__main__":
    sys.exit(main())
