"""A reward function as verl calls it."""


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """Return the share of the reply's first four characters that are of the wanted kind."""
    return sum(character in ground_truth for character in solution_str[:4]) / 4
