from importlib.resources import files

import pytest

from kvfold.config import ConfigError, PodConfig, addresses, load_settings


def load(tmp_path, text, **flags):
    (tmp_path / "kvfold.yaml").write_text(text)
    return load_settings(tmp_path / "kvfold.yaml", **flags)


def test_the_example_file_loads():
    settings = load_settings(files("kvfold.config") / "example.yaml")
    assert [pod.name for pod in settings.pods] == [
        "127.0.0.1:8001",
        "older",
        "127.0.0.1:8003",
        "watched",
    ]


def test_flags_override_variables_which_override_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFOLD_PORT", "2")
    monkeypatch.setenv("KVFOLD_HOST", "variable")
    settings = load(tmp_path, "{port: 1, host: file, tokenizer: file}", port=3, host=None)
    assert (settings.port, settings.host, settings.tokenizer) == (3, "variable", "file")


@pytest.mark.parametrize("value", ["a:1,b:2", "a:1 b:2", '["a:1", {"url": "b:2"}]'])
def test_pods_can_come_from_a_variable(monkeypatch, value):
    monkeypatch.setenv("KVFOLD_PODS", value)
    assert [pod.url for pod in load_settings().pods] == ["http://a:1", "http://b:2"]


def test_a_variable_is_named_when_it_is_wrong_or_misspelled(monkeypatch, caplog):
    monkeypatch.setenv("KVFOLD_ADMINKEY", "x")
    monkeypatch.setenv("KVFOLD_PORT", "tcp://127.0.0.1:80")  # as Kubernetes sets it for a Service
    monkeypatch.setenv("KVFOLD_PICKER_PORT", "tcp://127.0.0.1:81")
    monkeypatch.setenv("KVFOLD_PICKER_SERVICE_PORT", "81")
    settings = load_settings()
    assert (settings.port, settings.picker_port) == (8080, None)
    assert caplog.messages == ["KVFOLD_ADMINKEY is not a setting; did you mean KVFOLD_ADMIN_KEY?"]
    monkeypatch.setenv("KVFOLD_PORT", "eighty")
    with pytest.raises(ConfigError, match=r"^KVFOLD_PORT"):
        load_settings()


def test_values_stay_as_typed_and_empty_keys_keep_their_defaults(tmp_path):
    text = """
        admin_key: 0123456
        models: {m: }
        pods:
          - {url: h, name: no, model: 3.10, groups: [{drop_last_block: true}], dp_size: }
    """
    settings = load(tmp_path, text)
    pod = settings.pods[0]
    assert (settings.admin_key, pod.name, pod.model) == ("0123456", "no", "3.10")
    assert (pod.groups[0].drop_last_block, pod.dp_size) == (True, None)
    assert settings.for_model("m").tokenizer is None


def test_a_model_takes_what_it_does_not_set_from_the_top_level(tmp_path):
    settings = load(tmp_path, "{tokenizer: all, chat_template: t, models: {m: {tokenizer: own}}}")
    assert settings.for_model("other").tokenizer == "all"
    assert (settings.for_model("m").tokenizer, settings.for_model("m").chat_template.name) == (
        "own",
        "t",
    )


def test_weights_are_named_in_any_case_and_the_rest_keep_their_defaults(tmp_path):
    weights = load(tmp_path, "medium_weights: {cpu: 0.5}").medium_weights
    assert weights.model_dump() == {"GPU": 1, "CPU": 0.5, "STORAGE": 0.3, "UNKNOWN": 0.3}


@pytest.mark.parametrize("typed", ["h:1", "http://h:1/", "HTTP://h:1/v1", " http://h:1/v1/ "])
def test_a_url_is_taken_as_people_type_it(typed):
    pod = PodConfig(url=typed)
    assert (pod.url, pod.name) == ("http://h:1", "h:1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tokeniser: x", "unknown key 'tokeniser'; did you mean 'tokenizer'"),
        (
            "pods: [{url: 'h:1', event: 'h:2'}]",
            "pods.0: unknown key 'event'; did you mean 'events'",
        ),
        ("pods: ['h:port']", "pods.0.url: 'h:port' is not an address"),
        ("pods: ['ftp://h']", "not a pod's URL"),
        ("pods: [{events: 'h:1'}]", "needs `url`, or else both `events` and `model`"),
        ("pods: [{events: 'tcp://*:1', model: m}]", "names no host"),
        ("pods: [{events: 'tcp://h', model: m}]", "not a ZMQ endpoint"),
        ("pods: [{url: 'h:1', replay: 'h:2'}]", "`replay` needs `events`"),
        ("pods: [{url: 'h:1', groups: [{kind: swa}]}]", "groups.0.kind"),
        ("pods: ['h:1', 'http://h:1']", "2 pods are named 'h:1'"),
        ("pods: [a]\npods: [b]", "line 2: 'pods' is given twice"),
        ("pods: [8001]", "'8001' is not an address"),
        ("pods: ['h:1/v1/chat/completions']", "not a pod's URL"),
        (
            "pods: ['http://:secret@h']",
            "^pods.0.url: an address cannot have a user name or password$",
        ),
        (f"pods: [{{events: 'ipc:///{'x' * 200}', model: m}}]", "up to 107 bytes"),
        ("models: !!map [1]", "kvfold.yaml"),
        ("port: yes", "port: "),
        ("port: 70000", "port: "),
        ("port: [", "kvfold.yaml, line 1"),
        ("- a", "top level"),
    ],
)
def test_a_mistake_is_named_in_one_line(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(tmp_path, text)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "bound", "reached"),
    [
        ("http://pod:8000", "tcp://*:5557", "tcp://pod:5557"),
        ("http://pod:8000", "tcp://0.0.0.0:5557", "tcp://pod:5557"),
        ("http://[fd00::1]:8000", "tcp://[::]:5557", "tcp://[fd00::1]:5557"),
        ("http://pod:8000", "tcp://[::ffff:127.0.0.1]:5557", "tcp://127.0.0.1:5557"),
        ("http://pod:8000", "tcp://other:5557", "tcp://other:5557"),
        ("http://pod:8000", "ipc:///run/events", "ipc:///run/events"),
    ],
)
def test_a_bound_endpoint_is_reached_on_the_pods_host(url, bound, reached):
    assert addresses.on_host_of(url, bound) == reached


def test_a_key_that_unfolds_to_billions_of_items_is_refused(tmp_path):
    levels = [f"- &a{n + 1} [{f'*a{n},' * 9}]" for n in range(12)]
    (tmp_path / "file").write_text("\n".join(["pods:", "- &a0 x", *levels, "? *a12", ": 1"]))
    with pytest.raises(ConfigError, match="unhashable key"):
        load_settings(tmp_path / "file")


@pytest.mark.parametrize(("text", "size"), [("7", 7), ("2MB", 2 * 10**6), ("1Gi", 1 << 30)])
def test_sizes_take_units(tmp_path, text, size):
    (tmp_path / "file").write_text(f"max_body_bytes: {text}\nrecord_max_bytes: {text}")
    settings = load_settings(str(tmp_path / "file"))
    assert (settings.max_body_bytes, settings.record_max_bytes) == (size, size)


def test_variables_that_cannot_work_say_what_would(monkeypatch, caplog):
    monkeypatch.setenv("KVFOLD_CONFIG", "kvfold.yaml")
    monkeypatch.setenv("KVFOLD_MEDIUM_WEIGHTS", "CPU=0.5")
    with pytest.raises(ConfigError, match=r"such as \{CPU: 0.5\}"):
        load_settings()
    assert "--config" in caplog.text
