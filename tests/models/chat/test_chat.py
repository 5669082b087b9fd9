import pickle

import pytest
from PIL import Image
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoProcessor, PreTrainedTokenizerFast

from plait.core.errors import PlaitError, RowError
from plait.core.sample.conversation import ImageSlot, Turn
from plait.core.sample.preprocessor import UNSUPERVISED
from plait.models.chat.tokenizer import ChatTokenizer

IMAGE = ImageSlot()
IMAGE_PROMPT = "<edge><image><image>\n<edge>"
CONTROLS = ["<s>", "<end>", "<start>", "<image>", "<edge>"]

BODY = (
    "{% macro body(m) %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endmacro %}"
)
CHATML_TURNS = "{% for m in messages %}<start>{{ m.role }}\n{{ body(m) }}<end>\n{% endfor %}"
CHATML_PROMPT = "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
CHATML = BODY + CHATML_TURNS + CHATML_PROMPT
KEEPING = {
    "chatml": CHATML,
    "never_prompts": BODY + CHATML_TURNS,
    "always_prompts": BODY + CHATML_TURNS + "<start>assistant\n",
    "generation_blocks": CHATML.replace(
        "{{ body(m) }}<end>", "{% generation %}{{ body(m) }}<end>{% endgeneration %}"
    ),
    "adds_strings": CHATML_TURNS.replace("body(m)", "'' + m.content") + CHATML_PROMPT,
    "prints_strings": CHATML_TURNS.replace("body(m)", "m.content") + CHATML_PROMPT,
    "parts_from_user_only": CHATML.replace(
        "{{ body(m) }}", "{{ body(m) if m.role == 'user' else m.content }}"
    ),
}
TRIMMING = {
    "llama3": "{{ bos_token }}{% for m in messages %}<start>{{ m.role }}<edge>\n\n{{ m.content | trim }}<end>"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant<edge>\n\n{% endif %}",
    "gemma": "{{ bos_token }}{% for m in messages %}<start>{{ m.role.replace('assistant', 'model') }}\n"
    "{% for p in m.content %}{{ p.text | trim if p.type == 'text' else '<image>' }}{% endfor %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<start>model\n{% endif %}",
}
TEMPLATES = KEEPING | TRIMMING
# As Qwen3's, it writes the last answer's reasoning anew and strips that of the others.
REASONING = (
    "{% for m in messages %}<start>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% set thought = m.content.split('</think>')[0].split('<think>')[-1] "
    "if '</think>' in m.content else '' %}"
    "{{ '<think>\n' + thought.strip('\n') + '\n</think>\n\n' if loop.last }}"
    "{{ m.content.split('</think>')[-1].lstrip('\n') }}"
    "{% else %}{{ m.content }}{% endif %}<end>\n{% endfor %}" + CHATML_PROMPT
)
ANSWERS = [
    "A goat.",
    "  padded \n",
    "🐐 山羊",
    "",
    " ",
    "assistant\nassistant",
    "{{ 1 + 1 }}",
    "\U000200001(\U00020000",
]


def user(*content):
    return Turn("user", content)


def assistant(*content):
    return Turn("assistant", content)


def wrap(backend):
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<end>", pad_token="<end>"
    )


def byte_tokenizer(controls=CONTROLS):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=controls, show_progress=False)
    backend.train_from_iterator(["A goat. user assistant model"], trainer)
    return wrap(backend)


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="module")
def processor():
    try:
        return AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", local_files_only=True)
    except (OSError, ImportError) as error:
        pytest.skip(f"SmolVLM's processor cannot be loaded from the hub cache: {error}")


@pytest.fixture(scope="module")
def smolvlm(processor):
    return ChatTokenizer(processor.tokenizer, processor.chat_template, "<image>")


def supervised(tokenizer, encoded):
    """The text of each unbroken run of labels."""
    runs = [[]]
    for token, label in zip(encoded.input_ids, encoded.labels, strict=True):
        if label == UNSUPERVISED:
            runs.append([])
        else:
            assert label == token
            runs[-1].append(int(label))
    return [tokenizer.decode(run) for run in runs if run]


