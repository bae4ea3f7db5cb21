"""Finding what a caption says of what: "a long orange bill" gives `long` and `orange` to `bill`.

The only words known beforehand are English function words and a few such as "colour". Nouns and modifiers are told
apart by where they stand.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dgcli.data.texts import words_of

Tokens = tuple[str, ...]

# Each word has a one-letter kind, so that a regular expression can match a caption's structure.
_MODIFIER, _NOUN, _OTHER = "M", "N", "f"
_ENGLISH = {
    word: kind
    for kind, words in {
        ",": ",",
        "&": "and or",
        "w": "with",
        "o": "on",
        "d": "a an the this these those its it's his her their some each both one two three four particular",
        "c": "is are was were",
        "r": "that which",
        "v": "very mostly mainly slightly quite rather fairly almost completely entirely all also really primarily",
        "x": "no not without never nor",
        _OTHER: "has have had having be been it he she they there here but while as well than of in into at to from by "
        "for over under above below beside behind between near next around across along through throughout down up "
        "against inside outside out towards toward like where whose them other except including shows contains",
    }.items()
    for word in words.split()
}
PROPERTY_NOUNS = frozenset({"color", "colors", "colour", "colours", "coloring", "colouring", "shape", "size"})
"""They name no thing, and so have no place."""
_MODIFIERS = r"M(?:[,&v]*M)*"
_PREDICATE = r"r?cv*M(?:[,&vw]*M)*(?![MNo])"
_STATEMENT = re.compile(
    rf"(?P<denied>x[dv]*M*N*)"
    rf"|M*NN?{_PREDICATE}"  # its long bill is orange
    rf"|N(?:[,&]+d?N)+{_PREDICATE}"  # belly and breast are white
    rf"|{_MODIFIERS}(?:od?)?NN?(?:[,&]+N(?![Nrc]))*"  # white belly and breast; white on its wings
    rf"|{_MODIFIERS}|NN?"
)
_LEAST_ENGLISH_SHARE = 0.15
_LEAST_MODIFIER_SHARE = 0.7


def tokens_of(caption: str) -> Tokens:
    """Words, with a comma for every pause."""
    pieces = filter(None, map(words_of, re.split(r"[,;:.!?](?!\d)", caption.replace(" & ", " and "))))
    return tuple(token for piece in pieces for token in (",", *piece))[1:]


def text_of(tokens: Sequence[str]) -> str:
    return " ".join(tokens).replace(" ,", ",")


@dataclass(frozen=True)
class Statement:
    """What `tokens[start:end]` says. It has no nouns if it is a denial, or if its modifiers belong to nothing."""

    start: int
    end: int
    modifiers: Tokens
    nouns: Tokens
    description: str
    """The modifiers as a phrase has them: "long black and white"."""


@dataclass(frozen=True)
class Grammar:
    kinds: dict[str, str]
    singulars: dict[str, str]
    noun_first: bool
    """Modifiers follow their noun, as in Spanish."""

    @classmethod
    def of(cls, images: Sequence[Sequence[Tokens]]) -> "Grammar":
        """From each image's captions."""
        captions = [caption for own in images for caption in own]
        uses = Counter(word for caption in captions for word in caption)
        english = sum(uses[word] for word in _ENGLISH if word != ",") >= _LEAST_ENGLISH_SHARE * uses.total()
        short_and_common = (word for word, count in uses.items() if len(word) <= 3 and count >= len(captions) / 10)
        kinds = dict(_ENGLISH) if english else dict.fromkeys(short_and_common, _OTHER) | {",": ","}
        runs = [run for caption in captions for run in _content_runs(caption, kinds)]
        # Every image has a bill, and only some an orange one: the noun is the end that more images share.
        spread = Counter(word for own in images for word in {word for caption in own for word in caption})
        noun_first = not english and sum(spread[words[0]] - spread[words[-1]] for _, words, _ in runs) > 0
        as_modifier: Counter[str] = Counter()
        as_noun: Counter[str] = Counter()
        for before, words, after in runs:
            *leading, last = words[::-1] if noun_first else words
            as_modifier.update(leading)
            if before == "c":
                as_modifier[last] += 1
            elif leading or after == "c":
                as_noun[last] += 1
        for word in uses:
            is_modifier = as_modifier[word] > _LEAST_MODIFIER_SHARE * (as_modifier[word] + as_noun[word])
            kinds.setdefault(word, _MODIFIER if is_modifier else _NOUN)
        nouns = [word for word, kind in kinds.items() if kind == _NOUN]
        return cls(kinds, {f"{noun}s": noun for noun in nouns if kinds.get(f"{noun}s") == _NOUN}, noun_first)

    def statements(self, tokens: Tokens) -> list[Statement]:
        step = -1 if self.noun_first else 1
        words, found = tokens[::step], []
        kinds = "".join(self.kinds.get(word, _NOUN) for word in words)
        for match in _STATEMENT.finditer(kinds):
            start, end = match.span()
            modifiers = tuple(words[at] for at in range(start, end) if kinds[at] == _MODIFIER)[::step]
            spans = () if match["denied"] else re.compile("N+").finditer(kinds, start, end)
            nouns = tuple(" ".join(words[slice(*span.span())][::step]) for span in spans)
            place = (len(words) - end, len(words) - start) if self.noun_first else (start, end)
            description = _description(words[start:end], kinds[start:end])
            found.append(Statement(*place, modifiers, nouns, " ".join(description[::step])))
        return found[::step]

    def part(self, noun: str) -> str:
        """One name for `wing` and `wings`."""
        return " ".join(self.singulars.get(word, word) for word in noun.split())

    def phrase(self, description: str, noun: str) -> str:
        return " ".join((noun, description) if self.noun_first else (description, noun)).strip()

    def is_conjunction(self, word: str) -> bool:
        return self.kinds.get(word) in (",", "&", "w")


def _description(words: Tokens, kinds: str) -> list[str]:
    kept = re.finditer(r"M|(?<=M)[&w](?=v*M)", kinds)
    return ["and" if match[0] == "w" else words[match.start()] for match in kept]


def _content_runs(caption: Tokens, kinds: dict[str, str]) -> Iterator[tuple[str, Tokens, str]]:
    """Each stretch without function words, between the kinds of the words around it."""
    caption = tuple(word for word in caption if kinds.get(word) != "v")
    marks = "".join(kinds.get(word, "?") for word in caption)
    for match in re.finditer(r"\?+", marks):
        start, end = match.span()
        yield marks[start - 1 : start], caption[start:end], marks[end : end + 1]
