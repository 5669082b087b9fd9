"""Lists of turns: LLaVA and ShareGPT `conversations`, and OpenAI, TRL and ms-swift `messages`."""

from dataclasses import replace
from typing import Any

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation, Role
from plait.data.fields.content import content_pieces, is_content, refuse_reordered_parts, split_parts
from plait.data.fields.placeholders import DraftTurn, as_typed, joined, place_media
from plait.data.fields.reasoning import reasoning_in, refuse_unplaced_reasoning, template_variables
from plait.data.fields.references import MediaRoot, listed_media, media_of, refuse_misnamed_media
from plait.data.fields.row_weights import with_row_loss_keys
from plait.data.fields.tools import as_json, calls_as_turn, calls_in, joined_calls, offered_tools, one_call
from plait.data.fields.turn_weights import joined_marks, turn_marks
from plait.data.fields.unsupported import refuse_row_features, refuse_turn_features
from plait.data.files.rows import (
    Row,
    brief,
    first_filled,
    is_filled,
    kind_of,
    name_keys,
    records,
    with_plain_keys,
)
from plait.data.formats.context import Context
from plait.data.media.opening import KINDS

TURN_LISTS = ("conversations", "messages", "conversation")
ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value")
_CALLS = ("function_call", "tool_call")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", *_CALLS), "assistant"),
    **dict.fromkeys(
        ("tool", "tool_response", "function", "function_response", "observation", "ipython"), "tool"
    ),
}


def matches(row: Row) -> bool:
    # A `conversation` may also be the id of one.
    return any(key in row for key in TURN_LISTS[:2]) or isinstance(records(row.get("conversation")), list)


def read(row: Row, context: Context) -> Conversation:
    conversation = read_turns(_turns(row), row, context)
    refuse_unplaced_reasoning(row, conversation)
    return conversation


def exchange(question: object, answer: object) -> list[Row]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def read_turns(turns: list[Any], row: Row, context: Context) -> Conversation:
    """The turns with the row's media, system prompt and tools. Other chat formats end here."""
    refuse_row_features(row)
    for number, turn in enumerate(turns, start=1):
        if not isinstance(turn, dict):
            raise RowError(f"turn {number} is {kind_of(turn)}, not an object")
    turns = [with_plain_keys(turn) for turn in turns]
    turns = with_row_loss_keys(turns, map(role_of, turns), row)
    drafts = _drafts(turns, context.media_root)
    refuse_reordered_parts([first_filled(turn, CONTENT_KEYS) for turn in turns])
    drafts = _with_system(row, drafts, context.media_root)
    drafts = _with_template_settings(row, drafts, turns)
    if [draft.role for draft in drafts] == ["assistant"]:
        drafts = [_as_document(drafts[0])]
    conversation = place_media(drafts, {kind: listed_media(row, kind, context.media_root) for kind in KINDS})
    refuse_misnamed_media(row, conversation)
    if _asks_nothing(drafts) and not any(media_of(conversation).values()):
        raise RowError("the question is empty, and the row has no image or clip")
    return conversation


def _asks_nothing(drafts: list[DraftTurn]) -> bool:
    given = [piece for draft in drafts if draft.role != "assistant" for piece in draft.pieces]
    return any(draft.role == "user" for draft in drafts) and not any(str(piece).strip() for piece in given)


def _turns(row: Row) -> list[Any]:
    if not matches(row):
        raise RowError(f"the row has no 'conversations' or 'messages', only the keys {name_keys(row)}")
    filled = [key for key in TURN_LISTS[:2] if is_filled(row.get(key))] or ["conversation"]
    if not is_filled(turns := records(row.get(filled[0]))):
        raise RowError("the conversation has no turns")
    if row[filled[0]] != row[filled[-1]]:
        raise RowError("the row has both 'conversations' and 'messages'; keep one")
    if isinstance(turns, str) and turns.lstrip().startswith("["):
        raise RowError(
            f"'{filled[0]}' is a string that is no valid list, such as NumPy prints; write the cell as JSON"
        )
    if not isinstance(turns, list):
        raise RowError(f"'{filled[0]}' is {kind_of(turns)}, not a list of turns")
    return turns


def _drafts(turns: list[Row], media_root: MediaRoot) -> list[DraftTurn]:
    drafts: list[DraftTurn] = []
    for number, turn in enumerate(turns, start=1):
        try:
            speaker = _speaker(turn)
            draft = _draft(turn, speaker, media_root)
            # ms-swift gives each of an answer's calls a turn of its own.
            if speaker in _CALLS and drafts and drafts[-1].role == "assistant":
                draft = _joined(drafts.pop(), draft)
        except RowError as error:
            raise RowError(f"turn {number}: {error}") from None
        drafts.append(draft)
    return drafts


