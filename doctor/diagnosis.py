"""Turns the evidence about a pod into verdicts and fixes, with one function a check. No I/O."""

import json
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args
from urllib.parse import urlsplit

from ..config.settings import GroupKind
from ..indexer.core.layout import Group
from ..router.engines.client import KeyRefused, Untrusted
from ..router.rendering.families import EXTRAS
from .probing import Evidence, ModelNotServed, RankEvidence

DEFAULT_PORT = 5557
SET_TIER = "set the pod's `tier` to the --events address of the `kvfold tier` that it uses"


class Verdict(NamedTuple):
    status: Literal["ok", "fail", "unknown"]
    detail: str
    fix: str | None = None


class Finding(NamedTuple):
    check: str
    dp_rank: int | None  # None if it is of the whole pod
    endpoint: str | None
    verdict: Verdict


def diagnose(pod: Evidence) -> Iterator[Finding]:
    url = pod.config.url
    yield Finding("reachable", None, url, reachable(pod))
    yield Finding("prefix_caching", None, url, caching := prefix_caching(pod))
    stores = caching.status != "fail"
    for rank in pod.ranks:
        events, replay = rank.endpoints or (None, None)
        for check, endpoint, verdict in (
            ("events_enabled", url or events, events_enabled(pod, rank)),
            ("publisher_listening", events or rank.own_endpoint, publisher_listening(pod, rank)),
            ("events_arriving", events, events_arriving(pod, rank, stores)),
            ("replay", replay or url or events, replay_works(pod, rank)),
            ("layout", events, layout_understood(rank)),
        ):
            yield Finding(check, rank.dp_rank, endpoint, verdict)
    yield Finding("tokens", None, url, tokens_equal(pod))
    for rank in pod.ranks:
        yield Finding("prediction", rank.dp_rank, url, prediction_holds(rank, stores))
    if pod.takes_images:
        yield Finding("images", None, url, images_rendered(pod))
    if pod.tier:
        yield Finding("tier", None, pod.tier, tier_in_use(pod))
    elif pod.tier_error:
        yield Finding("tier", None, url, Verdict("fail", pod.tier_error, SET_TIER))
    elif pod.has_connector:
        yield Finding("tier", None, url, connector_known(pod))


def reachable(pod: Evidence) -> Verdict:
    if not pod.config.url:
        return Verdict("unknown", "it has no `url`, so no probe is sent")
    if not (error := pod.error or next(filter(None, (r.probe_error for r in pod.ranks)), None)):
        return Verdict("ok", f"it serves {pod.card.id if pod.card else None!r}")
    if isinstance(error, KeyRefused):
        fix = "set KVFOLD_POD_API_KEY to the pod's --api-key"
    elif isinstance(error, ModelNotServed):
        fix = "make the pod's `model` agree with its --served-model-name"
    elif isinstance(error, Untrusted):
        fix = "set `pod_ca` to the authority of the pod's --ssl-certfile"
    elif pod.card:
        fix = "read the pod's log; it must generate (--runner generate)"
    else:
        fix = "check that the pod is up, and that its --host and --port are these"
    return Verdict("fail", str(error), fix)


def prefix_caching(pod: Evidence) -> Verdict:
    fix = "start the pod with --enable-prefix-caching"
    cached = [rank.cached for rank in pod.ranks]
    if pod.caches_prefixes is False:
        return Verdict("fail", "prefix caching is off, as its /metrics say", fix)
    if pod.caches_prefixes or any(cached) or any(rank.probe_is_live for rank in pod.ranks):
        return Verdict("ok", "it is on")
    if 0 in cached:
        return Verdict("fail", "prefix caching is off: a prompt sent twice had no hit", fix)
    return Verdict("unknown", "neither its /metrics nor a reply has shown it")


def events_enabled(pod: Evidence, rank: RankEvidence) -> Verdict:
    if rank.own_endpoint or (rank.endpoints and rank.live is not None):
        return Verdict("ok", f"it publishes on {rank.own_endpoint or _events(rank)}")
    if not pod.config.url or (pod.sources_error and (pod.error or rank.endpoints)):
        return Verdict("unknown", "the pod does not say")
    if pod.sources_error:
        old = "before vLLM 0.31, set the pod's `events` and `replay` in --config"
        fix = f"{old}, and {_events_fix(rank)}"
        return Verdict("fail", f"its endpoints are unknown: {pod.sources_error}", fix)
    return Verdict("fail", "its KV events are off", _events_fix(rank))


def publisher_listening(pod: Evidence, rank: RankEvidence) -> Verdict:
    if rank.own_endpoint and not rank.endpoints:
        return Verdict("fail", pod.sources_error or "its endpoint is unusable", _events_fix(rank))
    if not rank.endpoints:
        return Verdict("unknown", "no endpoint is known")
    if rank.live is not None:
        return Verdict("ok", "it accepts subscribers")
    own = rank.own_endpoint
    if own and _port(own) != _port(_events(rank)):
        fix = "correct the pod's `events`, or leave it out so that the pod is asked"
        return Verdict("fail", f"no publisher answers there; the pod has {own}", fix)
    if own and not ("*" in own or "::" in own or own.startswith("ipc://")):
        cause = f"the publisher connects to {own} rather than listening, as that has no *"
        return Verdict("fail", cause, _events_fix(rank))
    cause = (
        "the port is closed" if own else "the port is closed, or it connects rather than listens"
    )
    return Verdict(
        "fail", f"no publisher answers: {cause}", f"open the port, and {_events_fix(rank)}"
    )


