import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindllm.inference.replies import Reply, split_calls

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


def read(text, stops=(), calls_tools=False):
    """The reply to a byte at a time, and its pieces."""
    reply, pieces = Reply(lambda ids: bytes(ids).decode(errors="replace"), stops, calls_tools), []
    for count, byte in enumerate(text.encode(), 1):
        pieces.append(reply.add(byte, count == len(text.encode())))
        if reply.is_stopped:
            break
    return reply, [piece for piece in pieces if piece]


def test_text_is_held_back_only_while_it_may_become_a_character_or_a_stop_string():
    assert read("a好ENxEND.", ["END"])[1] == ["a", "好", "ENx"]
    assert read("aEN", ["END"])[1] == ["a", "EN"]


@given(st.text("ab好", min_size=1, max_size=12), st.text("ab好", min_size=1, max_size=3))
def test_the_pieces_are_the_text_up_to_the_stop_string(text, stop):
    reply, pieces = read(text, [stop])
    assert "".join(pieces) == reply.text == text.partition(stop)[0] and reply.is_stopped == (stop in text)


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [(CALL, "", 1), (f"Sure. <b>\n{CALL}\n{CALL}\n", "Sure. <b>", 2), (f"a {CALL} b", "a\nb", 1), ("a \n", "a \n", 0)],
)
def test_calls_leave_the_text(text, content, count):
    reply, pieces = read(text, calls_tools=True)
    assert "".join(pieces) == content and [call[:2] for call in reply.calls] == [("add", {"a": 1})] * count


@pytest.mark.parametrize("body", ["{", "[]", '{"arguments": {}}', '{"name": 1}', "[" * 10_000], ids=range(5))
def test_a_broken_call_stays_text(body):
    text = f"{CALL}<tool_call>{body}</tool_call>"
    assert split_calls(text) == (text, [])
