import hashlib

import pytest

from kvfold.config import ConfigError, load_settings

DIGEST = hashlib.sha256(b"s3cret").hexdigest()
HASHED = [f"sha256:{DIGEST}"]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, keys=b"s3cret\n"):
        (tmp_path / "keys").write_bytes(keys)
        (tmp_path / "kvfold.yaml").write_text(text)
        return load_settings("kvfold.yaml")

    return load


@pytest.mark.parametrize(
    "keys",
    [
        "s3cret",
        "[s3cret]",
        f"[sha256:{DIGEST}]",
        f"['SHA256:{DIGEST.upper()}']",
        f"[sha256: {DIGEST}]",
        "[file:keys]",
        "[{file: keys}]",
    ],
)
def test_every_way_to_give_a_key_leaves_only_its_hash(load, keys):
    assert load(f"tenants: {{a: {{keys: {keys}}}}}").tenants["a"].keys == HASHED


@pytest.mark.parametrize(
    "content",
    [
        b"s3cret",
        b"\xef\xbb\xbfs3cret\r\n",
        b"# ours\r\r  s3cret \t\r",
        HASHED[0].encode() + b"\n\n",
    ],
)
def test_a_key_file_as_it_is_really_saved(load, content):
    assert load("tenants: {a: {keys: [file:keys]}}", content).tenants["a"].keys == HASHED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("s3cret".encode("utf-16"), "not UTF-8"),
        (b"\n", "is empty"),
        (b"one\ns3cret # ours\n", "line 2: a key must be ASCII text with no space"),
        (b"x" * (2 << 20), "is over"),
    ],
    ids=["utf-16", "empty", "comment", "huge"],
)
def test_a_bad_key_file_is_named_and_not_quoted(load, content, cause):
    with pytest.raises(ConfigError, match=f"tenants.a.keys: keys.*{cause}") as error:
        load("tenants: {a: {keys: [file:keys]}}", content)
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tenants: {a: {keys: [file:gone]}}", "cannot read gone"),
        ("tenants: {a: {keys: [sha256:s3cret]}}", "64 hexadecimal digits"),
        (f"tenants: {{a: {{keys: [sha256:{hashlib.sha256().hexdigest()}]}}}}", "an empty key"),
        ("tenants: {a: {keys: ['']}}", "ASCII text"),
        ("tenants: {a: {keys: [{s3cret: x}]}}", "a key is text"),
        ("tenants: {a: {key: s3cret}}", "did you mean 'keys'"),
        ("tenants: {a: }", "needs `keys`"),
        ("tenants: {a: {keys: s3cret}, b: {keys: [file:keys]}}", "'a' and 'b' have the same key"),
        ("tenants: {a: {keys: s3cret, weight: 0}}", "tenants.a.weight"),
        ("tenants: {a: {keys: s3cret, weight: .nan}}", "tenants.a.weight"),
        ("tenants: {'': {keys: s3cret}}", "printable"),
        ("tenant_header: x-team", "needs `tenants`"),
        ("{tenants: {a: }, tenant_header: 'x team'}", "not a header's name"),
        ("aliases: {chat: [a, b]}", "a model's name, or weights"),
        ("aliases: {chat: {a: 0}}", "over 0"),
        ("aliases: {chat: next, next: m}", "names the alias 'next'"),
        ("{tenants: {a: {keys: k}}, pod_api_key: p, picker_port: 1, host: '::'}", "`picker_ca`"),
    ],
)
def test_a_mistake_is_named(load, text, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        load(text)
    assert "s3cret" not in str(error.value)


def test_a_model_may_have_a_canary_under_its_own_name(load):
    assert load("aliases: {m: {m: 9, new: 1}, chat: m}").aliases["chat"] == {"m": 1}


def test_variables_hold_them_as_json(load, monkeypatch):
    monkeypatch.setenv("KVFOLD_TENANTS", '{"a": {"keys": ["s3cret"], "max_in_flight": 4}}')
    monkeypatch.setenv("KVFOLD_ALIASES", '{"chat": "m"}')
    settings = load("")
    assert (settings.tenants["a"].keys, settings.aliases) == (HASHED, {"chat": {"m": 1}})


@pytest.mark.parametrize("key", ["*secret", "!secret", "!secret!x"])
def test_a_key_that_yaml_misreads_is_not_quoted(tmp_path, key):
    (file := tmp_path / "kvfold.yaml").write_text(f"tenants:\n  a:\n    keys: {key}\n")
    with pytest.raises(
        ConfigError, match=r"line 3: a value that starts with \* or ! needs quotes$"
    ):
        load_settings(file)
