"""Every shape in which one conversation is saved gives the tokens that transformers makes of it."""

import json

import datasets
import pandas
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bitlathe.core.errors import Refused

quick = settings(derandomize=True, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck))
WITH_TOOLS = (
    "{% if tools %}[tools]{{ tools|tojson }}{% endif %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments|items %} {{ key }}={{ value }}{% endfor %}</call>{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role|upper }}: "
    "{% for part in m.content|selectattr('type', 'equalto', 'text') %}{{ part.text }} {% endfor %}{% endfor %}"
)
SYSTEM, QUESTION, THOUGHT, ANSWER = "You keep a store.", "How many bolts?", "I should count.", "Seven bolts."
SCHEMA = {"type": "object", "properties": {"part": {"type": "string"}}}
FUNCTION = {"name": "stock", "description": "Counts parts.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "stock", "arguments": {"part": "bolt"}}
SENT_CALL = {"name": "stock", "arguments": '{"part": "bolt"}'}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts, kind="text", key="text"):
    return [{"type": kind, key: text} for text in texts]


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


ASKED, ANSWERED = turn("user", QUESTION), turn("assistant", ANSWER)
WHOLE = [
    turn("system", SYSTEM),
    ASKED,
    turn("assistant", "", reasoning_content=THOUGHT, tool_calls=[{"type": "function", "function": CALL}]),
    turn("tool", "7"),
    ANSWERED,
]
SENT = [
    turn("system", SYSTEM),
    ASKED,
    turn("assistant", None, reasoning=THOUGHT, tool_calls=[{"id": "a", "type": "function", "function": SENT_CALL}]),
    turn("tool", "7", tool_call_id="a"),
]
REQUEST = {"model": "m", "messages": SENT, "tools": TOOLS}
RESPONSE = {"model": "m", "choices": [{"index": 0, "message": ANSWERED}]}
ANTHROPIC = {
    "model": "m",
    "system": parts(SYSTEM),
    "tools": [{"name": "stock", "description": "Counts parts.", "input_schema": SCHEMA}],
    "messages": [
        ASKED,
        turn(
            "assistant",
            [
                {"type": "thinking", "thinking": THOUGHT, "signature": "x"},
                {"type": "tool_use", "id": "a", "name": "stock", "input": {"part": "bolt"}},
            ],
        ),
        turn("user", [{"type": "tool_result", "tool_use_id": "a", "content": parts("7")}]),
    ],
}
RESPONSES = {
    "model": "m",
    "instructions": SYSTEM,
    "tools": [{"type": "function", **FUNCTION}],
    "input": [
        turn("user", parts(QUESTION, kind="input_text")),
        {"type": "reasoning", "summary": parts(THOUGHT, kind="summary_text")},
        {"type": "function_call", "call_id": "a", **SENT_CALL},
        {"type": "function_call_output", "call_id": "a", "output": "7"},
    ],
}
OUTPUT = [turn("assistant", parts(ANSWER, kind="output_text"), type="message")]
AGENTS = {
    "openai": {"messages": [*SENT, ANSWERED], "tools": TOOLS},
    "developer": {"messages": [turn("developer", SYSTEM), *SENT[1:], ANSWERED], "tools": TOOLS},
    "functions": {
        "messages": [
            *SENT[:2],
            turn("assistant", None, function_call=SENT_CALL, reasoning_content=THOUGHT),
            turn("function", "7", name="stock"),
            ANSWERED,
        ],
        "functions": [FUNCTION],
    },
    "batch": {"custom_id": "1", "body": REQUEST, "response": {"status_code": 200, "body": RESPONSE}},
    "log": {"id": "chatcmpl-" + "f" * 900, "request": REQUEST, "response": RESPONSE},
    "deep-log": {"event": {"request": {"body": REQUEST}, "response": {"body": RESPONSE}}},
    "log-of-strings": {"request": json.dumps(REQUEST), "response": json.dumps(RESPONSE)},
    "openai-preference": {"input": REQUEST, "preferred_output": [ANSWERED], "non_preferred_output": [ASKED]},
    "responses": {**RESPONSES, "output": OUTPUT},
    "responses-log": {"request": RESPONSES, "response": {"model": "m", "output": OUTPUT}},
    "anthropic": {"params": ANTHROPIC, "result": {"type": "succeeded", "message": turn("assistant", parts(ANSWER))}},
    "llama-factory": {
        "conversations": sharegpt(
            ("human", QUESTION),
            ("function_call", f"<think>\n{THOUGHT}\n</think>\n\n{json.dumps(CALL)}"),
            ("observation", "7"),
        ),
        "chosen": {"from": "gpt", "value": ANSWER},
        "rejected": {"from": "gpt", "value": "None."},
        "system": SYSTEM,
        "tools": json.dumps([FUNCTION]),
    },
    "llama-factory-parts": {
        "messages": [
            turn("system", parts(SYSTEM, key="value")),
            turn("user", parts(QUESTION, key="value")),
            turn("assistant", [{"type": "reasoning", "value": THOUGHT}, {"type": "tool_call", "value": repr(CALL)}]),
            turn("tool", parts("7", key="value")),
            turn("assistant", parts(ANSWER, key="value")),
        ],
        "tools": json.dumps(TOOLS),
    },
    "trl": {"prompt": WHOLE[:2], "completion": WHOLE[2:], "tools": TOOLS},
    "ms-swift": {
        "tools": [json.dumps(TOOLS[0])],
        "messages": [
            *WHOLE[:2],
            turn("assistant", "", reasoning_content=THOUGHT),
            turn("tool_call", json.dumps(CALL)),
            turn("tool_response", "7"),
            ANSWERED,
        ],
    },
}
EXCHANGES = {
    "alpaca-preference": {"instruction": QUESTION, "input": "", "chosen": ANSWER, "rejected": "None."},
    "prompt-chosen": {"prompt": QUESTION, "chosen": ANSWER, "rejected": "None."},
    "conversational": {"prompt": [ASKED], "chosen": [ANSWERED], "rejected": [turn("assistant", "None.")]},
    "implicit-prompt": {"chosen": [ASKED, ANSWERED], "rejected": [ASKED, turn("assistant", "None.")]},
    "prompt-twice": {"prompt": QUESTION, "chosen": [ASKED, ANSWERED], "rejected": [ASKED]},
    "chat-then-text": {"prompt": [ASKED], "response": ANSWER},
    "query": {"query": QUESTION, "response": ANSWER, "history": []},
    "rounds": {"conversation": [{"human": QUESTION, "assistant": ANSWER}]},
    "responses-string": {"model": "m", "input": QUESTION, "output": OUTPUT},
    "row-as-string": json.dumps({"messages": [ASKED, ANSWERED]}),
}