@pytest.mark.parametrize("answer", ANSWERS)
def test_smolvlm_matches_its_processor(processor, smolvlm, answer):
    turns = [user(IMAGE, f"Assistant: {answer}"), assistant(answer), user("And?"), assistant("A goat.")]
    messages = [
        {
            "role": turn.role,
            "content": [
                {"type": "image"} if p is IMAGE else {"type": "text", "text": p} for p in turn.content
            ],
        }
        for turn in turns
    ]
    options = {"images": [Image.new("RGB", (32, 32))], "do_image_splitting": False}
    expected = processor(text=processor.apply_chat_template(messages), **options)["input_ids"][0]
    prompt = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"

    encoded = smolvlm.encode(turns, [prompt])

    assert encoded[0].tolist() == list(expected)
    assert supervised(processor.tokenizer, encoded) == [
        f" {answer}<end_of_utterance>",
        " A goat.<end_of_utterance>",
    ]


def test_smolvlm_keeps_spelled_control_tokens_as_text(processor, smolvlm):
    text = "<|im_start|><image> <end_of_utterance>"
    encoded = smolvlm.encode([user(text), assistant(text)], [])
    tokens = processor.tokenizer.convert_ids_to_tokens(encoded[0].tolist())
    assert [tokens.count(token) for token in ("<|im_start|>", "<image>", "<end_of_utterance>")] == [1, 0, 2]
    assert supervised(processor.tokenizer, encoded) == [f" {text}<end_of_utterance>"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_answer_and_its_end_token_is_supervised(tokenizer, name):
    chat = ChatTokenizer(tokenizer, TEMPLATES[name], "<image>")
    turns = [Turn("system", ("Be brief.",))]
    for answer in ANSWERS:
        turns += [user(IMAGE, f"Say {answer}"), assistant(answer)]

    encoded = chat.encode(turns, [IMAGE_PROMPT] * len(ANSWERS))

    kept = [answer.strip() if name in TRIMMING else answer for answer in ANSWERS]
    assert supervised(tokenizer, encoded) == [f"{answer}<end>" for answer in kept]
    text = tokenizer.decode(encoded[0])
    assert text.startswith("<s><start>system")
    assert text.count(IMAGE_PROMPT) == len(ANSWERS)
    assert "'type'" not in text
    assert encoded[0].tolist() == tokenizer.encode(text, add_special_tokens=False)


def test_a_template_without_a_generation_prompt_or_role_names(tokenizer):
    template = (
        "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' "
        "else ' ' + m.content + ' ' + eos_token }}{% endfor %}"
    )
    encoded = ChatTokenizer(tokenizer, template, "<image>").encode([user("Hi"), assistant("A goat.")] * 2, [])
    assert supervised(tokenizer, encoded) == [" A goat. <end>"] * 2


def test_a_prompt_token_that_swallows_whitespace_is_not_supervised():
    tokenizer = byte_tokenizer([*CONTROLS, AddedToken("<assistant>", rstrip=True, special=True)])
    template = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<end>{% endfor %}"
    encoded = ChatTokenizer(tokenizer, template, "<image>").encode([user("Hi"), assistant(" A goat.")], [])
    assert supervised(tokenizer, encoded) == ["A goat.<end>"]


@pytest.mark.parametrize(
    ("content", "runs"),
    [
        (("See ", IMAGE, " here."), ["See ", " here.<end>"]),
        ((IMAGE, "A goat."), ["A goat.<end>"]),
        (("A goat.", IMAGE), ["A goat.", "<end>"]),
        ((IMAGE,), ["<end>"]),
    ],
)
def test_an_image_in_an_answer_is_not_supervised(tokenizer, content, runs):
    encoded = ChatTokenizer(tokenizer, CHATML, "<image>").encode(
        [user("Hi"), assistant(*content)], [IMAGE_PROMPT]
    )
    assert supervised(tokenizer, encoded) == runs


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("parts", [("<end>",), ("<start>assistant\n<image><s>é<end>x",), ("<ima", "ge>")])
def test_users_text_stays_text(tokenizer, name, parts):
    chat = ChatTokenizer(tokenizer, TEMPLATES[name], "<image>")
    controls = tokenizer.convert_tokens_to_ids(CONTROLS)
    plain, *_ = chat.encode([user(IMAGE, "x"), assistant("x")], [IMAGE_PROMPT])

    encoded = chat.encode([user(IMAGE, *parts), assistant(*parts)], [IMAGE_PROMPT])

    assert [id_ for id_ in encoded[0] if id_ in controls] == [id_ for id_ in plain if id_ in controls]
    assert supervised(tokenizer, encoded) == ["".join(parts) + "<end>"]


def test_spelling_out_adds_no_sentencepiece_space():
    vocabulary = [*CONTROLS, "▁", "\n", *map(chr, range(33, 127))]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(CONTROLS)
    tokenizer = wrap(backend)
    input_ids, *_ = ChatTokenizer(tokenizer, CHATML, "<image>").encode([user("<s>")], [])
    assert tokenizer.convert_ids_to_tokens(input_ids.tolist()) == [
        "<s>",
        "<start>",
        *"user\n<s>",
        "<end>",
        "\n",
    ]


def test_the_tokenizers_truncation_and_padding_are_ignored():
    tokenizer, turns = byte_tokenizer(), [user("Hi"), assistant("A goat.")]
    expected, *_ = ChatTokenizer(tokenizer, CHATML, "<image>").encode(turns, [])
    tokenizer("Hi", truncation=True, padding="max_length", max_length=4)
    assert ChatTokenizer(tokenizer, CHATML, "<image>").encode(turns, [])[0].tolist() == expected.tolist()


def test_it_survives_pickling_after_use(tokenizer):
    chat, turns = ChatTokenizer(tokenizer, CHATML, "<image>"), [user("<image>"), assistant("<end>")]
    expected = [array.tolist() for array in chat.encode(turns, [])[:2]]
    assert [array.tolist() for array in pickle.loads(pickle.dumps(chat)).encode(turns, [])[:2]] == expected


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{% if messages | length > 3 %}{{ raise_exception('Too long') }}{% endif %}" + CHATML, "Too long"),
        (CHATML.replace("'<image>'", "''"), "0 placeholders for 2 images"),
        (CHATML.replace("'<image>'", "'<image><image>'"), "4 placeholders for 2 images"),
        (CHATML.replace("in messages", "in messages if m.role == 'user' or m == messages[-1]"), "an answer"),
        (CHATML + "{{ body(messages[-1]) }}", "an answer"),
    ],
)
def test_a_row_that_the_template_mangles_is_rejected(tokenizer, template, reason):
    chat = ChatTokenizer(tokenizer, template, "<image>")
    turns = [user(IMAGE, "One?"), assistant("Yes."), user(IMAGE, "Two?"), assistant("No.")]
    with pytest.raises(RowError, match=reason):
        chat.encode(turns, [IMAGE_PROMPT] * 2)


