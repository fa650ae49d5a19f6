"""Made-up machines and recordings for the replay harness. Times are in plain rounds."""

import math

from benchmarks.replay import Answer, Machine, Replay


def cpu(rows):
    return max(1 + 0.08 * (rows - 1), rows / 4.2)


def slow_cpu(rows):
    return 0.5 + rows / 2


def gpu(rows):
    return 1 + 0.004 * (rows - 1)


def engine(machine=cpu, share=0.08, claimed_share=None, **more):
    return Replay(
        Machine(machine, lambda rows: share * machine(rows), claimed_share or share, max_rows=512, **more)
    )


def fresh(rng, count):
    """Returns tokens that repeat only by chance."""
    return [rng.randrange(10, 5000) for _ in range(count)]


def answer(rng, prompt, tokens, skill=lambda position: 0.97):
    """`skill` gives the chance, by position, that the text follows the drafter's confidence."""
    rankings = []
    for position, token in enumerate(tokens, len(prompt)):
        gap = rng.choice([0.3, 0.5, 1, 1.5, 3, 6])
        logits, candidates = [-gap * rank for rank in range(8)], list(range(8))
        if rng.random() < skill(position):
            candidates[rng.choices(range(8), list(map(math.exp, logits)))[0]] = token
        rankings.append(dict(zip(candidates, logits, strict=True)))
    return Answer(prompt, tokens, {len(prompt): rankings})


def speed_up(replay, rng, requests=8, batch=1, prompt=40, length=150, chain=None, **drafter):
    """Returns the speed-up over plain decoding of whole requests, with their prefill."""
    plain = spent = 0
    for _ in range(requests):
        answers = [answer(rng, fresh(rng, prompt), fresh(rng, length), **drafter) for _ in range(batch)]
        cost = replay.generate(answers, chain)
        plain, spent = plain + cost.prefill + replay.plain(answers), spent + sum(cost)
    return plain / spent
