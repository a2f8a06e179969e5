"""A pod whose steps go through the connector's hooks, in the order of vLLM's model runner."""

from collections import deque

from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import RequestStatus
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from kvfold.tier.client import ChunkBlocks
from kvfold.tier.vllm import adapters, watch

from ..truth.pod import Pod
from .engine import sent
from .model import Model, Work, values_of

FAILING = 0.04  # of one rank's loads
WRONG_DRAFT = 0


class LateCopier:
    """Each copy is made some steps late, as on a GPU. Till then a load's blocks hold junk."""

    def __init__(self, copier, model, r, most_steps):
        self.copier, self.model, self.r, self.most_steps = copier, model, r, most_steps
        self.take_outcomes, self.close = copier.take_outcomes, copier.close
        self.loads, self.stores = deque(), deque()

    def load(self, request, chunks, ready):
        assert chunks, "the engine expects a block that the tier does not keep"
        for group, blocks in (part for chunk in chunks for part in chunk.blocks.items()):
            self.model.spoil(group, list(filter(None, blocks)))
        if self.r.random() < FAILING:
            chunks = [*chunks, ChunkBlocks(b"evicted", chunks[-1].blocks)]
        self.loads.append((request, chunks, ready))

    def store(self, *arguments):
        self.stores.append(arguments)

    def wait(self):
        pass

    def step(self):
        for waiting, start in (self.loads, self.copier.load), (self.stores, self.copier.store):
            for _ in range(
                self.r.choice([len(waiting), *[min(1, len(waiting)), 0] * self.most_steps])
            ):
                start(*waiting.popleft())
            self.copier.wait()


