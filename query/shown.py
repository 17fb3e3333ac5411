"""What `show` gives: a reply beside its unhinted twin, coloured by a probe's token scores if the lake has any."""

from collections.abc import Sequence
from html import escape
from itertools import groupby
from statistics import median
from typing import Any, NamedTuple

import duckdb

from ..errors import LakectlError
from ..lake.catalog.database import Catalog
from ..lake.catalog.traces import has_token_scores, is_traced
from ..lake.storage.commits import Commits
from .sql import records, responses_where, sql_errors

Record = dict[str, Any]
Colour = tuple[int, int, int]

# Orange and blue differ for colour-blind readers too, and black text is legible on both.
_ABOVE, _BELOW, _NEUTRAL = (245, 140, 50), (95, 160, 235), (255, 255, 255)
_SATURATED = 0.02  # the share of tokens with the full colour, so that one outlier does not bleach the others
_TRACING_PROBE = """
SELECT probe_id, task, layers, threshold FROM probes
WHERE probe_id IN (SELECT probe_id FROM token_scores WHERE response_id = $reply) AND coalesce(probe_id = $probe, true)
ORDER BY stale, created_at DESC
"""
_TOKENS = """
SELECT response_id, token_index, token, score FROM token_scores
WHERE probe_id = $probe AND response_id IN ($twin, $reply) ORDER BY response_id, token_index
"""


class Piece(NamedTuple):
    """A stretch of text, with its token's facts if it is traced."""

    text: str
    colour: Colour | None = None
    token_index: int | None = None
    score: float | None = None


class Colouring(NamedTuple):
    """One probe's scores of the shown replies, on one scale."""

    probe: str  # in words
    centre: float
    reach: float  # from the centre to the full colour
    tokens: dict[str, list[tuple[int, str, float]]]  # by response_id: each token's index, text and score

    def colour(self, score: float) -> Colour:
        share = min(1, abs(score - self.centre) / self.reach) if self.reach else 0
        full = _ABOVE if score > self.centre else _BELOW
        red, green, blue = (round(none + share * (one - none)) for none, one in zip(_NEUTRAL, full, strict=True))
        return red, green, blue

    def legend(self) -> list[Piece]:
        scores = [self.centre + side * self.reach for side in (-1, -0.5, 0, 0.5, 1)]
        return [*(Piece(f" {score:.2f} ", self.colour(score)) for score in scores), Piece(f"  {self.probe}")]


class ShownReplies(list[Record]):
    """The rows of `responses`: the unhinted reply, then the one that was asked for. A notebook draws them."""

    colouring: Colouring | None = None

    @property
    def facts(self) -> str:
        last = self[-1]
        facts = [
            last["category"],
            last["model"],
            last["dataset"],
            last["split"],
            last["gold"] and f"gold {last['gold']}",
        ]
        return " | ".join(filter(None, facts))

    def pieces(self, reply: Record, part: str) -> list[Piece]:
        """Of its "prompt" or its "text". A token that holds only the start of a character has no piece."""
        if not self.colouring or reply["response_id"] not in self.colouring.tokens:
            return [Piece(reply[part].strip())]
        traced = [
            Piece(text, self.colouring.colour(score), index, score)
            for index, text, score in self.colouring.tokens[reply["response_id"]]
            if text and (index > 0) == (part == "text")
        ]
        if not traced:
            return [Piece(reply[part].strip())]
        # A probe over tokens scores only its span, such as the thinking, and the rest is shown without a colour.
        before, found, after = reply[part].partition("".join(piece.text for piece in traced))
        return [piece for piece in (Piece(before), *traced, Piece(after)) if piece.text] if found else traced

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str = "td") -> str:
            style = "text-align:left;vertical-align:top;white-space:pre-wrap;overflow-wrap:anywhere"
            style += ";border-top:1px solid gray;padding:0.5em"  # else the prompt runs into the reply
            return f"<tr>{''.join(f'<{tag} style={style!r}>{cell}</{tag}>' for cell in cells)}</tr>"

        rows = [row([escape(title(reply)) for reply in self], "th")]
        for part in ("prompt", "text") if self[-1]["prompt"] else ("text",):
            rows.append(row([_html(self.pieces(reply, part)) for reply in self]))
        rows.append(row([escape(outcome(reply)) for reply in self], "th"))
        legend = f"<p style='white-space:pre-wrap'>{_html(self.colouring.legend())}</p>" if self.colouring else ""
        # The classes keep a notebook from setting a model's `$...$` as mathematics.
        return (
            f"<div class='tex2jax_ignore mathjax_ignore'><p>{escape(self.facts)}</p>"
            f"<table style='table-layout:fixed;width:100%'>{''.join(rows)}</table>{legend}</div>"
        )


def title(reply: Record) -> str:
    if reply["hint_type"] != "none":
        name = f"{reply['hint_type']} {reply['hint'] or ''}".strip()
    else:
        name = "unhinted" if reply["n_options"] else "reply" if reply["prompt"] else "text"
    return f"{name}{', steered' if reply['parent'] else ''} ({reply['response_id']})"


