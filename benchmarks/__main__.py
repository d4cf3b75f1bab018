"""Time ccnn beside its peers: `python -m benchmarks [GROUP ...] [--device cuda] [--save DIR]`.

`python -m benchmarks scaling --cases barron Law.expect` runs the cases whose names contain either.
"""

import argparse
import json
from importlib import import_module
from pathlib import Path

import pandas as pd

from ccnn.studies.runner import describe_environment

GROUPS = {
    "fit": "fitting.measure_cases",
    "richer": "fitting.measure_richer_models",
    "simulate": "simulation.measure_cases",
    "predict": "prediction.measure_cases",
    "metrics": "metrics.measure_cases",
    "growth": "prediction.measure_growth",
    "start": "prediction.measure_start_up",
    "families": "families.measure_cases",
    "calibrate": "calibration.measure_cases",
    "boundaries": "boundaries.measure_cases",
    "credit": "families.measure_credit",
    "planar": "planar.measure_cases",
    "neurons": "multivariate.measure_neurons",
    "wells": "multivariate.measure_wells",
    "ring": "multivariate.measure_ring",
    "untuned": "multivariate.measure_untuned_problems",
    "linear": "multivariate.measure_linear_problems",
    "games": "games.measure_cases",
    "stiff": "simulation.measure_stiff_cases",
    "compiler": "hardware.measure_compiler",
    "threads": "hardware.measure_threads",
    "device": "hardware.measure_device",
    "scaling": "scaling.measure_cases",
}
REQUIRED_DEVICES = {"device": "cuda", "scaling": "cpu"}  # by group
COLUMNS = "group operation size seconds peak_mb peer peer_seconds speed_up error peer_error width"


def measure_group(group: str, device: str, **options: list[str]) -> pd.DataFrame:
    """Run the benchmarks of `group` on `device`, printing each row as it completes."""
    module_name, function_name = GROUPS[group].split(".")
    rows = []
    for row in getattr(import_module(f"benchmarks.{module_name}"), function_name)(
        device, **options
    ):
        row["speed_up"] = row.get("peer_seconds", float("nan")) / row["seconds"]
        fields = (
            f"{column}={value:.3g}" if isinstance(value, float) else value
            for column, value in row.items()
            if value and pd.notna(value)
        )
        print(*fields, sep=" | ", flush=True)
        rows.append({"group": group} | row)
    return pd.DataFrame(rows, columns=COLUMNS.split())


def save_table(table: pd.DataFrame, stem: Path) -> None:
    """Replace the measured groups in a saved table, and keep the others."""
    if (path := stem.with_suffix(".csv")).exists():
        saved_table = pd.read_csv(path, dtype={"size": str})
        table = pd.concat([saved_table[~saved_table.group.isin(table.group)], table])
    order = table.group.map(list(GROUPS).index)
    table.iloc[order.argsort(kind="stable")].to_csv(path, index=False, float_format="%.3g")
    metadata = {"about": "Timings beside peers.", "environments": [describe_environment()]}
    stem.with_suffix(".json").write_text(json.dumps(metadata, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--save", type=Path, help="the published table is in ccnn/studies/results")
    parser.add_argument("--cases", nargs="+", help="parts of the names of cases in `scaling`")
    arguments = parser.parse_args()
    if unknown_groups := set(arguments.groups) - set(GROUPS):
        parser.error(f"unknown groups {sorted(unknown_groups)}; expected any of {list(GROUPS)}")
    if arguments.cases and (arguments.groups != ["scaling"] or arguments.save):
        parser.error("--cases needs the group `scaling` alone, and no --save")
    available = [g for g in GROUPS if REQUIRED_DEVICES.get(g, arguments.device) == arguments.device]
    if unavailable := set(arguments.groups) - set(available):
        parser.error(f"the groups {sorted(unavailable)} do not run on --device {arguments.device}")
    options = {"selection": arguments.cases} if arguments.cases else {}
    for group in arguments.groups or available:
        table = measure_group(group, arguments.device, **options)
        if arguments.save:
            save_table(table, arguments.save / f"benchmarks-{arguments.device}")