class TieredPod(Pod):
    def __init__(self, engine, layout, r, publish, tally, lag):
        """With a `lag` of None, copies are made within their step, and none is made to fail."""
        scheduler, self.ranks, self.memories = engine
        super().__init__(scheduler, layout, r, publish)
        self.tally, self.values, self.in_flight, self.loaded = tally, {}, deque(), set()
        replicated = scheduler.vllm_config.model_config.use_mla
        self.model = Model(layout.groups, self.memories, replicated)
        self.aggregator = KVOutputAggregator.from_connector(scheduler.connector, len(self.ranks))
        self.copiers, self.weights = [], 0
        for rank, tensors in zip(self.ranks, self.memories, strict=True):
            if lag is not None and (side := rank._worker):
                side.copier = LateCopier(side.copier, Model(layout.groups, [tensors], True), r, lag)
                self.copiers.append(side.copier)

    def submit(self, prompt, reply):
        values = values_of(prompt, reply, self.layout.lookahead)
        self.values[str(len(self.replies))] = values ^ self.weights
        if prompt.lora:  # there is no worker to load it
            watch.history.note_adapter(adapters.on_disk(self.request("", prompt).lora_request))
        super().submit(prompt, reply)

    def abort_a_load(self):
        for name, request in self.scheduler.requests.items():
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                self.tally["aborted loads"] += 1
                self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
                return

    def is_busy(self):
        return self.scheduler.has_requests() or bool(self.in_flight)

    def step(self, may_run_ahead=True):
        """Under async scheduling, a step is planned before the last one's output is read."""
        scheduler = self.scheduler
        if scheduler.has_requests():
            plan = scheduler.schedule()
            self.in_flight.append((plan, *self.execute(plan)))
        ahead = scheduler.scheduler_config.async_scheduling and scheduler.has_requests()
        while len(self.in_flight) > (ahead and may_run_ahead):
            plan, output, drafts = self.in_flight.popleft()
            scheduler.update_from_output(plan, output)
            if drafts:
                scheduler.update_draft_token_ids(DraftTokenIds(list(drafts), list(drafts.values())))

    def execute(self, plan):
        self.prepare_blocks(plan)
        for rank in self.ranks:
            rank.handle_preemptions(metadata := sent(plan.kv_connector_metadata))
            rank.bind_connector_metadata(metadata)
        batch, sampled, drafts = [], [], {}
        for name in plan.num_scheduled_tokens:
            work, tokens, drafts[name] = self.work_of(name, plan)
            batch.append(work)
            sampled.append(tokens)
        self.model.forward(batch)
        outputs = [ModelRunnerOutput(req_ids=list(plan.num_scheduled_tokens)) for _ in self.ranks]
        outputs[0].sampled_token_ids = sampled
        for number, (rank, output) in enumerate(zip(self.ranks, outputs, strict=True)):
            rank.start_load_kv(None)
            rank.wait_for_save()
            if self.copiers:
                self.copiers[number].step()
            results = rank.get_transfer_results(plan.finished_req_ids)
            output.kv_connector_output = KVConnectorOutput(
                finished_recving=results.finished_recving or None,
                failed_recving=results.failed_recving,
                kv_connector_worker_meta=sent(rank.build_connector_worker_meta()),
            )
            rank.clear_connector_metadata()
        output = self.aggregator.aggregate(outputs)
        self.count(plan, output.kv_connector_output)
        return output, {name: tokens for name, tokens in drafts.items() if tokens}

    def prepare_blocks(self, plan):
        for number in range(len(self.layout.groups)) if plan.new_block_ids_to_zero else ():
            self.model.spoil(number, plan.new_block_ids_to_zero)
        blocks = self.scheduler.kv_cache_config.num_blocks
        copies = plan.kv_cache_block_copies or ()
        assert not {source for source, _ in copies} & {to for _, to in copies}, "a copy of a copy"
        for tensors in self.memories:
            copy_kv_cache_blocks_inplace(tensors.values(), blocks, copies)

    def work_of(self, name, plan):
        """With the tokens that it samples, and the next drafts. A wrong draft leaves wrong KV."""
        request, values = self.scheduler.requests[name], self.values[name]
        stop, drafted = request.num_computed_tokens, plan.scheduled_spec_decode_tokens.get(name, [])
        start, sure = stop - plan.num_scheduled_tokens[name], stop - len(drafted)
        due = (
            []
            if request.is_prefill_chunk
            else self.replies[name][sure - request.num_prompt_tokens :]
        )
        accepted = 0
        while accepted < min(len(drafted), len(due) - 1) and drafted[accepted] == due[accepted]:
            accepted += 1
        if accepted < len(drafted):
            values = values[[*range(sure + accepted), *[0] * len(drafted)]]
            self.tally["rejected drafts"] += 1
        later = due[accepted + 1 :][: self.scheduler.num_spec_tokens]
        drafts = [self.r.choice([token, token, WRONG_DRAFT]) for token in later]
        blocks = self.scheduler.kv_cache_manager.get_block_ids(name)
        return Work(name, values, start, stop, blocks), due[: accepted + 1], drafts

    def count(self, plan, copies):
        used = self.loaded & plan.num_scheduled_tokens.keys()
        self.loaded = (
            self.loaded - used | (copies.finished_recving or set()) - copies.failed_recving
        )
        self.tally["used loads"] += len(used)
        self.tally["failed loads"] += len(copies.failed_recving)
        self.tally["preemptions"] += len(plan.preempted_req_ids or ())

    def observe(self, prompt):
        """The pod's own hit, the tier's, and the one that admitting the prompt would count."""
        request, connector = self.request("query", prompt), self.scheduler.connector
        own = self.scheduler.kv_cache_manager.get_computed_blocks(request)[1]
        whole = own - own % self.scheduler.block_size  # a load replaces a partial block
        tier, extra = (connector.get_num_new_matched_tokens(request, n)[0] for n in (0, whole))
        connector.request_finished_all_groups(request, ())
        return own, tier, max(own, whole + extra)

    def leftovers(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        side = getattr(self.scheduler.connector, "_scheduler", None)
        found = [block.block_id for block in pool.blocks if block.ref_cnt and not block.is_null]
        for each in filter(None, [side, *self.ranks]):
            found += [n for n, v in vars(each).items() if isinstance(v, dict | list | set) and v]
        return found