def events_arriving(pod: Evidence, rank: RankEvidence, stores: bool) -> Verdict:
    if rank.live is None:
        return Verdict("unknown", "there is no publisher to listen to")
    if rank.probe_is_live:
        return Verdict("ok", "the probe's blocks were announced")
    if rank.live and (rank.malformed or not rank.was_probed):
        return Verdict("ok", f"batches came: {len(rank.live)}")
    if not (rank.was_probed and stores):
        return Verdict("unknown", "nothing came, but nothing was known to be stored")
    what = "batches came, but none of the probe" if rank.live else "no event followed the probe"
    if pod.config.events:
        fix = "set the pod's `events` to the port in its own --kv-events-config"
    else:
        fix = f"give each pod a --pod URL, and ports, of its own: {_events_fix(rank)}"
    return Verdict("fail", f"{what}; is that another pod's publisher?", fix)


def replay_works(pod: Evidence, rank: RankEvidence) -> Verdict:
    if not rank.endpoints:
        return Verdict("unknown", "no endpoint is known")
    if not rank.endpoints.replay and rank.live is None:
        return Verdict("unknown", "none is known, and its publisher does not answer")
    if not rank.endpoints.replay:
        fix = f"{_events_fix(rank)}{', and set theirs `replay`' if pod.config.events else ''}"
        return Verdict("fail", "it has no replay socket, so a lost batch empties its index", fix)
    if rank.replayed is None:
        return Verdict(
            "fail", "the replay socket does not answer", f"open the port, and {_events_fix(rank)}"
        )
    if rank.live and not rank.live.items() & rank.replayed.items():
        fix = (
            "use the `replay_endpoint` in its own --kv-events-config, with `buffer_steps` of 10000"
        )
        return Verdict("fail", "the replay socket does not repeat the publisher's batches", fix)
    return Verdict("ok", f"batches replayed: {len(rank.replayed)}")


def layout_understood(rank: RankEvidence) -> Verdict:
    groups = rank.cache.groups
    if rank.malformed:
        fix = "use the zmq publisher of --kv-events-config, and a kvfold as new as the engine"
        return Verdict("fail", f"a batch cannot be read: {rank.malformed}", fix)
    if rank.cache.problem:
        return Verdict("fail", rank.cache.problem, "correct `groups`, or the pod's --block-size")
    if not any(group.size for group in groups):
        return Verdict("unknown", "no store was seen")
    for group in groups:
        if key := _lacking(group):
            cause = f"the events do not tell the `{key}` of {_described(group)}"
            return Verdict(
                "fail", cause, f"in --config: groups: [{{group_idx: {group.idx}, {key}: ...}}]"
            )
    return Verdict("ok", "; ".join(map(_described, groups)))


def tokens_equal(pod: Evidence) -> Verdict:
    if not pod.card:
        return Verdict("unknown", "the pod cannot be asked")
    fix = f"give kvfold --tokenizer with the pod's own ({pod.card.root or pod.card.id}, or a copy)"
    if pod.tokenizer_error or not pod.tokenizer:
        error = pod.tokenizer_error
        cause = error.cause if error else "no tokenizer is known for its model"
        if pod.tokenizer_is_named or not pod.can_tokenize:
            return Verdict("fail", cause, fix)
        return Verdict("unknown", f"{cause}, so the pod will tokenize", fix)
    ours, theirs = pod.our_ids["completions"], pod.pod_ids["completions"]
    if isinstance(ours, Exception) and pod.renderer and pod.can_tokenize:
        return Verdict("ok", f"it tokenizes text with {_renderer_note(pod.renderer)}")
    if isinstance(ours, Exception) or isinstance(theirs, Exception):
        return Verdict("unknown", str(ours if isinstance(ours, Exception) else theirs))
    if ours != theirs:
        return Verdict(
            "fail",
            f"the tokenizer {pod.tokenizer!r} is wrong: {_first_difference(ours, theirs)}",
            fix,
        )
    ours, theirs = pod.our_ids["chat"], pod.pod_ids["chat"]
    fix = "give kvfold --chat-template with the file that the pod uses"
    wrong = "the chat template is wrong"
    if pod.has_library:
        wrong = f"{pod.renderer} renders a chat otherwise here"
        also = ", time zone and VLLM_SYSTEM_START_DATE" if pod.renderer == "harmony" else ""
        fix = f"give kvfold the pod's release of {EXTRAS[pod.renderer or ''][1]}{also}"
    if isinstance(theirs, Exception):
        return Verdict("ok", "a text has the engine's token ids; the pod rendered no chat")
    if isinstance(ours, Exception) and pod.renderer and pod.can_tokenize:
        return Verdict(
            "ok",
            f"a text has the engine's ids; it renders chats with {_renderer_note(pod.renderer)}",
        )
    if isinstance(ours, Exception):
        return Verdict("unknown", f"a text has the engine's ids, but for a chat, {ours}", fix)
    if ours != theirs:
        return Verdict("fail", f"{wrong}: {_first_difference(ours, theirs)}", fix)
    ours, theirs = pod.our_ids["agent"], pod.pod_ids["agent"]
    if isinstance(ours, Exception) or isinstance(theirs, Exception):
        return Verdict("ok", "a text and a chat have the engine's token ids; tools were not tried")
    if ours != theirs:
        cause = f"a chat with a system prompt and tools differs: {_first_difference(ours, theirs)}"
        return Verdict("fail", cause, fix)
    return Verdict("ok", "a text and a chat, with tools too, have the engine's token ids")


