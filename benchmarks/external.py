"""Evaluates a ChestX-ray14 run on Kermany's pediatric X-rays, as `sevjax evaluate` does.

    python benchmarks/external.py RUN_DIR KERMANY_DIR

The external label PNEUMONIA is mapped once to Pneumonia and once to its parent, Lung Opacity,
because a model may predict a sign such as Infiltration instead. Both results are always reported.
"""

import argparse

import sevjax
from sevjax.files.storage import write_json
from sevjax.runtime.devices import enable_compilation_cache
from sevjax.runtime.environment import describe_environment

# Patient numbers restart in each split, and for bacterial and viral pneumonia.
PATIENT_PATTERN = r"(train|test)/.*/(person\d+_[a-z]+|.*IM-\d+)"
CREDIT = "Kermany, Zhang and Goldbaum, Mendeley Data, 2018 (CC BY 4.0); a copy resized to 224 px"
REPORT_KEYS = "model", "inference", "data", "notes", "external"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--out", default="results/external.json")
    arguments, results = parser.parse_args(), {}
    enable_compilation_cache()
    for model_label in "Pneumonia", "Lung Opacity":
        report = sevjax.evaluate(
            arguments.run,
            arguments.data,
            name="folders",
            label_map={"PNEUMONIA": model_label},
            patient_pattern=PATIENT_PATTERN,
        )
        results[model_label] = {key: report[key] for key in REPORT_KEYS}
        label_metrics = report["rules"][report["default_rule"]]["per_label"]
        results[model_label]["false_alarms"] = {
            name: metrics["false_alarms"] for name, metrics in label_metrics.items()
        }
        print(sevjax.format_summary(report))
    metadata = {"credit": CREDIT, "settings": report["settings"], "machine": describe_environment()}
    write_json(arguments.out, metadata | {"readings": results})


if __name__ == "__main__":
    main()
