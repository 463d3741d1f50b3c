"""The demo's reward function, in verl's signature."""


def short_words(data_source: str, solution_str: str, ground_truth: str, extra_info: object = None) -> float:
    """The share of a response's words that have at most four letters."""
    words = solution_str.split()
    return sum(len(word.strip(".,!?")) <= 4 for word in words) / max(1, len(words))