def _renderer_note(renderer: str) -> str:
    extra = f" (kvfold[{EXTRAS[renderer][0]}] saves those calls)" if renderer in EXTRAS else ""
    return f"{renderer}, so it is asked for the ids{extra}"


def images_rendered(pod: Evidence) -> Verdict:
    if pod.renders_images:
        return Verdict("ok", "it tells kvfold the tokens and the hash of an image")
    cause = "it takes images but renders no request, so those with images get no hits"
    return Verdict("fail", cause, "start the pod with --enable-scale-out")


def prediction_holds(rank: RankEvidence, stores: bool) -> Verdict:
    if rank.predicted is None or not stores:
        return Verdict("unknown", "no event showed a probe stored")
    if rank.cached is None:
        fix = "start the pod with --enable-prompt-tokens-details"
        return Verdict("unknown", f"predicted {rank.predicted}; no cached_tokens came", fix)
    detail = f"predicted {rank.predicted} tokens, and cached_tokens was {rank.cached}"
    if rank.predicted == rank.cached:
        return Verdict("ok" if rank.cached else "unknown", detail)
    if 0 < rank.predicted - rank.cached <= rank.cache.block_size:
        return Verdict(
            "fail", detail, "with EAGLE or MTP, in --config: groups: [{drop_last_block: true}]"
        )
    return Verdict(
        "fail", detail, "declare its `groups` in --config; a full cache may also have evicted it"
    )


def tier_in_use(pod: Evidence) -> Verdict:
    fix = SET_TIER if pod.config.tier else f"open the port, or {SET_TIER}"
    if not pod.tier_listens:
        return Verdict("fail", "no publisher answers there", fix)
    if pod.tier_has_probe:
        return Verdict("ok", "it announced the probe's blocks")
    if not any(rank.was_probed for rank in pod.ranks):
        return Verdict("unknown", "it accepts subscribers, but no probe was sent")
    if not pod.has_connector:
        fix = "start the pod with $(kvfold pod-flags), which adds the tier's --kv-transfer-config"
    return Verdict("fail", "the pod is not connected to it: it did not store the probe", fix)


def connector_known(pod: Evidence) -> Verdict:
    announces_offloads = any(medium != "GPU" for rank in pod.ranks for medium in rank.cache.blocks)
    if pod.config.role != "both" or announces_offloads:
        return Verdict("ok", "its KV connector needs no `tier`")
    fix = (
        "start the pod with $(kvfold pod-flags), and see that `kvfold tier status` lists it with "
        "events on; or else set its `tier`, or for another connector its `role`"
    )
    return Verdict("fail", "it has a KV connector, whose blocks kvfold does not see", fix)


def _events(rank: RankEvidence) -> str:
    return rank.endpoints.events if rank.endpoints else ""


def _port(endpoint: str | None) -> int | None:
    try:
        return urlsplit(endpoint or "").port
    except ValueError:
        return None


def _events_fix(rank: RankEvidence) -> str:
    """Return the advice to set --kv-events-config, with ports less the rank that vLLM adds."""
    events, replay = map(_port, rank.endpoints or (None, None))
    port = events - rank.dp_rank if events else DEFAULT_PORT
    config = {
        "enable_kv_cache_events": True,
        "endpoint": f"tcp://*:{port}",
        "replay_endpoint": f"tcp://*:{replay - rank.dp_rank if replay else port + 100}",
    }
    flag = f"--kv-events-config '{json.dumps(config, separators=(',', ':'))}'"
    return f"start the pod with $(kvfold pod-flags), or with {flag}"


def _lacking(group: Group) -> str | None:
    if group.kind and group.kind not in get_args(GroupKind):
        return "kind"
    if group.kind == "chunked_local_attention" and not group.is_chunked_local:
        return "attention_chunk_size"
    return "sliding_window" if group.is_full and "sliding" in (group.kind or "") else None


def _described(group: Group) -> str:
    window = f", window {group.window}" if group.window else ""
    return f"group {group.idx}: {group.kind or 'full_attention'}, blocks of {group.size}{window}"


def _first_difference(ours: list[int], theirs: list[int]) -> str:
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((i for i, (one, other) in pairs if one != other), min(len(ours), len(theirs)))
    return f"from token {at} on, we have {ours[at : at + 4]} and the engine {theirs[at : at + 4]}"