@pytest.fixture
def template(tokenizer, monkeypatch):
    def use(source):
        monkeypatch.setattr(tokenizer, "chat_template", source)

    use(WITH_TOOLS)
    return use


@pytest.fixture
def reference(tokenizer):
    return lambda messages, **options: tokenizer.apply_chat_template(messages, tokenize=False, **options)


@pytest.fixture
def rows(file):
    return lambda *rows: file("a.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def warnings(samples):
    found = {each.code.removeprefix("calibration-"): each.message for each in samples.findings}
    return {code: message for code, message in found.items() if not code.startswith(("few-", "column", "long-"))}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("shape", AGENTS)
def test_an_agents_conversation_reaches_the_template_whole(draw, read, rows, template, reference, shape, count):
    path = rows(*(AGENTS[shape] for _ in range(count)))
    assert read(path) == [reference(WHOLE, tools=TOOLS)] * count
    assert not warnings(draw(path, seq_len=4096))


@pytest.mark.parametrize("shape", EXCHANGES)
def test_a_question_and_its_answer_are_two_turns(read, rows, template, reference, shape):
    assert read(rows(EXCHANGES[shape], EXCHANGES[shape])) == [reference([ASKED, ANSWERED])] * 2


@pytest.mark.parametrize("names", [("instruction", "output"), ("query", "response")])
def test_the_system_prompt_and_history_come_first(read, rows, template, reference, tmp_path, names):
    row = {names[0]: QUESTION, names[1]: ANSWER, "system": SYSTEM, "history": [["Hello?", "Yes."]]}
    pandas.DataFrame([row]).to_csv(tmp_path / "a.csv")
    expected = reference([WHOLE[0], turn("user", "Hello?"), turn("assistant", "Yes."), ASKED, ANSWERED])
    assert read(rows(row)) == read(tmp_path / "a.csv") == [expected]


def test_a_request_alone_ends_with_the_prompt_for_its_answer(read, rows, template, reference):
    expected = [reference(WHOLE[:-1], tools=TOOLS, add_generation_prompt=True)]
    path = rows({"custom_id": "1", "url": "/v1/chat/completions", "body": REQUEST})
    assert read(path) == read(path, column="body") == read(path, column="body.messages") == expected


def test_the_completions_api_uses_no_template(read, rows):
    row = {"request": {"model": "m", "prompt": "The sky is"}, "response": {"choices": [{"index": 0, "text": " blue."}]}}
    assert read(rows(row)) == ["The sky is blue."]


def test_a_requests_options_and_documents_reach_the_template(read, rows, template):
    template("{{ enable_thinking }} {{ reasoning_effort }} {{ documents[0].text }} {{ messages[0].content }}")
    options = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}
    assert read(rows({"messages": [ASKED], "documents": [{"text": "A list."}], **options})) == [
        f"False low A list. {QUESTION}"
    ]


