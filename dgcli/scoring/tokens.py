"""Sentences as the lower-case words that the metrics compare."""

import re
from collections.abc import Sequence

from pycocoevalcap.tokenizer.ptbtokenizer import PUNCTUATIONS, STANFORD_CORENLP_3_4_1_JAR

from dgcli.scoring.java import Java, JavaFailed, jar

_DROPPED = frozenset(PUNCTUATIONS)
_BREAKS = re.compile(r"\|{3,}|[\s\x00-\x1f\x7f-\x9f]+")
_UNCLOSED_TAG = re.compile(r"""<(?![^<>"']*>)""")
_WORD = re.compile(r"\w+(?=n't\b)|n't\b|'(?:s|d|m|re|ve|ll)\b|\w+(?:[-/]\w+|[.,:]\d+)*")
_END = "end of sentences"


def stanford_tokens(sentences: Sequence[str]) -> list[str]:
    """The COCO evaluation's tokenisation: Stanford's, without punctuation."""
    # The tokeniser would follow an unclosed tag into the next sentence.
    lines = [_UNCLOSED_TAG.sub("< ", _BREAKS.sub(" ", sentence)) for sentence in sentences]
    library = str(jar(f"tokenizer/{STANFORD_CORENLP_3_4_1_JAR}"))
    with Java(["-cp", library, "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]) as java:
        java.send([*lines, _END], last=True)
        *answers, end = java.receive(len(lines) + 1)
    if end != _END:
        raise JavaFailed("Stanford's tokeniser did not answer with one line per sentence")
    return [" ".join(word for word in line.split(" ") if word not in _DROPPED) for line in answers]


def simple_tokens(sentences: Sequence[str]) -> list[str]:
    """Close to Stanford's on ordinary captions, for machines without Java."""
    return [" ".join(_WORD.findall(sentence.lower().replace("’", "'"))) for sentence in sentences]
