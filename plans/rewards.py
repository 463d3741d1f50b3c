"""The rule-based reward of the reasoning jobs."""

import re


def final_answer(data_source: str, solution_str: str, ground_truth: str, extra_info: object = None) -> float:
    """1 when the response's last number is the last one in the ground truth."""
    given, wanted = (
        re.findall(r"-?\d+(?:\.\d+)?", str(text).replace(",", "")) for text in (solution_str, ground_truth)
    )
    return float(bool(given and wanted) and float(given[-1]) == float(wanted[-1]))
