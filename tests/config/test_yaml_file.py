import pytest

from elastic.config import load_config
from elastic.errors import ConfigError

CLEAN = """\
# Größe
task:
  path: données.csv
  sizes:
    - 1
    - 2.5
run:
  name: 1.10
train:
  steps: 10
  global_batch_size: 8
  micro_batch_size: 4
"""
FORMS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "a comment in any encoding": "# Привет\n".encode("cp1251") + CLEAN.encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace("  ", "\t"),
    "stray tabs": CLEAN.replace(": ", ":\t").replace("\n", "\t\n\t\n"),
    "document marks": f"---\n{CLEAN}...\n---\n",
    "empty section": CLEAN + "mesh:\n",
    "merge": CLEAN.replace("  steps: 10", "  <<: {steps: 10, micro_batch_size: 1}"),
    "alias": CLEAN.replace("- 1", "- &n 1") + "mesh: {shard: *n, tensor: !!int 1}",
}


@pytest.fixture
def load(tmp_path):
    def config(content):
        (tmp_path / "c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(tmp_path / "c.yaml")

    return config


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_equals_the_clean_one(load, form):
    config = load(FORMS[form])
    assert (config.task, config.run.name) == ({"path": "données.csv", "sizes": [1, 2.5]}, "1.10")
    assert config == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("  steps", "\tsteps"), "line 10: .*a tab"),
        (CLEAN.replace("  name", "\xa0\xa0name"), "line 8: .*non-breaking"),
        (CLEAN.replace("1.10", "“a”"), "line 8: .*curly"),
        (CLEAN.replace("1.10", r'"C:\Users"'), "line 8: .*backslash"),
        (CLEAN.replace("name: ", "name:"), "line 7: .*space after each colon"),
        (CLEAN.replace("steps", "stpes"), r"line 10: train\.stpes .*train\.steps"),
        (CLEAN.replace("steps: 10", "steps: 0"), r"line 10: train\.steps must be at least 1"),
        (CLEAN + "  steps: 5\n", "line 13: .*twice.*line 10"),
        ("task: {1: a, 1: b}", "line 1: task.1 is given twice"),
        (CLEAN + "---\nrun: {}\n", "line 14: a second YAML document"),
        (CLEAN + "mesh: [1\n", "line 14: not valid YAML.*line 13"),
        (CLEAN.replace("données.csv", "*data"), "line 3: .*quote it"),
        (CLEAN.replace("1.10", "!!python/name:os.getcwd"), "line 8: the tag"),
        ("task:\n  a: 東京、大阪\n".encode("shift_jis"), "line 2: .*Save the file as UTF-8"),
        ("task: &a {b: *a}", "line 1: .*no finished &a"),
        (b"a: 1\n\x01", "line 2: .*control character"),
    ],
    ids=range(16),
)
def test_a_fault_is_named_with_file_and_line(load, content, message):
    with pytest.raises(ConfigError, match=r"c\.yaml, " + message):
        load(content)


@pytest.mark.parametrize(
    ("comment", "encoding"),
    [("学習の設定です。" * 3, "shift_jis"), ("Настройки обучения " * 30, "cp1251")],
    ids=["japanese", "russian"],
)
def test_comments_may_be_in_any_code_page(load, comment, encoding):
    plain = CLEAN.encode("ascii", "ignore").decode()
    assert load(f"# {comment}\n{plain}  # {comment}\n".encode(encoding)) == load(plain)


def test_a_guess_of_windows_1252_is_announced(load, caplog):
    load(CLEAN)
    assert not caplog.messages
    load(CLEAN.encode("cp1252"))
    assert "c.yaml is read as Windows-1252" in caplog.text


@pytest.mark.parametrize("content", ["", "word", "12", "- a"])
def test_a_file_that_is_no_config_is_refused(load, content):
    with pytest.raises(ConfigError, match=r"c\.yaml: (a config holds sections|.* is required)"):
        load(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")


def levels(first, line, count=40):
    return f"task:\n  a0: {first}\n" + "".join(
        f"  a{n + 1}: {line.replace('NEXT', f'a{n + 1}').replace('LAST', f'a{n}')}\n"
        for n in range(count)
    )


BOMBS = {
    "size": "#" * (2 << 20),
    "nesting": "task: " + "[" * 400_000,
    "aliases": levels("&a0 x", "&NEXT [*LAST, *LAST]"),
    "aliased text": levels("&a0 " + "x" * 100_000, "&NEXT [*LAST, *LAST]"),
    "merges": levels("&a0 {x: 1}", "&NEXT {<<: *LAST, NEXT: *LAST}"),
    "text": levels("x", "${.LAST}${.LAST}"),
    "lists": levels("x", "['${task.LAST}', '${task.LAST}']"),
    "chain": "task:\n" + "".join(f"  a{n}: ${{.a{n + 1}}}\n" for n in range(1, 999)),
    "nested interpolations": levels("${" * 5000 + "x" + "}" * 5000, "x"),
    "a long text of references": levels("x" * 1000, "${.a0}" * 150_000, 1),
    "a long call": levels("${oc.env:" + "a," * 400_000 + "a}", "x"),
    "a long call with braces": levels("${oc.env:" + "{a:1}," * 100_000 + "a}", "x"),
    "resolver calls": levels("x", "${oc.env:ELASTIC_UNSET,x}", 1001),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_config_past_a_limit_is_refused(load, bomb):
    with pytest.raises(ConfigError, match=r"c\.yaml.* limit of "):
        load(BOMBS[bomb])
