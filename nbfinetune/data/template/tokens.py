"""Turns texts into token ids, and their trained characters into labels."""

import itertools
from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import Any

from nbfinetune.data.formats.examples import IGNORED, Text, Tokens
from nbfinetune.data.template.tokenizer import frame
from nbfinetune.recipe.tasks import Task

_START, _END = itemgetter(0), itemgetter(1)


class Encoder:
    def __init__(self, tokenizer: Any, task: Task) -> None:
        self._tokenizer, self._task = tokenizer, task
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._added = set(tokenizer.added_tokens_decoder)
        self.before, self.after = frame(tokenizer)
        if task.chats:
            self.before, self.after = [], []  # the template has written them, as it will when serving
        elif not task.classifies:
            self.after = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def encode(self, texts: list[Text]) -> list[Tokens]:
        if self._backend is None:
            return [self._framed(text, *self._by_pieces(text)) for text in texts]
        self._backend.no_truncation()
        self._backend.no_padding()
        with_offsets = any(text.spans is not None for text in texts)
        encode = self._backend.encode_batch if with_offsets else self._backend.encode_batch_fast
        encodings = encode([text.text for text in texts], add_special_tokens=False)
        return [self._framed(t, *self._labelled(t, e)) for t, e in zip(texts, encodings, strict=True)]

    def _labelled(self, text: Text, encoding: Any) -> tuple[list[int], list[int]]:
        ids = encoding.ids
        if text.spans is None:
            return ids, ids
        offsets, labels, straddles = encoding.offsets, [IGNORED] * len(ids), False
        for start, end in text.spans:
            first, stop = bisect_right(offsets, start, key=_END), bisect_left(offsets, end, key=_START)
            if first < stop and offsets[first][0] < start:
                if ids[first] in self._added:  # a control token that swallows the spaces after it
                    first += 1
                else:
                    straddles = True
            if first < stop and offsets[stop - 1][1] > end and ids[stop - 1] not in self._added:
                straddles = True
            labels[first:stop] = ids[first:stop]
        if straddles:
            # One token holds the end of the prompt and the start of the answer. When serving, the prompt is
            # tokenised alone, so cut there too, unless this tokenizer would then add a space.
            pieces = self._by_pieces(text)
            if self._tokenizer.decode(pieces[0]) == self._tokenizer.decode(ids):
                return pieces
        return ids, labels

    def _by_pieces(self, text: Text) -> tuple[list[int], list[int]]:
        spans = [(0, len(text.text))] if text.spans is None else text.spans
        cuts = [0, *itertools.chain.from_iterable(spans), len(text.text)]
        ids: list[int] = []
        labels: list[int] = []
        for number, (start, end) in enumerate(itertools.pairwise(cuts)):
            piece = self._tokenizer(text.text[start:end], add_special_tokens=False, verbose=False)[
                "input_ids"
            ]
            ids += piece
            labels += piece if number % 2 else [IGNORED] * len(piece)
        return ids, labels

    def _framed(self, text: Text, ids: list[int], labels: list[int]) -> Tokens:
        if not (self.before or self.after):
            return Tokens(ids, None if self._task.classifies else labels, text.label)
        # A text that already has its BOS or EOS does not get a second.
        before = [] if ids[: len(self.before)] == self.before else self.before
        after = [] if text.ended or ids[len(ids) - len(self.after) :] == self.after else self.after
        if self._task.classifies:
            return Tokens(before + ids + after, None, text.label)
        return Tokens(before + ids + after, [IGNORED] * len(before) + labels + after)
