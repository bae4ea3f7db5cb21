import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgcli.core.errors import UserError
from dgcli.scoring.files import read_pair
from tests.support.cli import dgcli

FOUND = {"1": "a café with a red door", "2": "", "3": "naïve grey wings"}
EXPECTED = {"1": ["the café is red", "a red door"], "2": ["a blue bird", "a bird"], "3": ["grey wings", "long wings"]}


def records(content):
    return [{"image_id": int(image), "caption": text} for image, texts in content.items() for text in texts]


def dumps(content):
    return json.dumps(content, ensure_ascii=False, indent=1)


FORMS = {
    "results": lambda content: dumps(records(content)),
    "annotations": lambda content: dumps({"images": [], "annotations": [{"id": 9, **r} for r in records(content)]}),
    "mapping": dumps,
    "mapping of records": lambda content: dumps({i: [{"caption": t} for t in texts] for i, texts in content.items()}),
    "other keys": lambda content: dumps([{"Image ID": float(i), "Captions": t} for i, t in content.items()]),
    "json lines": lambda content: "".join(json.dumps(record) + "\n\n" for record in records(content)),
    "lists": lambda content: dumps(list(content.values())),
    "lines": lambda content: "".join("\t".join(texts) + "\n" for texts in content.values()),
}
SAVED = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "blank last lines": lambda text: (text + "\n \n").encode(),
}


def pair(*contents):
    paths = [Path(f"file{number}.txt") for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_pair(paths[0], paths[1:])


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_however_saved_gives_the_same_sentences(form, saved):
    texts = FORMS[form]({image: [text] for image, text in FOUND.items()}), FORMS[form](EXPECTED)
    assert pair(*map(SAVED[saved], texts)) == (FOUND, EXPECTED)


def test_forms_mix_and_reference_files_add_up():
    assert pair(dumps(FOUND), FORMS["annotations"](EXPECTED)) == (FOUND, EXPECTED)
    assert pair("a\n\n", "b\nc\n", "d\n\n") == ({"1": "a", "2": ""}, {"1": ["b", "d"], "2": ["c"]})


def test_other_line_breaks_stay_inside_their_line():
    found, _ = pair("a\u2028b\rc\x0cd\ne ||| f\n", "x\ny\n")
    assert found == {"1": "a b c d", "2": "e f"}


@pytest.mark.parametrize(
    ("candidates", "references", "cause"),
    [
        ("a\nb\n", "a\nb\nc\n", "has 2 lines and file1.txt has 3"),
        ("a\nb\nc\n", "a\n\nc\n", "such as line 2"),
        ("a\n", '{"1": "a"}', "file1.txt names its images"),
        ('{"1": ["a", "b"]}', '{"1": "a"}', "2 candidates for image '1'"),
        ('{"1": "a", "1": "b"}', '{"1": "a"}', "'1' twice"),
        ('{"7": "a"}', '{"1": "a"}', "such as image '7'"),
        ('{"1": "a', "a", "file0.txt, line 1, is not valid JSON"),
        ('[{"caption": "a"}]', "a", "Entry 1 of file0.txt has no image_id"),
        ('{"1": null}', "a", "where the sentence of '1' should be"),
        ("", "a", "file0.txt holds no sentences"),
        pytest.param("a" * 10_001, "a", "10,000", id="too long"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(candidates, references, cause):
    with pytest.raises(UserError, match=cause):
        pair(candidates, references)


KEYS = st.sampled_from(["image_id", "caption", "annotations", "id", "1"])
ANY_JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)
)


@given(st.binary() | st.text() | ANY_JSON.map(json.dumps))
def test_any_input_gives_sentences_or_our_own_error(content):
    with contextlib.suppress(UserError):
        found, expected = pair(content, content)
        assert all(expected[image] == [sentence] for image, sentence in found.items())


def test_the_command_prints_scores_times_100():
    pair('{"1": "A b c d."}', '{"1": ["a b c e"], "2": ["unused"]}')
    outcome = dgcli("score", "file0.txt", "file1.txt", "--no-meteor", "--json")
    assert list(outcome.json) == ["BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "ROUGE-L", "CIDEr-D"]
    assert (outcome.json["BLEU-2"], outcome.json["ROUGE-L"]) == pytest.approx((100 * (3 / 4 * 2 / 3) ** 0.5, 75))
    assert "no candidate" in outcome.err
    assert "75.0" in dgcli("score", "file0.txt", "file1.txt", "--no-meteor").out
    assert "absent.txt" in dgcli("score", "absent.txt", "file1.txt", status=2).err
