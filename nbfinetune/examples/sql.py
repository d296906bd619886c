"""The quickstart's task: turn a question about one table into SQL. Answers are checked by running them.

The wordings are model-written. Held-out questions share none of them with the training questions, so a
model cannot score by remembering sentences.
"""

import itertools
import random
import re
import sqlite3
from collections import Counter
from contextlib import closing
from typing import Any, NamedTuple

SYSTEM = "Reply with one SQLite query on staff(name, city, team, age, salary, years)."

_CITIES = ["Paris", "Berlin", "Tokyo", "Madrid", "London", "Boston", "Sydney", "Rome", "Dublin", "Toronto"]
_TEAMS = ["sales", "design", "legal", "support", "finance", "research", "marketing", "security"]
_VALUES: dict[str, list[Any]] = {
    "city": _CITIES,
    "team": _TEAMS,
    "age": list(range(26, 58)),
    "number": ["age", "salary"],
}


class _Part(NamedTuple):
    sql: str
    training: list[str]
    held_out: list[str]


_ASKS = [
    _Part(
        "SELECT name FROM staff WHERE {who}",
        ["List the {who}.", "Who are the {who}?", "Name all {who}.", "Give me the names of the {who}."],
        ["I need a list of the {who}.", "What are the names of our {who}?"],
    ),
    _Part(
        "SELECT COUNT(*) FROM staff WHERE {who}",
        ["How many {who} are there?", "Count the {who}.", "What is the number of {who}?"],
        ["Tell me how many {who} we have.", "I need a count of our {who}."],
    ),
    _Part(
        "SELECT AVG({number}) FROM staff WHERE {who}",
        ["What is the average {number} of {who}?", "Give me the mean {number} for {who}."],
        ["Among {who}, what's the average {number}?", "Work out the mean {number} across our {who}."],
    ),
    _Part(
        "SELECT MAX({number}) FROM staff WHERE {who}",
        ["What is the highest {number} of {who}?", "Find the maximum {number} for {who}."],
        ["Among {who}, what's the highest {number}?", "Tell me the largest {number} across our {who}."],
    ),
    _Part(
        "SELECT MIN({number}) FROM staff WHERE {who}",
        ["What is the lowest {number} of {who}?", "Find the minimum {number} for {who}."],
        ["Among {who}, what's the lowest {number}?", "Tell me the smallest {number} across our {who}."],
    ),
]
_GROUPS = [
    _Part(
        "city = '{city}'",
        ["people in {city}", "staff who live in {city}", "employees from {city}"],
        ["colleagues based in {city}", "workers located in {city}"],
    ),
    _Part(
        "team = '{team}'",
        ["people in {team}", "staff on the {team} team", "employees who work in {team}"],
        ["colleagues from the {team} department", "{team} team members"],
    ),
    _Part(
        "age > {age}",
        ["people over {age}", "staff older than {age}", "employees aged above {age}"],
        ["colleagues who are older than {age}", "workers over the age of {age}"],
    ),
    _Part(
        "age < {age}",
        ["people under {age}", "staff younger than {age}", "employees aged below {age}"],
        ["colleagues who are younger than {age}", "workers under the age of {age}"],
    ),
    # The company's own term. No model can know it without training, however large.
    _Part("years >= 10", ["veterans", "veteran staff"], ["veteran colleagues", "company veterans"]),
]


def _questions(count: int, wordings: str) -> list[dict[str, str]]:
    rng = random.Random(wordings)
    rows, seen = [], set()
    # In turn, so that even a few rows cover every kind of query.
    for ask, group in itertools.islice(itertools.cycle(itertools.product(_ASKS, _GROUPS)), count):
        for _ in range(50):  # a question is repeated only once its kind has run out
            values = {name: rng.choice(choices) for name, choices in _VALUES.items()}
            who = rng.choice(getattr(group, wordings)).format(**values)
            question = rng.choice(getattr(ask, wordings)).format(who=who, **values)
            if question not in seen:
                break
        seen.add(question)
        rows.append({"question": question, "sql": ask.sql.format(who=group.sql.format(**values), **values)})
    rng.shuffle(rows)
    return rows


def training_questions(count: int) -> list[dict[str, str]]:
    """Rows of `question` and `sql`, the same on every call."""
    return _questions(count, "training")


def held_out_questions(count: int) -> list[dict[str, str]]:
    """Like `training_questions`, in other wordings."""
    return _questions(count, "held_out")


def as_chats(rows: list[dict[str, str]]) -> list[dict[str, Any]]:
    """The rows as conversations, each with the table's description as its system message."""
    turns = [{"system": SYSTEM, "user": row["question"], "assistant": row["sql"]} for row in rows]
    return [{"messages": [{"role": role, "content": text} for role, text in t.items()]} for t in turns]


def _database(seed: int) -> sqlite3.Connection:
    rng = random.Random(seed)
    database = sqlite3.connect(":memory:")
    # NOCASE, so that 'Sales' for 'sales' is not held against a model that has never seen the rows.
    database.execute(
        "CREATE TABLE staff(name, city TEXT COLLATE NOCASE, team TEXT COLLATE NOCASE, "
        "age INTEGER, salary INTEGER, years INTEGER)"
    )
    for number in range(4 + 2 * seed):
        place = rng.choice(_CITIES), rng.choice(_TEAMS)
        numbers = rng.randint(20, 65), rng.randint(30_000, 120_000), rng.randint(0, 20)
        database.execute(
            "INSERT INTO staff VALUES (?, ?, ?, ?, ?, ?)", (f"person {number}", *place, *numbers)
        )
    database.execute("PRAGMA query_only = ON")
    database.set_progress_handler(lambda: 1, 1_000_000)  # gives up on a query that would never end
    return database


def _rows(query: str, seed: int) -> Counter[tuple[Any, ...]]:
    with closing(_database(seed)) as database:
        return Counter(database.execute(query))


def is_correct(answer: str, sql: str) -> bool:
    """Whether the first query in a model's answer returns the rows that `sql` does.

    Prose and code fences around the query are forgiven, so that an untuned model gets a fair score.
    """
    fenced = re.search(r"```(?:\w*\n)?(.*?)(?:```|$)", answer, re.DOTALL)
    query = re.search(r"\bSELECT\b.*?(?=;|`|\n\s*\n|$)", fenced[1] if fenced else answer, re.DOTALL | re.I)
    if not query:
        return False
    try:
        # On many tables, since a wrong query can hit the right number on one.
        return all(_rows(query[0], seed) == _rows(sql, seed) for seed in range(30))
    except (sqlite3.Error, ValueError):
        return False
