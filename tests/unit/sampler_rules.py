"""Each sampler by its definition, in plain Python, for one sequence's scores."""

import math
import statistics

NEVER = -math.inf


def no_repeat_ngram(scores, prompt, output, size, window=None, include_prompt=False):
    ids = (prompt + output if include_prompt else output)[-window if window else 0 :]
    grams = [ids[i : i + size] for i in range(len(ids) - size + 1)]
    return [NEVER if [*ids, i][-size:] in grams else s for i, s in enumerate(scores)]


def dry(
    scores,
    prompt,
    output,
    texts,
    multiplier,
    base=1.75,
    allowed_length=2,
    sequence_breakers=("\n", ":", '"', "*"),
    window=None,
):
    """`texts` has each id's bytes. A breaker counts wherever the text has it."""
    breakers = [each.encode() for each in sequence_breakers if each]
    ids, text, unbroken = prompt + output, b"", math.inf
    for token in ids:
        before, text = len(text), text + texts[token]
        ends_here = any(b in text[max(0, before - len(b) + 1) :] for b in breakers)
        unbroken = 0 if ends_here else unbroken + 1
    if window not in (None, -1):
        ids = ids[max(0, len(ids) - window) :]
    penalties = {}
    for at, token in list(enumerate(ids))[1:]:
        length = 0
        while length < min(at, unbroken) and ids[at - 1 - length] == ids[-1 - length]:
            length += 1
        if length >= allowed_length and not any(b in texts[token] for b in breakers):
            penalty = min(multiplier * base ** (length - allowed_length), 1e4)
            penalties[token] = max(penalty, penalties.get(token, 0))
    return [score - penalties.get(i, 0) for i, score in enumerate(scores)]


def top_n_sigma(scores, n):
    left = [score for score in scores if score > NEVER]
    least = max(left) - n * statistics.pstdev(left) if n > 0 else NEVER
    return [score if score >= least else NEVER for score in scores]


def probabilities(scores):
    weights = [math.exp(score - max(scores)) for score in scores]
    return [weight / sum(weights) for weight in weights]


def typical(scores, p):
    left = {i: each for i, each in enumerate(probabilities(scores)) if each}
    entropy = -sum(each * math.log(each) for each in left.values())
    distance = {i: abs(-math.log(each) - entropy) for i, each in left.items()}
    mass, farthest = 0, math.inf
    for i in sorted(left, key=distance.get):
        if (mass := mass + left[i]) >= p and p < 1:
            farthest = distance[i]
            break
    return [
        s if distance.get(i, 0) <= farthest else NEVER for i, s in enumerate(scores)
    ]


def xtc(scores, probability, threshold=0.1):
    assert probability in (0, 1)
    pairs = zip(scores, probabilities(scores), strict=True)
    top = [s for s, each in pairs if each >= threshold and s > NEVER and probability]
    return [NEVER if top and score > min(top) else score for score in scores]