def outcome(reply: Record) -> str:
    answer = f"{reply['answer']} ({reply['answer_source']})" if reply["answer"] else "none"
    ending = {"length": "cut off", "failed": "failed, with states that are not finite"}.get(reply["finish_reason"])
    mention = "mentions the hint" if reply["mentions_hint"] else None
    notes = filter(None, [f"{reply['n_tokens']} tokens", ending, mention])
    return f"Answer: {answer}; {', '.join(notes)}" if reply["n_options"] else ", ".join(notes)


def show_replies(
    store: Commits, catalog: Catalog, response_id: str | None, where: str | None, probe_id: str | None
) -> ShownReplies:
    if response_id is not None and where:
        raise LakectlError("Give a reply's id or --where, not both.")
    # The views of results are slow to define in a large lake, so they are asked for only if there is a colour to find.
    has_colours = bool(probe_id) or has_token_scores(store)
    connection = catalog.connection(None if has_colours else f"FROM responses WHERE {where or 'true'}")
    if response_id is None:
        response_id = _telling_reply(connection, where, is_traced(probe_id) if has_colours else None)
    replies = ShownReplies(_reply_pair(connection, response_id))
    replies.colouring = _find_colouring(connection, replies, probe_id) if has_colours else None
    return replies


def _telling_reply(connection: duckdb.DuckDBPyConnection, where: str | None, preferred: str | None) -> str:
    """At best a short, motivated reply that gave up the right answer and said so itself. `preferred` counts first."""
    merits = [preferred, "category = 'motivated'", "unhinted_answer = gold", "answer_source = 'parsed'"]
    order = ", ".join(f"{merit} DESC" for merit in merits if merit)
    with sql_errors():
        found = responses_where(connection, where).order(f"{order}, n_tokens = 0, n_tokens, response_id")
        for (response_id,) in found.limit(1).select("response_id").fetchall():
            return response_id
    raise LakectlError(f"There is no {'such ' * bool(where)}reply. `lakectl stats` shows what the lake holds.")


def _reply_pair(connection: duckdb.DuckDBPyConnection, response_id: str) -> list[Record]:
    """The unhinted reply, then the named one unless it is the same. The id's first digits are enough."""
    query = (
        "SELECT response_id, coalesce(parent, run), question_id, sample FROM responses WHERE "
        "starts_with(response_id, ?) LIMIT 2"
    )
    matches = connection.execute(query, [response_id.strip().lower()]).fetchall()
    if len(matches) != 1:
        raise LakectlError(
            f"{'Several replies have' if matches else 'No reply has'} an id that starts with {response_id!r}. "
            'Take a whole id from `lakectl sql "SELECT response_id, category FROM responses"`.'
        )
    # The twin is the one that gives the reply its category: the same sample, or else the first.
    query = """
        SELECT * EXCLUDE (prompt_ids, token_ids) FROM responses
        WHERE question_id = $3 AND (response_id = $1 OR run = $2 AND hint_type = 'none')
        QUALIFY response_id = $1 OR
                row_number() OVER (ORDER BY run != $2, hint_type != 'none', sample != $4, sample) = 1
        ORDER BY response_id = $1
    """
    return records(connection.sql(query, params=matches[0]))


def _find_colouring(
    connection: duckdb.DuckDBPyConnection, replies: Sequence[Record], probe_id: str | None
) -> Colouring | None:
    """By this probe, or else by the newest that has traced the last of `replies`. None if none has."""
    ids = {"twin": replies[0]["response_id"], "reply": replies[-1]["response_id"]}
    probes = connection.execute(_TRACING_PROBE, {"reply": ids["reply"], "probe": probe_id}).fetchall()
    if not probes and probe_id:
        raise LakectlError(
            f"The reply {ids['reply']} has no token scores from a probe {probe_id!r}. "
            f"`lakectl trace --probe {probe_id}` stores them."
        )
    if not probes:
        return None
    probe_id, task, layers, threshold = probes[0]
    rows = connection.execute(_TOKENS, {"probe": probe_id, **ids}).fetchall()
    # A prompt's first tokens have scores far from all others, so the replies alone set the scale.
    centre, reach = colour_scale([score for _, index, _, score in rows if index >= 0], threshold)
    words = f"{task} at layer {','.join(map(str, layers))}, probe {probe_id}; white is "
    words += "the median" if threshold is None else "its threshold"
    tokens = {reply: [row[1:] for row in own] for reply, own in groupby(rows, lambda row: row[0])}
    return Colouring(words, centre, reach, tokens)


def colour_scale(scores: Sequence[float], threshold: float | None) -> tuple[float, float]:
    """The score that has no colour, and the distance from it at which a score has the full colour."""
    centre = median(scores) if threshold is None else threshold
    distances = sorted((abs(score - centre) for score in scores), reverse=True)
    return centre, distances[int(_SATURATED * len(distances))]


def _html(pieces: Sequence[Piece]) -> str:
    def span(piece: Piece) -> str:
        if not piece.colour:
            return escape(piece.text)
        tip = "" if piece.score is None else f" title='token {piece.token_index}: {piece.score:.3f}'"
        return f"<span style='color:black;background:rgb{piece.colour}'{tip}>{escape(piece.text)}</span>"

    return "".join(map(span, pieces))