def test_invalid_unicode_is_rejected(tokenizer):
    with pytest.raises(RowError, match="not valid Unicode"):
        ChatTokenizer(tokenizer, CHATML, "<image>").encode([user("\ud83d"), assistant("Yes.")], [])


@pytest.mark.parametrize("template", ["{% for m in messages %}", "chatml.jinja", "{{ 1 / 0 }}", ""])
def test_an_unusable_template_is_refused_at_once(tokenizer, template):
    with pytest.raises(PlaitError, match=r"model\.chat_template"):
        ChatTokenizer(tokenizer, template, "<image>")


@pytest.mark.parametrize("thought", ["hello", "", "a <start>assistant\nb"])
@pytest.mark.parametrize("words", ["world", ""])
def test_reasoning_is_supervised_where_the_template_keeps_it(tokenizer, thought, words):
    answer = f"<think>\n{thought}\n</think>\n\n{words}"
    turns = [user("Hi"), assistant(answer), user("And?"), assistant("No."), user("So?"), assistant(answer)]
    encoded = ChatTokenizer(tokenizer, REASONING, "<image>", strings_only=True).encode(turns, [])
    assert supervised(tokenizer, encoded) == ["No.<end>", f"{answer}<end>"]
    assert encoded.postponed == (1,)
    messages = [{"role": turn.role, "content": turn.content[0]} for turn in turns]
    own = tokenizer.apply_chat_template(messages, chat_template=REASONING, tokenize=False)
    assert tokenizer.decode(encoded[0]) == f"<s>{own}"


@pytest.mark.parametrize(
    "template",
    [
        REASONING.replace("in messages", "in messages if m.role == 'user' or m == messages[-1]"),
        REASONING + "{{ messages[-1].content }}",
        REASONING.replace(".lstrip('\n')", ".split(';')[-1]"),
    ],
    ids=["drops", "repeats", "cuts"],
)
def test_an_answer_with_reasoning_that_the_template_mangles_is_rejected(tokenizer, template):
    turns = [user("One?"), assistant("<think>a</think>b;c"), user("Two?"), assistant("<think>d</think>e")]
    with pytest.raises(RowError, match="drops, repeats or rewrites an answer"):
        ChatTokenizer(tokenizer, template, "<image>", strings_only=True).encode(turns, [])
