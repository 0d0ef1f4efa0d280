"""Which labels are the same category, and which categories are common enough to learn."""

import contextlib
import datetime
import decimal
import numbers
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from .arrays import is_missing

UNKNOWN = 0  # the code of a category that is rare, missing or unseen
MIN_ROWS = 5  # fewer rows teach little, and a name that so few have may identify them

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_WORDS_IN_NUMBERS = re.compile(rf"{_MONTH}|(?<=\d)\s?(?:[ap]m|utc|z)$|(?<=\d)[te](?=[\d+-])")
_UNIT = re.compile(r"(?<=\d) ?[^\d ]{1,4}$")
_NUMERAL = re.compile(r"\W*\d[\W\d]*")


def factorize(labels: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The distinct labels, with None for missing ones, and each row's position among them."""
    if labels.dtype.kind in "biuf":
        values, positions = np.unique(labels, return_inverse=True)
        return [None if value != value else value for value in values.tolist()], positions
    items = (labels.astype("M8[us]") if labels.dtype.kind == "M" else labels).astype(object)
    items[is_missing(labels)] = None
    known: dict[Any, int] = {}
    positions = np.array([known.setdefault(item, len(known)) for item in items], dtype=np.int64)
    return list(known), positions


def spelling(label: Any) -> str:
    """A label as text without stray blanks, so that 101, 101.0 and " 101" agree."""
    if label is None:
        return ""
    if isinstance(label, numbers.Real) and not isinstance(label, bool) and label % 1 == 0:
        return str(int(label))  # type: ignore[call-overload]
    if isinstance(label, datetime.date):
        return label.isoformat().removesuffix("T00:00:00")
    return " ".join(unicodedata.normalize("NFC", str(label)).split())


def is_blank(labels: np.ndarray) -> np.ndarray:
    """Where labels are missing or empty."""
    distinct, positions = factorize(labels.reshape(-1))
    blanks = np.array([not spelling(label) for label in distinct], dtype=bool)
    return blanks[positions].reshape(labels.shape)


def _meaning(text: str) -> object:
    """What a spelling stands for, whatever its case or its way of writing a number or a date."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    if re.fullmatch(r"[+-]?[0-9]{1,30}(\.[0-9]*)?", folded):
        number = decimal.Decimal(folded)
        return int(number) if number == int(number) else np.float32(folded).item()
    if re.match(r"\d{4}-\d\d-\d\d", text):
        with contextlib.suppress(ValueError):  # in nanoseconds, as files of format 1 have it
            moment = datetime.datetime.fromisoformat(text)
            return 1000 * round(
                1e6 * moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
            )
    return {"true": 1, "false": 0}.get(folded, folded)


def _are_one_word(spellings: Sequence[str]) -> bool:
    """Whether these only capitalise a word differently. In codes such as Aa and AA, case counts."""
    return all(
        sum(map(str.isalpha, text)) > 3
        and text in (text.lower(), text.upper(), text.title(), text.capitalize())
        for text in spellings
    )


def in_order(labels: Sequence[Any]) -> list[Any]:
    """Numbers first, then any others by their text."""
    numeric = sorted(label for label in labels if isinstance(label, numbers.Real))
    return numeric + sorted((v for v in labels if not isinstance(v, numbers.Real)), key=str)


def common_levels(labels: Sequence[Any], counts: Sequence[int], least: int) -> list[Any]:
    """One label for each category with at least this count. Missing labels are left out."""
    variants: dict[object, dict[str, list[Any]]] = defaultdict(dict)
    for count, label in sorted(zip(counts, labels, strict=True), key=lambda pair: -pair[0]):
        if text := spelling(label):
            variants[_meaning(text)].setdefault(text, [label, 0])[1] += count
    levels = []
    for spellings in variants.values():
        common = [text for text, (_, count) in spellings.items() if count >= least]
        if len(common) > 1 and not _are_one_word(common):
            levels += [spellings[text][0] for text in common]
        elif sum(count for _, count in spellings.values()) >= least:
            levels.append(max(spellings.values(), key=lambda pair: pair[1])[0])
    return in_order(levels)


def codes_of(title: str, labels: np.ndarray, levels: Sequence[Any]) -> np.ndarray:
    """Each label's position in `levels`, from 1; or `UNKNOWN` unless just one could be meant."""
    distinct, positions = factorize(labels.reshape(-1))
    exact = {level: code for code, level in enumerate(levels, 1)}
    codes = [exact.get(label, UNKNOWN) for label in distinct]
    if UNKNOWN in codes:
        spelled = {spelling(level): code for level, code in exact.items()}
        meant = defaultdict(list)
        for text, code in spelled.items():
            meant[_meaning(text)].append(code)
        for index in np.flatnonzero(np.array(codes) == UNKNOWN):
            text = spelling(distinct[index])
            choices = meant.get(_meaning(text), [])
            if len(choices) > 1 and isinstance(distinct[index], numbers.Real):
                raise ValueError(
                    f"{title} has the number {text} in row {(positions == index).argmax()}, which "
                    f"could be any of {[levels[code - 1] for code in choices]}; read it as text"
                )
            codes[index] = spelled.get(text, choices[0] if len(choices) == 1 else UNKNOWN)
    return np.array(codes, dtype=np.int64)[positions].reshape(labels.shape)


def refuse_numerals(title: str, labels: np.ndarray, most: int, remedy: str) -> None:
    """Refuse text that is nearly all numbers or dates: over `most` of them, or rare ones."""
    distinct, positions = factorize(labels.reshape(-1))
    texts = [spelling(label) for label in distinct]
    units = Counter(found[0] for text in texts if (found := _UNIT.search(text)))
    if units and (unit := units.most_common(1)[0])[1] > len(texts) / 2:
        texts = [text.removesuffix(unit[0]) for text in texts]
    is_numeral = [bool(_NUMERAL.fullmatch(_WORDS_IN_NUMBERS.sub("", t.lower()))) for t in texts]
    odd = [index for index, text in enumerate(texts) if text and not is_numeral[index]]
    count = sum(is_numeral)
    if count < max(4 * len(odd), 5) or count <= min(most, len(positions) / MIN_ROWS):
        return
    shown = odd[0] if odd else is_numeral.index(True)
    row = (positions == shown).argmax() // (labels.size // len(labels))
    kind = "nearly all numbers or dates, but" if odd else "numbers or dates; for example"
    raise ValueError(
        f"{title} is text that holds {kind} row {row} has {distinct[shown]!r}. Convert it, as "
        f"pandas.to_numeric(errors='coerce') or pandas.to_datetime does. {remedy}"
    )
