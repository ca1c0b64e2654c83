"""Run the full-size CIFAR-100 table, most valuable rows first. It needs an accelerator.

python benchmarks/full_size.py [--output runs/full-size] [--groups t5 b0_t10] [--KEY VALUE ...]

Repeat the command to resume. The finished rows are printed after each group. Other options go to
`svcil`: `--data.root DIR`, `--seed 1`, or `--data.per_class 10 --train.max_steps 2` to smoke-test.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import print_header, print_row

BYTE_CAP = {"memory.bytes": [2000 * 32 * 32 * 3]}
SVCIL, ICARL = {"method": ["svcil"]}, {"method": ["icarl"]}
SVCIL_MEMORIES = [SVCIL, SVCIL | BYTE_CAP, SVCIL | BYTE_CAP | {"memory.store": ["features"]}]
# The configs and the sweep of each group, whose runs share a base task where they can.
GROUPS = {
    "t5": (["cifar100/t5"], SVCIL_MEMORIES),
    "b0_t10": (["cifar100/b0_t10"], [SVCIL | BYTE_CAP, SVCIL]),
    "t5-readings": (["cifar100/t5", "recipe/paper", "ablate/readings"], None),
    "t5-baselines": (["cifar100/t5"], [ICARL, ICARL | BYTE_CAP, {"method": ["podnet", "fecam"]}]),
    "t10": (["cifar100/t10"], SVCIL_MEMORIES),
    "t20": (["cifar100/t20"], SVCIL_MEMORIES),
    "fewshot": (["cifar100/fewshot"], [SVCIL]),
}


def run_group(name, output_directory, options):
    """Run or resume the group `name`, and return the exit status of `svcil`."""
    configs, sweep = GROUPS[name]
    with tempfile.TemporaryDirectory() as directory:
        sweep_path = Path(directory, "sweep.yaml")
        sweep_path.write_text(json.dumps({"sweep": sweep} if sweep else {}))
        command = [sys.executable, "-m", "svcil_jax.main", "--output", output_directory / name]
        command += [word for config in (*configs, sweep_path) for word in ("--config", config)]
        return subprocess.run([*command, *options], stdout=sys.stderr).returncode


def print_results(output_directory):
    """Print a row for each finished run."""
    print_header("Group", "Run", "AVG", "LAST", "Memory, MB", "Learning, s")
    for name in GROUPS:
        for path in sorted(output_directory.glob(f"{name}/*/results.json")):
            results = json.loads(path.read_text())
            figures = [results[key] for key in ("average_accuracy", "last_accuracy")]
            figures += results["memory_bytes"] / 1e6, results["seconds"]
            print_row(name, path.parent.name, *(f"{figure:.1f}" for figure in figures))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, default=Path("runs/full-size"))
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    args, options = parser.parse_known_args()
    for name in args.groups:
        if status := run_group(name, args.output, options):
            sys.exit(status)
        print_results(args.output)


if __name__ == "__main__":
    main()