def test_a_file_may_be_one_conversation(read, file, template, reference):
    assert read(file("a.json", json.dumps([ASKED, ANSWERED], indent=1))) == [reference([ASKED, ANSWERED])]


def test_conversations_survive_parquet_and_a_csv_made_from_it(read, file, template, reference, tmp_path):
    other = {"type": "function", "function": {"name": "price", "description": "Prices a part."}}
    row = {"messages": WHOLE, "tools": [*TOOLS, other]}
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [reference(WHOLE, tools=row["tools"])]
    pandas.read_parquet(tmp_path / "a.parquet")[["messages"]].to_csv(tmp_path / "numpy.csv")
    pandas.DataFrame({"messages": [json.dumps(WHOLE, indent=2)]}).to_csv(tmp_path / "indented.csv", index=False)
    assert read(tmp_path / "numpy.csv") == read(tmp_path / "indented.csv") == [reference(WHOLE)]


@pytest.mark.parametrize("content", [QUESTION, parts(QUESTION), parts(QUESTION, "And nuts?")])
def test_a_template_that_reads_parts_gets_parts(read, rows, template, reference, content):
    template(PARTS_ONLY)
    as_parts = parts(content) if isinstance(content, str) else content
    expected = reference([turn("user", as_parts), turn("assistant", parts(ANSWER))])
    assert read(rows({"messages": [turn("user", content), ANSWERED]})) == [expected]
    assert QUESTION in expected


def test_a_template_that_reads_strings_gets_the_parts_joined(read, rows, template):
    row = {"messages": [turn("user", parts("One.", "Two.")), ANSWERED]}
    assert read(rows(row)) == [f"[user]One.\nTwo.[assistant]{ANSWER}"]


def test_a_template_may_want_arguments_as_json_or_results_as_parts(read, rows, template):
    template("{{ 'Call: ' + messages[2].tool_calls[0].function.arguments }}")
    assert read(rows(AGENTS["trl"])) == ['Call: {"part": "bolt"}']
    template(PARTS_ONLY)
    assert "TOOL: 7 " in read(rows(AGENTS["trl"]))[0]


def test_the_starter_text_reaches_a_template_that_reads_parts(draw, template):
    template(PARTS_ONLY)
    assert "lost-text" not in warnings(draw(samples=4))


def test_the_template_for_tools_is_chosen_where_there_are_tools(read, rows, template, reference):
    template({"default": "{{ messages[0].content }}", "tool_use": WITH_TOOLS})
    assert read(rows(AGENTS["openai"], {"messages": [ASKED]})) == [reference(WHOLE, tools=TOOLS), QUESTION]


def test_what_the_template_drops_is_named(draw, rows, template):
    template("{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }} 7{% endfor %}")
    message = warnings(draw(rows(AGENTS["openai"], {"messages": [ASKED, turn("judge", "Fair.")]})))["lost-text"]
    for kind in ("system prompts", "tools", "tool calls", "tool results", "reasoning", "text of the role 'judge'"):
        assert f" {kind} (in 1)" in message
    assert "'user'" not in message


