"""Draws docs/chart.svg from results.json.

python -m benchmarks.chart
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.compare import WORKLOADS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVERS = {
    "tokenmill": ("Tokenmill", "#17605a"),
    "llama-q8_0": ("llama-server Q8_0", "#b9b4a8"),
    "openvino": ("OpenVINO int8", "#7c7f88"),
    "ik-q8_0": ("ik_llama.cpp Q8_0", "#9a8f7c"),
}


def main():
    here = Path(__file__).parent
    rows = [row for row in json.loads((here / "results.json").read_text()) if row["model"] == MODEL]
    speeds = {(row["workload"], row["server"]): row["tokens_per_second"] for row in rows}
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9}
    figure, panels = plt.subplots(2, len(WORKLOADS) // 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    names, colours = zip(*SERVERS.values(), strict=True)
    for panel, workload in zip(panels.flat, WORKLOADS, strict=True):
        values = [speeds.get((workload, server), 0) for server in SERVERS]
        panel.bar_label(
            panel.barh(names, values, color=colours),
            [f"{v:g}" if v else "not run" for v in values],
            padding=2,
        )
        panel.set(title=workload, xticks=[], xlim=(0, 1.35 * max(values)))
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.supxlabel("Output tokens a second, prefill included. SmolLM2-135M on 2 cores.", fontsize=9)
    figure.savefig(here.parent / "docs/chart.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