def _joined(said: DraftTurn, call: DraftTurn) -> DraftTurn:
    return DraftTurn(
        "assistant",
        joined([said.pieces, call.pieces], "\n"),
        joined_marks(said, call),
        reasoning="\n".join(filter(None, dict.fromkeys((said.reasoning, call.reasoning)))),
        calls=joined_calls([said.calls, call.calls]),
        name=said.name,
    )


def _as_document(answer: DraftTurn) -> DraftTurn:
    if answer.reasoning:
        raise RowError("an answer with reasoning has no question")
    calls = [answer.calls.text] if answer.calls else []
    return DraftTurn("document", joined([answer.pieces, calls], "\n"), answer.marks)


def _with_system(row: Row, drafts: list[DraftTurn], media_root: MediaRoot) -> list[DraftTurn]:
    prompt = first_filled(row, ("system", "system_prompt"))
    if prompt is None:
        return drafts
    try:
        system = DraftTurn("system", content_pieces(prompt, media_root))
    except RowError as error:
        raise RowError(f"'system': {error}") from None
    if drafts[0].role != "system":
        return [system, *drafts]
    if replace(drafts[0], name="") != system:
        raise RowError("the row has both a 'system' key and a system turn, and they differ; keep one")
    return drafts


def _with_template_settings(row: Row, drafts: list[DraftTurn], turns: list[Row]) -> list[DraftTurn]:
    """The row's tools, which its first turn may hold instead, and its `chat_template_kwargs`."""
    tools, variables = offered_tools(row) or offered_tools(turns[0]), template_variables(row)
    if not (tools or variables):
        return drafts
    if tools and drafts[0].role != "system":
        drafts = [DraftTurn("system", []), *drafts]
    return [replace(drafts[0], tools=tools, template_variables=variables), *drafts[1:]]


def _draft(turn: Row, speaker: str, media_root: MediaRoot) -> DraftTurn:
    role, content = _ROLES[speaker], first_filled(turn, CONTENT_KEYS)
    refuse_turn_features(turn)
    thoughts: list[str] = []
    if speaker in _CALLS and content is not None:
        thought, content = _leading_thought(content)
        said, calls = as_typed(thought), [calls_as_turn(content)] if is_filled(content) else []
    elif role == "tool" and (empty := empty_result(turn)):
        said, calls = [empty], []
    elif role == "tool" and content is not None and not is_content(content):
        said, calls = as_typed(as_json(content)), []
    else:
        content, thoughts, called = split_parts(content)
        said = [] if content is None else content_pieces(content, media_root)
        calls = list(map(one_call, called))
    draft = DraftTurn(
        role,
        said,
        turn_marks(turn, role),
        reasoning=reasoning_in(turn, thoughts),
        calls=joined_calls([*calls, calls_in(turn)]),
        call_id=_label(turn, "tool_call_id"),
        name=_label(turn, "name"),
    )
    if role != "assistant" and (draft.calls or draft.reasoning):
        held = "'tool_calls'" if draft.calls else "reasoning"
        raise RowError(f"only an assistant's turn may hold {held}")
    if not (draft.calls or draft.reasoning) and all(turn.get(key) is None for key in CONTENT_KEYS):
        raise RowError(f"'content' or 'value' is missing or null; the keys are {name_keys(turn)}")
    if draft.reasoning and said and str(said[0]).lstrip().startswith("<think>"):
        if draft.reasoning.strip() not in str(said[0]):
            raise RowError("the reasoning beside the answer and that between <think> tags differ; keep one")
        return replace(draft, reasoning="")
    return draft


def empty_result(turn: Row) -> str | None:
    """A tool that found nothing still says so."""
    given = [turn[key] for key in CONTENT_KEYS if turn.get(key) is not None]
    return as_json(given[0]) if given in ([[]], [{}]) else None


def _leading_thought(call: Any) -> tuple[str, Any]:
    """LlamaFactory lets reasoning come before a call's JSON."""
    if not (isinstance(call, str) and call.lstrip().startswith("<think>")):
        return "", call
    thought, end, rest = call.partition("</think>")
    return thought + end, rest.lstrip()


def _label(turn: Row, key: str) -> str:
    as_typed(label := str(turn[key]) if is_filled(turn.get(key)) else "")
    return label


def role_of(turn: Row) -> Role | None:
    return _ROLES.get(str(first_filled(turn, ROLE_KEYS)).strip().lower())


def says_content(turn: Row) -> bool:
    """Whether a turn holds text or content parts. A call or a tool's result may hold any JSON instead."""
    if str(first_filled(turn, ROLE_KEYS)).strip().lower() in _CALLS:
        return False
    return role_of(turn) != "tool" or is_content(first_filled(turn, CONTENT_KEYS))


def _speaker(turn: Row) -> str:
    written = first_filled(turn, ROLE_KEYS)
    if not isinstance(written, str):
        raise RowError(f"no 'role' or 'from' names the speaker; the keys are {name_keys(turn)}")
    if (name := written.strip().lower()) not in _ROLES:
        raise RowError(f"unknown role {brief(written)}; use system, user (human), assistant (gpt) or tool")
    return name
