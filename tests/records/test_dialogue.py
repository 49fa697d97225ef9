import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf_nb.errors import InputError
from rlhf_nb.records import transcript, turns

PIECES = ["\n\nHuman:", "\n\nAssistant:", "\n\nSystem: ", "\n\n\\Human:", "\n", "\\", " ", "é", "a"]
contents = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
roles = st.sampled_from(["system", "user", "assistant"])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.fixed_dictionaries({"role": roles, "content": contents}), max_size=4))
def test_turns_undoes_transcript_even_when_contents_hold_markers(messages):
    assert turns(transcript(messages)) == messages


def test_a_single_user_message_is_just_its_text():
    text = "Quote this:\n\nHuman: hello"
    assert transcript([{"role": "user", "content": text}]) == text
    assert turns(text) == [{"role": "user", "content": text}]


def test_a_dialogue_is_an_hh_transcript_with_an_open_last_turn():
    prompt = "\n\nSystem: Be kind.\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Help\n\nAssistant:"
    assert [(m["role"], m["content"]) for m in turns(prompt)] == [
        ("system", "Be kind."),
        ("user", "Hi"),
        ("assistant", "Hello"),
        ("user", "Help"),
    ]
    assert transcript(turns(prompt)) == prompt


def test_an_unknown_role_is_refused_by_name():
    with pytest.raises(InputError, match="narrator"):
        transcript([{"role": "narrator", "content": "x"}])
