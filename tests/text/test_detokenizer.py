import random

import pytest

from specfast.text.detokenizer import Detokenizer, Vocabulary
from tests import tiny
from tests.text.helpers import ours


@pytest.fixture(scope="module", params=[tiny.byte_tokenizer, tiny.piece_tokenizer])
def tokenizer(request):
    return request.param()


def pieces(tokenizer, prompt, tokens, skip_special=True):
    text = Detokenizer(Vocabulary(ours(tokenizer)), prompt, skip_special)
    return [*map(text.add, tokens), text.flush()]


def test_any_split_into_prompt_and_output(tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        start, rest = (
            "".join(rng.choices(["a", " a", " ", "b", "中", "文", "🙂", "é", "\n"], k=7)) for _ in range(2)
        )
        prompt, ids = tokenizer.encode("b" + start + "🙂"), tokenizer.encode("b" + start + "🙂" + rest)
        assert "".join(pieces(tokenizer, prompt, ids[len(prompt) :])) == rest


def test_a_character_waits_for_its_last_byte(tokenizer):
    ids = tokenizer.encode("b🙂中")
    assert pieces(tokenizer, ids[:-7], ids[-7:]) == ["", "", "", "🙂", "", "", "中", ""]
    assert pieces(tokenizer, ids[:-2], ids[-2:]) == ["", "中", ""]  # the prompt ends within it
    assert "".join(pieces(tokenizer, ids[:-7], ids[-7:-6])) == "\ufffd"  # the output does


def test_broken_bytes_leave_the_characters_around_them_alone(tokenizer):
    prompt = tokenizer.encode("b")
    ids = tokenizer.encode("b中文字")[len(prompt) :]
    assert "".join(pieces(tokenizer, prompt, ids[:-2])) == "中文\ufffd"
    for start in ("\ufffd", "\ufffd" * 4, "🙂\ufffd"):
        assert "".join(pieces(tokenizer, tokenizer.encode(start), ids)) == "中文字"


def test_a_token_that_ends_within_a_character_gives_what_it_has():
    tokenizer = tiny.byte_tokenizer()
    assert pieces(tokenizer, [tiny.BOS], tokenizer.encode("a中")[1:]) == ["a", "", "中", ""]


def test_random_bytes_decode_as_the_tokenizer_decodes_them():
    tokenizer, rng = tiny.byte_tokenizer(), random.Random(0)
    for _ in range(200):
        ids = rng.choices(range(3, 260), k=30)
        assert "".join(pieces(tokenizer, [tiny.BOS], ids)) == tokenizer.decode(ids)


def test_special_tokens_and_padding(tokenizer):
    ids = tokenizer.encode("b a")
    tokens = [tiny.EOS, 266, *ids[len(tokenizer.encode("b")) :]]
    assert "".join(pieces(tokenizer, [*tokenizer.encode("b"), *[tiny.EOS] * 20], tokens)) == " a"
    assert "".join(pieces(tokenizer, tokenizer.encode("b"), tokens, skip_special=False)) == "</s> a"


def test_a_run_of_undecodable_bytes_keeps_flowing_and_is_decoded_once(tokenizer, monkeypatch):
    stray, decoded, decode = tokenizer.encode("b🙂")[-1], [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **more: decoded.extend(ids) or decode(ids, **more))
    assert pieces(tokenizer, tokenizer.encode("b"), [stray] * 500) == ["\ufffd"] * 500 + [""]
    assert len(decoded) < 20
