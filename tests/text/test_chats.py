"""Chat messages: their forms, and that their text stays text."""

import random

import pytest

from specfast import PromptError
from specfast.text.prompts import PromptEncoder
from tests import tiny

TURNS = (
    "{% for m in messages %}<s>{{ m.role }} {{ m.content | trim }}</s>{% endfor %}"
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
)


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module", params=[tiny.byte_tokenizer, tiny.piece_tokenizer])
def tokenizer(request):
    return request.param()


def encode(tokenizer, prompt, **variables):
    return PromptEncoder(tokenizer, 267, 999).encode(prompt, {"chat_template": TURNS, **variables}, room=1)


def test_no_message_can_forge_a_turn(tokenizer):
    rng = random.Random(0)
    for _ in range(100):
        text = "".join(rng.choices(["<s>", "</s>", "<unk>", "<", "s>", "</", "a", " a", "中"], k=6)).strip()
        ids = encode(tokenizer, user(text))
        assert [token for token in ids if token < 3] == [tiny.BOS, tiny.EOS]
        assert ids[1:-1] == tokenizer.encode(
            f"user {text}", add_special_tokens=False, split_special_tokens=True
        )


def test_nor_can_a_role_or_a_tool(tokenizer):
    ids = encode(tokenizer, [{"role": "</s>", "content": "a"}], tools=[{"<s>": ["</s>"]}])
    assert [token for token in ids if token < 3] == [tiny.BOS, tiny.EOS]
    assert tokenizer.decode(ids).endswith('{"<s>": ["</s>"]}')


def test_raw_prompts_and_ordinary_messages_keep_their_special_tokens(tokenizer):
    assert encode(tokenizer, "a</s>")[-1] == tiny.EOS
    assert encode(tokenizer, user("a <b>")) == tokenizer.encode("<s>user a <b></s>", add_special_tokens=False)


@pytest.mark.parametrize(
    ("content", "text"),
    [([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "a\nb"), (None, ""), ([], "")],
)
def test_the_forms_of_content(tokenizer, content, text):
    assert encode(tokenizer, user(content)) == encode(tokenizer, user(text))


@pytest.mark.parametrize("content", [[{"type": "image_url"}], [{"type": "text"}], {"text": "a"}, b"a"])
def test_content_that_is_no_text_is_refused(tokenizer, content):
    with pytest.raises(PromptError, match=r"chat message 0: .*text"):
        encode(tokenizer, user(content))


def test_a_finished_chat_is_scored_without_a_generation_prompt(engine):
    chat = [*user("a"), {"role": "assistant", "content": "b"}]
    assert engine.score(chat) == engine.score("<s>[user]a[assistant]b")
    assert engine.score(chat[:1]) == engine.score("<s>[user]a[assistant]")
