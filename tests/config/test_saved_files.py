"""Files as people save them load alike, or get a message that names the cause."""

import codecs
import contextlib
import random

import pytest

TEXT = """\
s:
  enabled: true
  layers:
    layer_types: [fc1]
  LogTensorStats:
    enabled: true
    tensors: [weight]
    stats: [max]
    freq: 1000
    start_end_list: [[3, 6000]]
"""
ALIKE = {
    "BOM": codecs.BOM_UTF8 + TEXT.encode(),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    **{name: f"\ufeff{TEXT}".encode(name) for name in ("utf-16-le", "utf-16-be")},
    **{word: TEXT.replace("true", word) for word in ("True", "TRUE", "yes", "On", "'true'")},
    **{word: TEXT.replace("1000", word) for word in ("1e3", "1.0E+3", "'1000'", "1_000")},
    "single values": TEXT.replace("[", "", 4).replace("]\n", "\n"),
    "markers": f"%YAML 1.1\n---\n{TEXT}...\n",
    "anchors": "base: {enabled: false, log: &log {tensors: weight, freq: 7}, fc: &fc [fc1]}\n"
    + TEXT.replace("tensors: [weight]", "<<: *log").replace("[fc1]", "*fc"),
}


@pytest.mark.parametrize("name", ALIKE)
def test_loads_alike(load, name):
    (rule,) = load(ALIKE[name]).rules
    assert (rule.tensors, rule.stats, rule.freq) == (("weight",), ("max",), 1000)
    assert rule.start_end_list == ((3, 6000),)
    assert rule.selects(["a.fc1"]) and not rule.selects(["a.fc2"])


@pytest.mark.parametrize("name", ["no", "1.10", "010", "1e3"])
def test_a_name_stays_text_whatever_it_looks_like(load, name):
    (rule,) = load(TEXT.replace("layer_types: [fc1]", f"exact_layer_names: {name}")).rules
    assert rule.selects([name])


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(25))
CHAIN = "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(100))
REFUSED = {
    ":2: .*a tab": TEXT.replace("  enabled", "\tenabled", 1).encode(),
    "no-break space": TEXT.replace("  enabled", "\xa0\xa0enabled", 1).encode(),
    ":4: .*curly quotes": TEXT.replace("fc1", "\u201cfc1\u201d"),
    ":11: The byte 0xe9 .* UTF-8": (TEXT + "# caf\xe9").encode("cp1252"),
    ":11: .*duplicate of the one at .*:9": TEXT + "    freq: 2\n",
    r":8: A list needs brackets: write \[max, min\]": TEXT.replace("[max]", "max, min"),
    ":12: A second YAML document": f"{TEXT}---\n{TEXT}",
    ":4: The alias \\*fc1 .* put quotes": TEXT.replace("[fc1]", "*fc1"),
    "Not valid YAML.*from line 4": TEXT.replace("[fc1]", "[fc1"),
    "does not allow the character 0x01": TEXT + "\x01",
    ":12: .*the character 0x02": f"# {'é' * 99}\n{TEXT}\x02".encode("utf-16"),
    ":1: .*0x00. Save the file as plain UTF-8": TEXT.encode("utf-16-le"),
    ":1: .*Save the file as plain UTF-8": TEXT.encode("utf-32"),
    ":1: .*code fences": f"```yaml\n{TEXT}```\n",
    "found a list": "- 1\n",
    "limit for a config, 1,048,576 bytes": TEXT + "#" * 2**20,
    "limit of 50,000 values": LAUGHS,
    ":1: .*limit of 32 levels": "a: " + "[" * 10_000,
    ":33: .*limit of 32 levels": CHAIN,
    "no complete anchor": "a: &a [*a]\n",
    "the limit is 256": TEXT.replace("[max]", f"[{'max,' * 257}]"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_is_refused_with_the_cause(load, message):
    with pytest.raises(ValueError, match=rf"debug\.yaml.*{message}"):
        load(REFUSED[message])


def test_a_merged_key_has_the_line_that_it_stands_on(load):
    base = "base:\n  enabled: false\n  log: &log\n    tensors: weight\n    start_step: soon\n"
    with pytest.raises(ValueError, match=r"debug\.yaml:5: Expected a whole number"):
        load(base + TEXT.replace("tensors: [weight]", "<<: *log"))


def test_yaml_never_runs_code(load, tmp_path):
    with pytest.raises(ValueError, match=r"tag 'python/object/apply:os\.mkdir' is not allowed"):
        load(TEXT.replace("1000", f"!!python/object/apply:os.mkdir ['{tmp_path}/made']"))
    assert not (tmp_path / "made").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_loads_or_is_refused_by_name(load):
    rng = random.Random(0)
    pieces = [*"[]{}:,-&*!|>'\"#?%\n ", "", "null", "<<", "- ", ": ", "[]", "{}", "1e999"]
    refused = 0
    for _ in range(300):
        at = rng.randrange(len(TEXT))
        text = TEXT[:at] + rng.choice(pieces) + TEXT[at + rng.randrange(8) :]
        with contextlib.suppress(pytest.fail.Exception):
            with pytest.raises(ValueError, match=r"debug\.yaml:\d+: "):
                load(text.encode())
            refused += 1
    assert refused > 200