def test_reasoning_that_a_template_cuts_from_the_content_is_reported(draw, rows, template):
    template("{% for m in messages %}{{ m.content.split('</think>')[-1]|trim }}{% endfor %}")
    for thought, lost in [(THOUGHT, True), ("\n\n", False)]:
        samples = draw(rows({"messages": [ASKED, turn("assistant", f"<think>{thought}</think>{ANSWER}")]}))
        assert ("lost-text" in warnings(samples)) == lost


@pytest.mark.parametrize(
    ("message", "lost"),
    [
        (turn("user", [{"type": "audio_url", "audio_url": {"url": "data:,"}}, *parts("Hear?")]), "audio"),
        (turn("user", [{"type": "search_result", "title": "A page"}]), "parts of the type 'search_result'"),
        (turn("assistant", None, tool_calls=[{"function": {"name": "stock", "arguments": '{"pa'}}]), "arguments"),
    ],
)
def test_what_is_not_text_is_reported(draw, rows, template, message, lost):
    assert lost in warnings(draw(rows({"messages": [ASKED, message]})))["lost-text"]


def test_plain_text_keeps_the_whole_conversation(read, rows):
    (text,) = read(rows(AGENTS["anthropic"]), chat_template=False)
    assert all(each in text for each in ("Counts parts.", SYSTEM, QUESTION, THOUGHT, '"bolt"', "\n7\n", ANSWER))


def test_calls_without_ids_get_ones_that_their_results_repeat(read, rows, template):
    template("{{ messages[2].tool_calls[0].id }} {{ messages[3].tool_call_id }}")
    assert read(rows(AGENTS["ms-swift"])) == ["call00001 call00001"]


def test_samples_that_hold_only_a_shared_system_prompt_are_reported(draw, rows, template):
    path = rows(*({"system": SYSTEM * 9, "query": str(number), "response": ANSWER} for number in range(4)))
    assert "3 samples repeat another" in warnings(draw(path, samples=4, seq_len=32))["same-samples"]


words = st.text("ab é中\"'\\{}\n", max_size=8).map(lambda text: f"x{text}x")


@quick
@given(st.lists(st.tuples(words, words, words, words), min_size=1, max_size=3), words)
def test_any_dialogue_reads_alike_from_openai_anthropic_and_sharegpt(read, rows, template, reference, rounds, system):
    expected, openai, anthropic, shared = [turn("system", system)], [turn("system", system)], [], []
    for question, argument, result, answer in rounds:
        call = {"name": "stock", "arguments": {"part": argument}}
        sent = call | {"arguments": json.dumps(call["arguments"])}
        for messages, function in [(expected, call), (openai, sent)]:
            messages += [turn("user", question), turn("assistant", "", tool_calls=[{"function": function}])]
            messages += [turn("tool", result), turn("assistant", answer)]
        anthropic += [
            turn("user", question),
            turn("assistant", [{"type": "tool_use", "name": "stock", "input": call["arguments"]}]),
            turn("user", [{"type": "tool_result", "content": result}]),
            turn("assistant", parts(answer)),
        ]
        shared += sharegpt(
            ("human", question), ("function_call", json.dumps(call)), ("observation", result), ("gpt", answer)
        )
    path = rows({"messages": openai}, {"system": system, "messages": anthropic}, {"system": system, "chat": shared})
    assert read(path) == [reference(expected)] * 3


