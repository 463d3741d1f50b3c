def even_share(data_source, solution_str, ground_truth, extra_info=None):
    words = solution_str.split()
    return {"score": sum(int(word[1:]) % 2 == 0 for word in words) / max(1, len(words)), "words": len(words)}