def places(value):
    """Every list or object inside `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


ODD = [None, "", 0, 1.5, True, [], {}, [[]], [{}], [1], "[{", "\ud800", {"role": 1}, {"type": []}, [ASKED], ASKED]


@settings(quick, max_examples=300)
@given(st.sampled_from(sorted(AGENTS)), st.integers(0, 999), st.sampled_from(ODD), st.booleans())
def test_an_odd_value_anywhere_is_read_or_refused_by_name(draw, rows, template, shape, place, odd, templated):
    row = json.loads(json.dumps(AGENTS[shape]))
    everywhere = list(places(row))
    holder, key = everywhere[place % len(everywhere)]
    holder[key] = odd
    try:
        assert draw(rows(row), chat_template=templated).ids
    except Refused as error:
        assert "a.jsonl" in str(error)


@pytest.mark.parametrize("null", ["null", "None", [""], "[]", None])
def test_a_null_in_any_spelling_is_no_tool_and_no_call(draw, read, rows, template, reference, null):
    path = rows({"messages": [ASKED, ANSWERED | {"tool_calls": null}], "tools": null})
    assert read(path) == [reference([ASKED, ANSWERED])]
    assert not warnings(draw(path))


@pytest.mark.parametrize(
    ("beside", "lost"),
    [
        ({"tools": ["stock"]}, "tools that are not"),
        ({"tools": '[{"name": "sto'}, "tools that are not"),
        ({"history": ["Hello?"]}, "a history"),
        ({"system": "You keep bees."}, "a second system prompt"),
    ],
)
def test_a_column_that_cannot_join_the_conversation_is_reported(draw, read, rows, template, reference, beside, lost):
    messages = [WHOLE[0], ASKED, ANSWERED]
    path = rows({"messages": messages, **beside})
    assert read(path) == [reference(messages)]
    assert lost in warnings(draw(path))["lost-text"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Add.", "input": ["1", "2"], "output": "3"}, "[user]Add.\n\n1\n2[assistant]3"),
        ({"instruction": "Add.", "input": {"a": 1}, "output": "1"}, '[user]Add.\n\n{"a": 1}[assistant]1'),
        ({"prompt": "Add.", "completions": ["So.", "3"], "labels": [True, True]}, "[user]Add.[assistant]So.\n3"),
        ({"query": "c", "response": "d", "history": ["a", "b"]}, "[user]a[assistant]b[user]c[assistant]d"),
        ({"system": "a", "messages": [turn("system", ""), turn("assistant", "b")]}, "[system]a[assistant]b"),
        ({"prompt": [turn("user", "a")], "extra_info": {"question": "b", "answer": "c"}}, "[user]a[assistant]"),
    ],
)
def test_all_that_belongs_to_a_question_is_read(read, rows, template, row, expected):
    assert read(rows(row, row)) == [expected] * 2


@pytest.mark.parametrize("data", [[{"role": "Engineer", "content": "x"}], {"message": {"from": "Al", "content": "x"}}])
def test_json_that_only_looks_like_a_turn_stays_text(read, rows, template, data):
    text = json.dumps(data)
    assert read(rows({"prompt": "Parse.", "output": text}, {"text": text})) == [f"[user]Parse.[assistant]{text}", text]


THINKS = turn("assistant", ANSWER, reasoning_content=THOUGHT)
CALLS = turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
PADDED_CALL = {"function": {"name": "stock", "arguments": {"part": "bolt", "item": None, "content": None}}}
PADDED_SCHEMA = {"type": "object", "properties": {"part": {"type": "string", "enum": None}, "item": None}}
PASSAGES = {"positive_messages": [[ANSWERED]], "negative_messages": [[turn("assistant", "A lathe turns.")]]}
WRITTEN = (
    f"USER: {QUESTION}\n\n\n"
    """ASSISTANT: <functioncall> {"name": "stock", "arguments": '{"part": "bolt"}'} <|endoftext|>\n\n\n"""
    f"FUNCTION RESPONSE: 7\n\n\nASSISTANT: {ANSWER} <|endoftext|>\n\n\n"
)
WHOLE_ROWS = {
    "switch": ({"input": [ASKED], "output": ANSWER, "reasoning": "off"}, [ASKED, ANSWERED]),
    "switch in a turn": ({"messages": [ASKED, ANSWERED | {"thinking": True}]}, [ASKED, ANSWERED]),
    "switch and thought": (
        {"prompt": QUESTION, "output": ANSWER, "reasoning": "on", "thinking": THOUGHT},
        [ASKED, THINKS],
    ),
    "padded": (
        {
            "messages": [ASKED, turn("assistant", "", tool_calls=[PADDED_CALL])],
            "tools": [{"function": FUNCTION | {"parameters": PADDED_SCHEMA, "strict": None}}],
        },
        [ASKED, CALLS],
    ),
    "answer beside messages": ({"messages": [ASKED], "reasoning": THOUGHT, "answer": ANSWER}, [ASKED, THINKS]),
    "number beside messages": ({"messages": [ASKED], "answer": 7}, [ASKED, turn("assistant", "7")]),
    "answered already": ({"messages": [ASKED, ANSWERED], "answer": "7"}, [ASKED, ANSWERED]),
    "calls": (
        {"id": 0, "query": QUESTION, "answers": json.dumps([CALL]), "tools": json.dumps([FUNCTION])},
        [ASKED, CALLS],
    ),
    "several answers": ({"question": QUESTION, "answers": [ANSWER, "7"]}, [ASKED, ANSWERED]),
    "spans": (
        {"context": THOUGHT, "question": QUESTION, "answers": {"text": [ANSWER], "answer_start": [0]}},
        [turn("user", f"{QUESTION}\n\n{THOUGHT}"), ANSWERED],
    ),
    "reranker": ({"messages": [ASKED], **PASSAGES}, [ASKED, ANSWERED]),
    "retrieval": ({"query": QUESTION, "pos": [ANSWER], "neg": [THOUGHT]}, [ASKED, ANSWERED]),
    "written": ({"system": f"SYSTEM: {SYSTEM}", "chat": WRITTEN}, [WHOLE[0], ASKED, CALLS, *WHOLE[3:]]),
}


@pytest.mark.parametrize("shape", WHOLE_ROWS)
def test_a_row_is_read_whole_and_gains_nothing(draw, read, rows, template, reference, shape):
    row, messages = WHOLE_ROWS[shape]
    path = rows(row, row)
    assert read(path) == [reference(messages, tools=TOOLS if "tools" in row else None)] * 2
    assert not warnings(draw(path, seq_len=4096))


def test_a_null_that_the_model_wrote_is_kept(read, rows, template):
    call = {"function": {"name": "stock", "arguments": '{"part": null}'}}
    assert "part=None" in read(rows({"messages": [ASKED, turn("assistant", "", tool_calls=[call])]}))[0]


@pytest.mark.parametrize("column", PASSAGES)
def test_a_rerankers_passages_can_be_named_as_the_column(read, rows, template, reference, column):
    assert read(rows({"messages": [ASKED], **PASSAGES}), column=column) == [reference([ASKED, *PASSAGES[column][0]])]


def test_a_transcript_with_no_speakers_keeps_its_system_prompt(read, rows):
    assert read(rows({"system": SYSTEM, "chat": "Al: Hello."})) == [f"{SYSTEM}\n\nAl: Hello."]


CHOICES = {
    "list": {"choices": ["Six", "Seven"], "answer": "B"},
    "options": {"options": ["Six", "Seven"], "answer": "B"},
    "as a string": {"choices": "['Six', 'Seven']", "answer": "B"},
    "labelled already": {"options": ["A. Six", "B. Seven"], "answer": "B"},
    "two lists": {"choices": {"text": ["Six", "Seven"], "label": ["A", "B"]}, "answerKey": "B"},
    "objects": {"choices": [{"label": "A", "text": "Six"}, {"label": "B", "text": "Seven"}], "answer": "B"},
    "by letter": {"options": {"A": "Six", "B": "Seven", "C": None}, "answer": "B"},
    "columns": {"A": "Six", "B": "Seven", "answer": "B"},
}


@pytest.mark.parametrize("shape", CHOICES)
def test_choices_join_the_question(read, rows, template, shape):
    row = {"question": QUESTION, **CHOICES[shape]}
    assert read(rows(row, row)) == [f"[user]{QUESTION}\n\nA. Six\nB. Seven[assistant]B"] * 2


def test_choices_are_numbered_for_an_index_and_a_servers_options_are_none(read, rows, template):
    indexed = {"question": QUESTION, "choices": ["Six", "Seven"], "answer": 0}
    logged = {"prompt": QUESTION, "options": {"seed": 1}, "response": ANSWER}
    expected = [f"[user]{QUESTION}\n\n0. Six\n1. Seven[assistant]0", f"[user]{QUESTION}[assistant]{ANSWER}"]
    assert read(rows(indexed, logged)) == expected


@settings(quick, max_examples=200)
@given(st.sampled_from([*sorted(WHOLE_ROWS), *sorted(CHOICES)]), st.integers(0, 999), st.sampled_from(ODD))
def test_an_odd_value_among_answers_or_choices_is_read_or_refused_by_name(draw, rows, template, shape, place, odd):
    row = WHOLE_ROWS[shape][0] if shape in WHOLE_ROWS else {"question": QUESTION, **CHOICES[shape]}
    row = json.loads(json.dumps(row))
    everywhere = list(places(row))
    holder, key = everywhere[place % len(everywhere)]
    holder[key] = odd
    try:
        assert draw(rows(row)).ids
    except Refused as error:
        assert "a.jsonl" in str(error)
